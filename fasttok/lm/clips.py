"""A corpus's clips, a row group at a time, with their codes in one array."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fasttok.corpus.output.tables import from_numpy, to_numpy
from fasttok.corpus.reader import Corpus
from fasttok.errors import FasttokError
from fasttok.lm.layout import Ids, repeat
from fasttok.lm.vocabulary import Vocabulary


@dataclass
class Clips:
    """Those that have any audio."""

    fields: pa.Table
    codes: Ids  # [codebooks, columns]
    edges: list[int]  # the column at which each clip starts, and the end


def read_clips(corpus: Corpus, vocabulary: Vocabulary, fields: list[str]) -> Iterator[Clips]:
    for name, group in corpus.groups():
        table = corpus.read_group(name, group, ["id", "codes", *fields])
        if len(rows := corpus.current_rows(name, group)) < len(table):
            table = table.take(from_numpy(np.array(rows, np.int64)))
        try:
            clips = _checked(table, vocabulary)
        except FasttokError:
            for row in range(len(table)):
                try:
                    _checked(table.slice(row, 1), vocabulary)
                except FasttokError as error:
                    raise FasttokError(f"{corpus.path}: {table['id'][row]}: {error}") from error
            raise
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
    column, books = table["codes"].combine_chunks(), len(vocabulary.sizes)
    if column.null_count or (np.diff(to_numpy(column.offsets)) != books).any():
        raise FasttokError(f"it does not have {books} codebooks")
    first = to_numpy(column.offsets)[:-1].astype(np.int64)
    lists = [column.values.take(from_numpy(first + book)) for book in range(books)]
    lengths = np.array([np.diff(to_numpy(x.offsets)) for x in lists]).reshape(books, -1)
    columns = lengths * np.array(vocabulary.repeats)[:, None]
    if (columns != columns[0]).any():
        raise FasttokError(f"its codebooks have lengths {lengths[:, 0].tolist()}; it is damaged")
    codes = vocabulary.checked_codes(
        repeat([to_numpy(x.values) for x in lists], vocabulary.repeats)
    )
    fields, kept = table.drop_columns("codes"), np.flatnonzero(columns[0])
    if len(kept) < len(table):
        fields = fields.take(from_numpy(kept))
    return Clips(fields, codes, [0, *columns[0, kept].cumsum().tolist()])
