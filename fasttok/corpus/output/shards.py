"""Tables become Parquet shards."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from fasttok.corpus.output.folder import Draft, Folder
from fasttok.corpus.output.tables import from_numpy, schema_of
from fasttok.errors import FasttokError

GROUP_BYTES = 1 << 20  # in memory; reading one row decodes its whole group
MAX_SHARD_BYTES = 256 << 20
SMALL_SHARD_BYTES = 32 << 20  # smaller shards get merged


class Shard:
    """A shard that is being written."""

    def __init__(self, folder: Folder, record: Mapping[str, Any]) -> None:
        self._draft = Draft(folder)
        self._tables: list[pa.Table] = []
        self._held = 0  # bytes
        self._writer = pq.ParquetWriter(
            self._draft.file,
            schema_of(record),
            compression="zstd",
            use_dictionary=["codes.list.element.list.element", "speaker", "recording"],
            write_statistics=["id", "num_samples"],
            write_page_checksum=True,
        )
        self._writer.add_key_value_metadata({"fasttok": json.dumps(record)})

    @property
    def size(self) -> int:
        return self._draft.file.tell()

    def add(self, table: pa.Table) -> None:
        self._tables.append(table)
        self._held += table.nbytes
        if self._held >= GROUP_BYTES:
            self._write_group()

    def _write_group(self) -> None:
        if self._tables:
            self._writer.write_table(pa.concat_tables(self._tables))
        self._tables, self._held = [], 0

    def publish(self, name: str) -> int:
        """Make the shard visible, and return its size."""
        try:
            self._write_group()
            self._writer.close()
            size = self.size
            self._draft.publish(name)
            return size
        finally:
            self.discard()

    def discard(self) -> None:
        with suppress(OSError, ValueError):
            self._writer.close()
        self._writer.is_open = False
        self._draft.discard()


def open_shard(folder: Folder, name: str) -> pq.ParquetFile:
    file = folder.open(name)
    with damage_named(folder, name):
        return pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=not folder.is_local)


@contextmanager
def damage_named(folder: Folder, name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        if isinstance(error, OSError) and error.errno:  # the storage failed, not the shard
            raise
        raise FasttokError(
            f"{folder.location}/{name} is damaged ({str(error).strip()}); "
            "delete it and tokenize again"
        ) from error


def row_groups(folder: Folder, name: str) -> Iterator[pa.Table]:
    with open_shard(folder, name) as shard, damage_named(folder, name):
        for group in range(shard.num_row_groups):
            yield shard.read_row_group(group, use_threads=False)


def count_rows(folder: Folder, name: str) -> int:
    with open_shard(folder, name) as shard:
        return int(shard.metadata.num_rows)


def read_columns(folder: Folder, name: str, columns: list[str]) -> Iterator[pa.RecordBatch]:
    """Narrow columns of all groups at once, so that their remote reads overlap."""
    with open_shard(folder, name) as shard, damage_named(folder, name):
        yield from shard.iter_batches(8192, columns=columns, use_threads=False)


def merge(
    folder: Folder,
    record: Mapping[str, Any],
    sources: Mapping[str, NDArray[np.int64] | None],
    name: str,
) -> int:
    """Replace `sources` by one shard without the rows that each maps to; return its size.

    The new shard is visible before the old ones go, so an interruption loses nothing.
    """
    shard, rows = Shard(folder, record), 0
    try:
        for source, dropped in sources.items():
            start = 0
            for table in row_groups(folder, source):
                numbers, start = np.arange(start, start + len(table)), start + len(table)
                if dropped is not None:
                    table = table.take(from_numpy(np.flatnonzero(~np.isin(numbers, dropped))))
                shard.add(table)
                rows += len(table)
        size = shard.publish(name) if rows else 0
    finally:
        shard.discard()
    for source in sources:
        folder.remove(source)
    return size
