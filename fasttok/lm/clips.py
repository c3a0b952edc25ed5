"""A corpus's clips, a row group at a time, with their codes in one array."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from fasttok.corpus.output.tables import from_numpy, to_numpy
from fasttok.corpus.reader import Corpus
from fasttok.errors import FasttokError
from fasttok.lm.layout import Ids
from fasttok.lm.vocabulary import Vocabulary


@dataclass
class Clips:
    """Those that have any audio."""

    fields: pa.Table
    codes: Ids  # each clip's [codebooks, columns], raveled, one after another
    edges: list[int]  # where each clip's start, and the end


def read_clips(corpus: Corpus, vocabulary: Vocabulary, fields: list[str]) -> Iterator[Clips]:
    for name, group in corpus.groups():
        table = corpus.read_group(name, group, ["id", "codes", *fields])
        if len(rows := corpus.current_rows(name, group)) < len(table):
            table = table.take(from_numpy(np.array(rows, np.int64)))
        try:
            clips = _checked(table, vocabulary)
        except FasttokError as error:
            raise FasttokError(f"{corpus.path}: {error}") from error
        if len(clips.fields):
            yield clips


def require_transcripts(corpus: Corpus) -> None:
    for name, group in corpus.groups():
        texts = corpus.read_group(name, group, ["text"])["text"].to_pylist()
        if any((texts[row] or "").strip() for row in corpus.current_rows(name, group)):
            return
    raise FasttokError(
        f"{corpus.path} has no transcripts, which the tasks interleaved, asr and tts need; "
        "tokenize it from a manifest that has them, or mix only the task audio"
    )


def _checked(table: pa.Table, vocabulary: Vocabulary) -> Clips:
    def refuse(is_bad: Any, problem: str) -> None:
        if is_bad.any():
            raise FasttokError(f"{table['id'][int(is_bad.argmax())]} is damaged: {problem}")

    column, books = table["codes"], len(vocabulary.sizes)
    column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    refuse(np.diff(to_numpy(column.offsets)) != books, f"it does not have {books} codebooks")
    starts, codes = to_numpy(column.values.offsets), to_numpy(column.values.values)
    lengths = np.diff(starts).reshape(-1, books)
    columns = lengths * np.array(vocabulary.repeats)
    refuse((columns != columns[:, :1]).any(1), "its codebooks' lengths do not fit their rates")
    fields, kept = table.drop_columns("codes"), np.flatnonzero(columns[:, 0])
    if len(kept) < len(table):
        table = fields = fields.take(from_numpy(kept))
    unsigned = codes.view(np.uint32)
    if unsigned.max(initial=0) >= min(vocabulary.sizes):
        highest = np.maximum.reduceat(unsigned, starts[:-1].reshape(-1, books)[kept].ravel())
        refuse((highest.reshape(-1, books) >= vocabulary.sizes).any(1), "a code is out of range")
    if vocabulary.frame_columns > 1:
        codes = codes.repeat(np.tile(vocabulary.repeats, len(lengths)).repeat(lengths.ravel()))
    return Clips(fields, codes, [0, *(books * columns[kept, 0]).cumsum().tolist()])
