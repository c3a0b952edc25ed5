"""A run's results go to the output on a clock, so that an interruption loses little."""

import time
from collections.abc import Mapping
from typing import Any

from fasttok.corpus.output import journal, shards
from fasttok.corpus.output.folder import Folder, new_names
from fasttok.corpus.output.lease import Lease
from fasttok.corpus.output.tables import to_table
from fasttok.corpus.share import Share
from fasttok.corpus.work import Result

FIRST_INTERVAL, MAX_INTERVAL = 2.0, 45.0  # seconds between shards; it doubles with each
MERGE_AT = 16  # small shards
MAX_EVENTS = 50_000
_ROW_BYTES = 128  # in a table, besides the codes


class Writer:
    def __init__(self, folder: Folder, record: Mapping[str, Any], share: Share, lease: Lease):
        self._folder, self._record, self._lease = folder, record, lease
        self._names = new_names(folder, journal.pages(folder))
        self._held, self._held_bytes = Result(), 0
        self._shard: shards.Shard | None = None
        self._small: dict[str, int] = {}  # this writer's own shards, with their sizes
        self._events = [journal.retrying(share)]
        self._interval = FIRST_INTERVAL
        self._due = time.monotonic() + self._interval
        self._broken = False

    def add(self, result: Result) -> None:
        self._broken = True  # until it is certain that no half-written group is left
        self._held.rows += result.rows
        self._held.codes += result.codes
        self._held_bytes += sum(codes.nbytes + _ROW_BYTES for codes in result.codes)
        self._events += journal.events(result)
        if self._held_bytes >= shards.GROUP_BYTES:
            self._write_held()
        is_full = self._shard is not None and self._shard.size >= shards.MAX_SHARD_BYTES
        if is_full or len(self._events) >= MAX_EVENTS or time.monotonic() >= self._due:
            self._publish()
            if (
                len(self._small) >= MERGE_AT
                or sum(self._small.values()) >= 2 * shards.SMALL_SHARD_BYTES
            ):
                sources, self._small = dict.fromkeys(self._small), {}
                name = f"{next(self._names)}.parquet"
                self._note_size(name, shards.merge(self._folder, self._record, sources, name))
        self._broken = False

    def close(self) -> None:
        try:
            if not self._broken:
                self._publish()
        finally:
            if self._shard:
                self._shard.discard()

    def _write_held(self) -> None:
        if self._held.rows:
            self._shard = self._shard or shards.Shard(self._folder, self._record)
            self._shard.add(to_table(self._held.rows, self._held.codes, self._record))
        self._held, self._held_bytes = Result(), 0

    def _publish(self) -> None:
        self._write_held()
        self._lease.check()
        stem = next(self._names)
        if self._events:
            journal.append(self._folder, stem, self._events)
            self._events = []
        if self._shard:
            self._note_size(f"{stem}.parquet", self._shard.publish(f"{stem}.parquet"))
            self._shard = None
            self._interval = min(MAX_INTERVAL, 2 * self._interval)
        self._due = time.monotonic() + self._interval

    def _note_size(self, name: str, size: int) -> None:
        if size < shards.SMALL_SHARD_BYTES:
            self._small[name] = size
