"""`open_tokens`: an output folder as a mapping from id to record."""

import json
import threading
from bisect import bisect_right
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fasttok.corpus import storage
from fasttok.corpus.output import record as records
from fasttok.corpus.output import shards
from fasttok.corpus.output.folder import Folder
from fasttok.corpus.output.index import ROW_BITS, Index, Numbers
from fasttok.corpus.output.journal import Journal
from fasttok.corpus.output.tables import values_of
from fasttok.corpus.work import Row
from fasttok.errors import FasttokError

OPEN_SHARDS = 64


def open_tokens(out: storage.PathLike) -> "Corpus":
    """Open what `tokenize_dir` wrote, by path or URL. Rows are read when they are asked for."""
    return Corpus(out)


@dataclass(frozen=True, eq=False)
class TokenRecord:
    id: str
    values: NDArray[Any]  # the codes or the latents, as `Codec.decode` takes them
    concentration: NDArray[np.float32] | None  # [frames], of latents on a sphere
    num_samples: int  # at the codec's rate, before padding
    text: str | None
    speaker: str | None
    recording: str
    offset: float  # seconds into the recording
    channel: int | None  # None for the mean of the channels
    source_rate: int
    extra: dict[str, Any]
    stamp: int

    @property
    def codes(self) -> NDArray[np.int32]:
        """[codebooks, frames]; a slower codebook's tokens are repeated."""
        if self.values.dtype == np.float16:
            raise FasttokError(f"{self.id} has continuous `latents`, not codes")
        return self.values

    @property
    def latents(self) -> NDArray[np.float16]:
        """[dim, frames]"""
        if self.values.dtype != np.float16:
            raise FasttokError(f"{self.id} has `codes`, not continuous latents")
        return self.values


class Corpus(Mapping[str, TokenRecord]):
    """Read-only. Iterating over `values()` or `items()` reads the shards in order."""

    def __init__(self, out: storage.PathLike) -> None:
        self.folder = Folder(out)
        if (record := records.read(self.folder)) is None:
            problem = "holds no tokens" if storage.exists(self.path) else "does not exist"
            raise FasttokError(f"{self.path} {problem}; `fasttok tokenize` makes such a folder")
        self.info = record  # what made the tokens
        self._lock = threading.Lock()
        self.shard = lru_cache(OPEN_SHARDS)(self._open_shard)
        self._group = lru_cache(4)(self.read_group)

    @property
    def path(self) -> str:
        return self.folder.location

    @property
    def continuous(self) -> bool:
        """Whether its records have latents in place of codes."""
        return "latents" in self.info

    @property
    def codebooks(self) -> int | None:
        """Their number, as `fasttok.load` takes it."""
        return None if self.continuous else len(self.info["codebooks"])

    def require_codes(self, purpose: str) -> None:
        if self.continuous:
            raise FasttokError(f"{self.path} holds continuous latents; {purpose} needs codes")

    def source(self, moved_to: storage.PathLike | None = None) -> str:
        """Where the audio is. An address in a stored record is not contacted unasked."""
        location = storage.absolute(moved_to or self.info["input"])
        if not moved_to and (storage.is_url(location) or not storage.exists(location)):
            raise FasttokError(f"{self.path} was made from {location}; give that as --source")
        return location

    @cached_property
    def errors(self) -> dict[str, str]:
        """The reason for each id that could not be tokenized."""
        return {id: error["reason"] for id, error in sorted(Journal(self.folder).errors.items())}

    @cached_property
    def _view(self) -> tuple[Index, dict[str, Numbers]]:
        while True:
            names = self.folder.shards()
            try:
                index = Index.load(self.folder)
                return index, index.by_shard(index.replaced(self.folder))
            except FileNotFoundError:
                if names == self.folder.shards():  # or else a run has just merged some
                    raise

    @property
    def shards(self) -> list[str]:
        return self._view[0].shards

    def __len__(self) -> int:
        index, replaced = self._view
        return len(index.keys) - sum(map(len, replaced.values()))

    def __iter__(self) -> Iterator[str]:
        for name, group in self.groups():
            ids = self.read_group(name, group, ["id"])["id"].to_pylist()
            yield from (ids[row] for row in self.current_rows(name, group))

    def __getitem__(self, id: str) -> TokenRecord:
        try:
            return self._find(id)
        except FileNotFoundError:  # a later run merged the shard
            del self._view
            return self._find(id)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Corpus, (self.path,)

    def __repr__(self) -> str:
        return f"<Corpus {self.path}: {len(self):,} clips, {len(self.errors):,} errors>"

    def values(self) -> ValuesView[TokenRecord]:
        return _Values(self)

    def items(self) -> ItemsView[str, TokenRecord]:
        return _Items(self)

    def groups(self) -> Iterator[tuple[str, int]]:
        """Each row group, as its shard's name and its number."""
        for name in self.shards:
            yield from ((name, group) for group in range(self.shard(name)[0].num_row_groups))

    def current_rows(self, name: str, group: int) -> list[int]:
        """A group's rows, less those that an unfinished run has replaced."""
        start, stop = self.shard(name)[1][group : group + 2]
        rows = np.setdiff1d(np.arange(start, stop), self._view[1].get(name, ()), assume_unique=True)
        return [row - start for row in rows.tolist()]

    def read_group(self, name: str, group: int, columns: list[str] | None = None) -> pa.Table:
        shard = self.shard(name)[0]
        with self._lock, shards.damage_named(self.folder, name):
            return shard.read_row_group(group, columns, use_threads=False)

    def records(self, name: str, group: int) -> list[TokenRecord]:
        records = _records(self.read_group(name, group), self.info)
        return [records[row] for row in self.current_rows(name, group)]

    def all_records(self, name: str) -> Iterator[TokenRecord]:
        """A shard's rows, replaced ones too. It needs no index, so no other shard."""
        for table in shards.row_groups(self.folder, name):
            yield from _records(table, self.info)

    def _open_shard(self, name: str) -> tuple[Any, list[int]]:
        """The file, and the row at which each of its groups starts."""
        shard = shards.open_shard(self.folder, name)
        sizes = (shard.metadata.row_group(n).num_rows for n in range(shard.num_row_groups))
        return shard, [0, *accumulate(sizes)]

    def _find(self, id: str) -> TokenRecord:
        for place in self._view[0].candidates(id) if isinstance(id, str) else ():
            name, row = self.shards[place >> ROW_BITS], place % (1 << ROW_BITS)
            starts = self.shard(name)[1]
            group = bisect_right(starts, row) - 1
            (record,) = _records(self._group(name, group).slice(row - starts[group], 1), self.info)
            if record.id == id:
                return record
        raise KeyError(id)


class _Values(ValuesView[TokenRecord]):
    _mapping: Corpus

    def __iter__(self) -> Iterator[TokenRecord]:
        for name, group in self._mapping.groups():
            yield from self._mapping.records(name, group)


class _Items(ItemsView[str, TokenRecord]):
    _mapping: Corpus

    def __iter__(self) -> Iterator[tuple[str, TokenRecord]]:
        return ((record.id, record) for record in self._mapping.values())


def _records(table: pa.Table, info: records.Record) -> list[TokenRecord]:
    clips, found = table.select(Row._fields).to_pylist(), []
    for row, (values, concentration) in zip(clips, values_of(table, info), strict=True):
        row["extra"] = json.loads(row["extra"] or "{}")
        found.append(TokenRecord(values=values, concentration=concentration, **row))
    return found
