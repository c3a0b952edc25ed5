"""Corpora prepared for the tasks: transcripts tokenized, and any passage a few reads away.

`clips` holds each clip's id, cuts, text ids and codes; `places` says where, in the order of the
passages; `passages` gives the first clip of each.
"""

import hashlib
import os
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fasttok.corpus import storage
from fasttok.corpus.reader import Corpus
from fasttok.errors import FasttokError
from fasttok.lm import passages, word_times
from fasttok.lm.clips import Clips, read_clips
from fasttok.lm.drafts import draft_for, sync
from fasttok.lm.layout import Ids
from fasttok.lm.text import TextTokenizer
from fasttok.lm.vocabulary import Vocabulary

FORMAT = 1
_PLACE = [("at", "i8"), ("id", "i4"), ("cuts", "i4"), ("text", "i4"), ("codes", "i8")]  # bytes
PLACE, ROW = np.dtype(_PLACE), np.dtype(passages.KEYS + _PLACE)
FILES = ("clips", "places", "passages")
READ_PASSAGES = 256


# A clip, or its part between two cuts: the clip's id, text ids and codes. A plain tuple, for speed.
Piece = tuple[str, Ids | None, Ids | None]


@dataclass(frozen=True)
class Cutting:
    """How clips that have word times become blocks."""

    block_seconds: float = 5.0
    word_times: str = "clip"

    def __post_init__(self) -> None:
        if not self.block_seconds >= 0.1:
            raise FasttokError(f"block_seconds is {self.block_seconds}; it must be 0.1 or more")
        if self.word_times not in word_times.ORIGINS:
            choices = ", ".join(word_times.ORIGINS)
            raise FasttokError(f"word_times is {self.word_times!r}; choose one of {choices}")


class Store:
    def __init__(self, folder: Path, vocabulary: Vocabulary) -> None:
        self.folder, self._books = folder, len(vocabulary.sizes)
        self._code_type = _code_type(vocabulary)
        self._passages = (folder / "passages").stat().st_size // 8 - 1

    @classmethod
    def build(
        cls, folder: Path, corpora: Sequence[Corpus], vocabulary: Vocabulary, cutting: Cutting
    ) -> "Store":
        sorter = passages.Sorter(folder, ROW, sum(map(len, corpora)))
        with (folder / "clips").open("wb") as file:
            for number, corpus in enumerate(corpora):
                for clips in read_clips(corpus, vocabulary, [*passages.FIELDS, "text", "extra"]):
                    try:
                        rows = _append(file, clips, vocabulary, cutting)
                    except FasttokError as error:
                        raise FasttokError(f"{corpus.path}: {error}") from error
                    seconds = np.diff(clips.edges) / len(vocabulary.sizes) / vocabulary.rate
                    passages.set_keys(rows, clips.fields, seconds, number)
                    sorter.add(rows)
        with (folder / "places").open("wb") as places, (folder / "passages").open("wb") as starts:
            count = 0
            for rows, firsts in sorter.sorted():
                places.write(rows[[name for name, _ in _PLACE]].astype(PLACE).tobytes())
                starts.write((firsts + count).tobytes())
                count += len(rows)
            starts.write(np.int64(count).tobytes())
        return cls(folder, vocabulary)

    @classmethod
    def cached(
        cls, cache: Path, corpora: Sequence[Corpus], vocabulary: Vocabulary, cutting: Cutting
    ) -> "Store":
        """One process builds it, and the others wait."""
        shards = [f"{corpus.path}/{name}" for corpus in corpora for name in corpus.shards]
        text = vocabulary.text and (vocabulary.text.rules, vocabulary.text.lowercase)
        facts = FORMAT, shards, [*map(storage.info, shards)], text, cutting
        folder = cache / hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
        if not folder.exists():
            with draft_for(folder, wait=True) as draft:
                if not folder.exists():
                    cls.build(draft, corpora, vocabulary, cutting)
                    sync(draft)
                    draft.rename(folder)
        return cls(folder, vocabulary)

    def __len__(self) -> int:
        return self._passages

    def __iter__(self) -> Iterator[list[Piece]]:
        for first in range(0, len(self), READ_PASSAGES):
            yield from self.read(first, min(READ_PASSAGES, len(self) - first))

    def read(self, first: int, count: int = 1) -> Iterator[list[Piece]]:
        """So many passages."""
        starts = np.frombuffer(self._bytes("passages", first * 8, (count + 1) * 8), "i8").tolist()
        size = (starts[-1] - starts[0]) * PLACE.itemsize
        places = np.frombuffer(
            self._bytes("places", starts[0] * PLACE.itemsize, size), PLACE
        ).tolist()
        for start, stop in pairwise(starts):
            pieces: list[Piece] = []
            for place in places[start - starts[0] : stop - starts[0]]:
                pieces += self._pieces(*place)
            yield pieces

    @cached_property
    def fingerprint(self) -> list[int]:
        """Tells stores apart, and stays the same when a corpus is moved or prepared again."""
        return [(self.folder / name).stat().st_size for name in FILES]

    def close(self) -> None:
        for file in self.__dict__.pop("_files", {}).values():
            file.close()

    __del__ = close

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in self.__dict__.items() if key != "_files"}

    @cached_property
    def _files(self) -> dict[str, BinaryIO]:
        return {name: (self.folder / name).open("rb") for name in FILES}

    def _bytes(self, name: str, at: int, size: int) -> bytes:
        data = os.pread(self._files[name].fileno(), size, at)  # forked workers share the file
        if len(data) < size:
            raise FasttokError(f"{self.folder} is damaged; delete it, and it is made again")
        return data

    def _pieces(self, at: int, id: int, cuts: int, text: int, codes: int) -> list[Piece]:
        data = self._bytes("clips", at, cuts + text + codes + id)
        clip, size = data[len(data) - id :].decode(), self._code_type.itemsize
        ids = np.ndarray(text // 4, np.int32, data, cuts) if text else None
        shape = self._books, codes // size // self._books
        audio = np.ndarray(shape, self._code_type, data, cuts + text)
        if ids is None or not cuts:
            return [(clip, ids, audio)]
        edges = [[0, 0], *np.ndarray((cuts // 8, 2), np.int32, data).tolist(), [None, None]]
        return [(clip, ids[i:j], audio[:, a:b]) for (a, i), (b, j) in pairwise(edges)]


def _code_type(vocabulary: Vocabulary) -> np.dtype[Any]:
    return np.dtype(np.uint16 if max(vocabulary.sizes) <= 1 << 16 else np.int32)


def _append(
    file: BinaryIO, clips: Clips, vocabulary: Vocabulary, cutting: Cutting
) -> passages.Table:
    """Write the clips, and give their rows with the places filled in."""
    codes, parts = clips.codes.astype(_code_type(vocabulary)).data, list[Any]()
    columns = (clips.fields[name].to_pylist() for name in ("id", "text", "extra", "offset"))
    for id, text, extra, offset, (a, b) in zip(*columns, pairwise(clips.edges), strict=True):
        if not text or not vocabulary.text:
            cuts = ids = b""
        elif not extra or cutting.word_times == "ignore":
            cuts, ids = b"", vocabulary.text.encode_bytes(text)
        else:
            origin = offset if cutting.word_times == "recording" else 0.0
            length = (b - a) // len(vocabulary.sizes)
            try:
                words = word_times.timed_words(extra, origin, length / vocabulary.rate)
            except FasttokError as error:
                raise FasttokError(f"{id}: {error}") from error
            cuts, ids = _cut(text, words, length, vocabulary, vocabulary.text, cutting)
        parts += cuts, ids, codes[a:b], id.encode()
    rows, sizes = np.zeros(len(clips.fields), ROW), np.array([*map(len, parts)]).reshape(-1, 4)
    sizes[:, 2] *= codes.itemsize
    rows["cuts"], rows["text"], rows["codes"], rows["id"] = sizes.T
    rows["at"] = file.tell() + sizes.sum(1).cumsum() - sizes.sum(1)
    file.write(b"".join(parts))
    return rows


def _cut(
    text: str,
    words: list[word_times.Word],
    columns: int,
    vocabulary: Vocabulary,
    tokenizer: TextTokenizer,
    cutting: Cutting,
) -> tuple[bytes, bytes]:
    """The column and the text token at each cut, and the text's ids."""
    seconds, frame = columns / vocabulary.rate, vocabulary.frame_columns
    if not words or (blocks := round(seconds / cutting.block_seconds)) < 2:
        return b"", tokenizer.encode_bytes(text)
    text, cuts, ids, done = " ".join(text.split()), array("i"), bytearray(), 0
    for time, place in word_times.cuts(text, words, seconds, blocks):
        column = int(time * vocabulary.rate + 1e-6) // frame * frame  # the word's onset stays whole
        if (cuts[-2] if cuts else 0) < column < columns:
            ids += tokenizer.encode_bytes(text[done:place], text[done] == " ")
            cuts.extend((column, len(ids) // 4))
            done = place
    return cuts.tobytes(), bytes(
        ids + tokenizer.encode_bytes(text[done:], text[done:].startswith(" "))
    )
