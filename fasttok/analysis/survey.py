"""Token statistics of a whole corpus, from one pass over its shards."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fasttok.analysis.ngrams import NgramCounter
from fasttok.analysis.sample import Sample
from fasttok.analysis.text import TextEncoder
from fasttok.analysis.usage import CodeUsage, checked_tokens
from fasttok.analysis.zipf import RankFrequency, curves_of
from fasttok.corpus.output.tables import to_numpy
from fasttok.corpus.reader import Corpus
from fasttok.errors import FasttokError

EXAMPLES, EXAMPLE_CHARACTERS = 3, 300
_COLUMNS = ["id", "num_samples", "text", "speaker"]


@dataclass(frozen=True)
class Codebook:
    rate: float  # tokens per second
    usage: CodeUsage
    ngrams: list[RankFrequency]


@dataclass(frozen=True)
class Transcripts:
    clips: int
    tokens: int
    tokens_per_second: float  # over the clips that have a transcript
    examples: list[str]  # the start of the first few
    ngrams: list[RankFrequency]


@dataclass(frozen=True)
class Survey:
    clips: int
    seconds: float
    speakers: int
    tokens: int
    tokens_per_second: float  # of all codebooks, at their nominal rates
    bits_per_second: float
    codebooks: list[Codebook]
    text: Transcripts | None


def survey(
    corpus: Corpus, encode_text: TextEncoder, sample: Sample | None = None, codebook: int = 0
) -> Survey:
    """Count every codebook at its own rate, and offer each clip of `codebook` to `sample`.

    Latents have no codebooks, so only their clips and transcripts are counted.
    """
    books = corpus.info.get("codebooks", [])
    counts = [np.zeros(book["size"], np.int64) for book in books]
    clips = text_clips = 0
    seconds = text_seconds = 0.0
    speakers: set[str | None] = set()
    examples: list[str] = []
    with ExitStack() as stack:
        *counters, text_counter = (
            stack.enter_context(closing(NgramCounter())) for _ in [*books, 0]
        )
        for table in _tables(corpus):
            durations = np.array(table["num_samples"].to_pylist()) / corpus.info["sample_rate"]
            ids, names, texts = (table[column].to_pylist() for column in ("id", "speaker", "text"))
            clips, seconds = clips + len(table), seconds + float(durations.sum())
            speakers.update(names)
            for index, (tokens, lengths) in enumerate(_codebooks(corpus, table) if books else ()):
                counters[index].add(tokens, lengths)
                np.add.at(counts[index], tokens, 1)
                if sample is not None and index == codebook:
                    pieces = np.split(tokens, np.cumsum(lengths)[:-1])
                    for clip in zip(ids, names, durations.tolist(), pieces, strict=True):
                        sample.offer(*clip)
            spoken = [row for row, text in enumerate(texts) if text and not text.isspace()]
            encoded = encode_text([texts[row] for row in spoken])
            text_counter.add(np.fromiter(chain(*encoded), np.int32), [*map(len, encoded)])
            examples += (
                texts[row][:EXAMPLE_CHARACTERS] for row in spoken[: EXAMPLES - len(examples)]
            )
            text_clips += len(spoken)
            text_seconds += float(durations[spoken].sum())
        *curves, text_curves = map(curves_of, [*counters, text_counter])
    text, text_tokens = None, text_curves[0].total
    if text_tokens and text_seconds:
        text = Transcripts(
            text_clips, text_tokens, text_tokens / text_seconds, examples, text_curves
        )
    return Survey(
        clips=clips,
        seconds=seconds,
        speakers=len(speakers - {None, ""}),
        tokens=sum(int(count.sum()) for count in counts),
        tokens_per_second=sum(book["rate"] for book in books),
        bits_per_second=sum(book["rate"] * math.log2(book["size"]) for book in books),
        codebooks=[
            Codebook(book["rate"], CodeUsage.from_counts(count), ngrams)
            for book, count, ngrams in zip(books, counts, curves, strict=True)
        ],
        text=text,
    )


def _tables(corpus: Corpus) -> Iterator[pa.Table]:
    columns = _COLUMNS if corpus.continuous else [*_COLUMNS, "codes"]
    for name, group in corpus.groups():
        table, rows = corpus.read_group(name, group, columns), corpus.current_rows(name, group)
        if rows:
            yield table if len(rows) == len(table) else table.take(rows)


def _codebooks(
    corpus: Corpus, table: pa.Table
) -> Iterator[tuple[NDArray[np.int32], NDArray[np.int32]]]:
    """Each codebook's tokens, clip after clip, and the clips' lengths."""
    books, lists = corpus.info["codebooks"], table["codes"].combine_chunks().flatten()
    if len(lists) != len(books) * len(table):
        raise FasttokError(f"{corpus.path} holds rows that lack its {len(books)} codebooks")
    for index, book in enumerate(books):
        clips = lists.take(np.arange(index, len(lists), len(books)))
        try:
            tokens = checked_tokens(to_numpy(clips.flatten()), book["size"])
        except FasttokError as error:
            raise FasttokError(f"{corpus.path}, codebook {index}: {error}") from None
        yield tokens, np.diff(to_numpy(clips.offsets))
