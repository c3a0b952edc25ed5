"""Where each id's row lies: hashes of the ids in order, in a file that is mapped, not loaded."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fasttok.corpus.output.folder import Draft, Folder
from fasttok.corpus.output.shards import count_rows, read_columns
from fasttok.corpus.output.tables import to_numpy
from fasttok.corpus.work import STATE

INDEX = f"{STATE}/index.bin"  # the header's size, the shards' names, then the three columns
ROW_BITS = 32

Numbers = NDArray[np.int64]
NOTHING = np.zeros(0, np.int64)


def keys_of(ids: list[str]) -> Numbers:
    digests = (blake2b(id.encode("utf-8", "replace"), digest_size=8).digest() for id in ids)
    return np.frombuffer(b"".join(digests), "<i8")


@dataclass
class Index:
    shards: list[str]
    keys: Numbers  # sorted
    places: Numbers  # the shard's number << ROW_BITS | the row's number
    stamps: Numbers
    is_saved: bool = False  # a saved index has no replaced rows

    @classmethod
    def load(cls, folder: Folder) -> "Index":
        """The index of the shards that are there now. Only new shards are read."""
        return cls.saved(folder).updated(folder)

    @classmethod
    def saved(cls, folder: Folder) -> "Index":
        try:
            path = folder.path(INDEX)
            data: Any = np.memmap(path, mode="r") if folder.is_local else folder.fs.cat_file(path)
            view = memoryview(data)
            start = int(bytes(view[:16]))
            keys, places, stamps = np.frombuffer(view[start:], "<i8").reshape(3, -1)
            return cls(json.loads(bytes(view[16:start])), keys, places, stamps, is_saved=True)
        except (FileNotFoundError, ValueError):  # it can always be made again
            return cls([], NOTHING, NOTHING, NOTHING)

    def updated(self, folder: Folder) -> "Index":
        shards = folder.shards()
        if shards == self.shards:
            return self
        new = {name: number for number, name in enumerate(shards)}
        renumbered = np.array([new.pop(name, -1) for name in self.shards], np.int64)
        kept = (renumbered >= 0)[self.places >> ROW_BITS]
        at = int(kept.sum())
        size = at + sum(count_rows(folder, name) for name in new)
        keys, places, stamps = columns = np.empty((3, size), np.int64)
        for column, old in zip(columns, (self.keys, self.places, self.stamps), strict=True):
            column[:at] = old[kept]
        shifts = (renumbered - np.arange(len(renumbered))) << ROW_BITS
        places[:at] += shifts[places[:at] >> ROW_BITS]
        for name, number in new.items():
            first = at
            for batch in read_columns(folder, name, ["id", "stamp"]):
                span = slice(at, at := at + len(batch))
                keys[span] = keys_of(batch["id"].to_pylist())
                stamps[span] = to_numpy(batch["stamp"])
            places[first:at] = np.arange(at - first) + (number << ROW_BITS)
        order = keys.argsort()
        for column in columns:
            column[:] = column[order]
        return Index(shards, keys, places, stamps)

    def save(self, folder: Folder) -> None:
        names = json.dumps(self.shards).encode()
        names += b" " * (-len(names) % 8)
        with Draft(folder) as draft:
            draft.file.write(b"%16d%b" % (16 + len(names), names))
            for column in (self.keys, self.places, self.stamps):
                for start in range(0, len(column), 1 << 16):
                    draft.file.write(column[start : start + (1 << 16)].astype("<i8").tobytes())
            draft.publish(INDEX)

    def candidates(self, id: str) -> list[int]:
        """The places whose id may be `id`, newest first."""
        (key,) = keys_of([id])
        start, stop = self.keys.searchsorted(key), self.keys.searchsorted(key, "right")
        return sorted(self.places[start:stop].tolist(), reverse=True)

    def replaced(self, folder: Folder) -> Numbers:
        """The places of rows whose id has a newer row, in order."""
        if self.is_saved:
            return NOTHING
        pairs = np.flatnonzero(self.keys[1:] == self.keys[:-1])
        shared = np.union1d(pairs, pairs + 1)
        shared = shared[self.places[shared].argsort()]
        keys, places = self.keys[shared], self.places[shared]
        # Different ids that share a key are told apart by a second hash.
        checks = np.fromiter(map(hash, self.ids_at(folder, places)), np.int64, len(places))
        order = np.lexsort((places, checks, keys))
        is_older = (np.diff(keys[order]) == 0) & (np.diff(checks[order]) == 0)
        return np.sort(places[order][:-1][is_older])

    def by_shard(self, places: Numbers) -> dict[str, Numbers]:
        """Sorted `places` as row numbers for each shard that has any."""
        edges = places.searchsorted(np.arange(len(self.shards) + 1) << ROW_BITS)
        spans = zip(self.shards, edges[:-1], edges[1:], strict=True)
        return {name: places[a:b] % (1 << ROW_BITS) for name, a, b in spans if a < b}

    def ids_at(self, folder: Folder, places: Numbers) -> Iterator[str]:
        for name, rows in self.by_shard(places).items():
            batches = read_columns(folder, name, ["id"])
            ids = [id for batch in batches for id in batch["id"].to_pylist()]
            yield from (ids[row] for row in rows)
