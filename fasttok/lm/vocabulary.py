"""Which id stands for what: text first, then each codebook, then the markers."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from fasttok.corpus import storage
from fasttok.corpus.output.record import MODEL_KEYS
from fasttok.corpus.output.tables import frame_tokens
from fasttok.corpus.reader import Corpus
from fasttok.errors import FasttokError
from fasttok.lm.layout import Ids, frame_order, unrepeat
from fasttok.lm.text import TextTokenizer

FORMAT = 1
FILE = "vocabulary.json"
LAYOUTS = ("delay", "flat")
MAX_SIZE = 2**31 - 1
MAX_FRAME_COLUMNS = 4096

Tokens = storage.PathLike | Corpus | Sequence[storage.PathLike | Corpus]


class Markers(NamedTuple):
    pad: int
    end: int  # of a document
    text: int  # a block of text follows
    audio: int
    stop: int  # follows an audio block in its first codebook, in the delay layout
    asr: int
    tts: int


@dataclass(frozen=True)
class Vocabulary:
    """What an export, a dataset and a model must agree on."""

    codec: dict[str, Any]  # what made the audio tokens
    text: TextTokenizer | None
    offset: int  # the first audio id
    layout: str
    lead: int | None  # steps by which text runs ahead of its speech; None for all of the text

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            raise FasttokError(f"the layout is {self.layout!r}; choose delay or flat")
        if self.lead is not None and (self.layout != "delay" or self.lead < 0):
            raise FasttokError("a lead is 0 or more steps, and needs the delay layout")
        if self.offset < (least := self.text.size if self.text else 0):
            raise FasttokError(
                f"the offset is {self.offset:,}; audio ids start at {least:,} or later"
            )
        if self.size > MAX_SIZE:
            raise FasttokError(f"the offset is {self.offset:,}; ids must fit in 32 bits")

    @classmethod
    def of(
        cls,
        tokens: Tokens,
        tokenizer: Any = None,
        *,
        offset: int | None = None,
        layout: str = "delay",
        lead: int | None = None,
        lowercase: bool = False,
    ) -> "Vocabulary":
        """For the codec that made `tokens`. Audio ids start at `offset`, or else after the text."""
        corpora = open_corpora(tokens)
        text = None if tokenizer is None else TextTokenizer.of(tokenizer, lowercase)
        if offset is None:
            offset = text.size if text else 0
        vocabulary = cls(_identity(corpora[0].info), text, offset, layout, lead)
        vocabulary.corpora(corpora)
        return vocabulary

    @classmethod
    def load(cls, path: storage.PathLike, tokenizer: Any = None) -> "Vocabulary":
        """From its JSON file, an export's prefix or folder. Give the `tokenizer` if it moved."""
        given = Path(path).expanduser()
        file = next(filter(Path.is_file, [given, given / FILE, Path(f"{given}.json")]), given)
        try:
            return cls.from_dict(json.loads(file.read_bytes()), tokenizer)
        except (OSError, ValueError, RecursionError) as error:
            cause = storage.reason(error)
            raise FasttokError(f"cannot use the vocabulary {file}: {cause}") from error

    @classmethod
    def from_dict(cls, fields: Any, tokenizer: Any = None) -> "Vocabulary":
        stored = msgspec.convert(fields, _Stored)
        if stored.fasttok_vocabulary > FORMAT:
            raise FasttokError(f"it is in format {stored.fasttok_vocabulary}; update fasttok")
        text, codec = stored.text, _identity(fields["codec"])
        if tokenizer is not None:
            if text is None:
                raise FasttokError("it was made without a text tokenizer")
            text = text.found_at(tokenizer)
        if min(counts := frame_tokens(codec)) < 1 or math.lcm(*counts) > MAX_FRAME_COLUMNS:
            raise FasttokError("its codebooks' rates do not fit its frame size")
        vocabulary = cls(codec, text, stored.codebooks[0].offset, stored.layout, stored.lead)
        derived = vocabulary.to_dict()
        for key in ("size", "codebooks", "frame", "markers"):
            if fields.get(key) != derived[key]:
                raise FasttokError(f"its {key!r} does not follow from its codec and first offset")
        return vocabulary

    def to_dict(self) -> dict[str, Any]:
        books = zip(self.offsets, self.sizes, self.repeats, strict=True)
        return {
            "fasttok_vocabulary": FORMAT,
            "size": self.size,
            "layout": self.layout,
            "lead": self.lead,
            "text": self.text and asdict(self.text),
            "codebooks": [{"offset": at, "size": n, "repeats": times} for at, n, times in books],
            "frame": [book for _, book in frame_order(self.repeats)],
            "markers": self.markers._asdict(),
            "codec": self.codec,
        }

    def save(self, path: storage.PathLike) -> None:
        Path(path).expanduser().write_text(json.dumps(self.to_dict(), indent=2) + "\n")

    @cached_property
    def sizes(self) -> list[int]:
        return [book["size"] for book in self.codec["codebooks"]]

    @cached_property
    def offsets(self) -> list[int]:
        """The id of each codebook's code 0."""
        return [*accumulate(self.sizes[:-1], initial=self.offset)]

    @cached_property
    def markers(self) -> Markers:
        first = self.offset + sum(self.sizes)
        return Markers(*range(first, first + len(Markers._fields)))

    @property
    def size(self) -> int:
        return self.markers[-1] + 1

    @cached_property
    def repeats(self) -> list[int]:
        """How many columns each codebook's tokens last."""
        counts = frame_tokens(self.codec)
        return [max(counts) // count for count in counts]

    @cached_property
    def frame_columns(self) -> int:
        """Codes can be cut only at its multiples."""
        return math.lcm(*self.repeats)

    @cached_property
    def frame_width(self) -> int:
        """Tokens in so many columns, without the repeats."""
        return len(frame_order(self.repeats))

    @property
    def rate(self) -> float:
        """Columns a second."""
        return float(max(book["rate"] for book in self.codec["codebooks"]))

    def require_text(self, purpose: str) -> TextTokenizer:
        if self.text is None:
            raise FasttokError(f"{purpose} needs a text tokenizer, and the vocabulary has none")
        return self.text

    def require_codec(self, description: Mapping[str, Any], subject: str) -> None:
        """`description` is a corpus's `info` or a codec's `describe()`."""
        other = _identity(description)
        changed = [key for key in MODEL_KEYS if other.get(key) != self.codec.get(key)]
        if changed:
            raise FasttokError(
                f"{subject} another codec than the vocabulary's: {_summary(other)}, not "
                f"{_summary(self.codec)} (they differ in {', '.join(changed)})"
            )

    def corpora(self, tokens: Tokens) -> list[Corpus]:
        """Open `tokens`, which must be this vocabulary's."""
        for corpus in (corpora := open_corpora(tokens)):
            self.require_codec(corpus.info, f"{corpus.path} holds the tokens of")
        return corpora

    def checked_codes(self, codes: ArrayLike) -> Ids:
        codes = np.asarray(codes)
        if codes.dtype.kind not in "iu":
            raise FasttokError(f"codes have type {codes.dtype}; they must be integers")
        streams = unrepeat(codes, self.repeats)
        for book, (stream, size) in enumerate(zip(streams, self.sizes, strict=True)):
            if len(stream) and not 0 <= stream.min() <= stream.max() < size:
                raise FasttokError(
                    f"codebook {book} has codes from {stream.min()} to {stream.max()}; "
                    f"the vocabulary's run from 0 to {size - 1}"
                )
        return codes


def open_corpora(tokens: Tokens) -> list[Corpus]:
    places = [tokens] if isinstance(tokens, str | os.PathLike | Corpus) else tokens
    corpora = [place if isinstance(place, Corpus) else Corpus(place) for place in places]
    if not corpora:
        raise FasttokError("give at least one folder of tokens")
    for corpus in corpora:
        corpus.require_codes("a language model's vocabulary")
    return corpora


def _identity(description: Mapping[str, Any]) -> dict[str, Any]:
    return {key: description[key] for key in MODEL_KEYS if description.get(key) is not None}


def _summary(codec: Mapping[str, Any]) -> str:
    books = codec.get("codebooks", [])
    sizes, rates = (dict.fromkeys(f"{book[key]:g}" for book in books) for key in ("size", "rate"))
    shape = f"{len(books)} x {'/'.join(sizes)} at {'/'.join(rates)} Hz" if books else "latents"
    return f"{shape} with weights {codec['weights'][:15]}"


_Positive = Annotated[int, msgspec.Meta(gt=0, le=MAX_SIZE)]


class _Codebook(msgspec.Struct):
    size: _Positive
    rate: Annotated[float, msgspec.Meta(gt=0, le=1e6)]


class _Codec(msgspec.Struct):
    weights: str
    sample_rate: _Positive
    frame_size: _Positive
    codebooks: Annotated[list[_Codebook], msgspec.Meta(min_length=1, max_length=1024)]


class _Range(msgspec.Struct):
    offset: int


class _Stored(msgspec.Struct):
    """The fields of the file from which the others follow."""

    fasttok_vocabulary: int
    layout: Literal["delay", "flat"]
    lead: int | None
    text: TextTokenizer | None
    codebooks: Annotated[list[_Range], msgspec.Meta(min_length=1)]
    codec: _Codec
