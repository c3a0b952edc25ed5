"""The files of an output folder, local or remote. A file appears whole or not at all."""

import json
import os
import posixpath
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from fasttok.corpus import storage
from fasttok.corpus.work import STATE

SHARD = re.compile(r"part-(\d+)-\w+-\d+\.parquet")
DRAFTS = f"{STATE}/drafts"


class Folder:
    def __init__(self, location: storage.PathLike) -> None:
        self.location = storage.absolute(location)
        self.is_local = not storage.is_url(self.location)
        self.fs, self._root = storage.filesystem(self.location)

    def path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def names(self, below: str = "") -> list[str]:
        try:
            paths = self.fs.ls(self.path(below).rstrip("/"), detail=False)
        except FileNotFoundError:
            return []
        return sorted(posixpath.basename(path.rstrip("/")) for path in paths)

    def shards(self) -> list[str]:
        """Oldest first. Of two rows with one id, that in the later shard counts."""
        return [name for name in self.names() if SHARD.fullmatch(name)]

    def size(self, name: str) -> int:
        return int(self.fs.size(self.path(name)))

    def open(self, name: str) -> Any:
        """For Arrow to read. Local files are read by position, so forked workers can share them."""
        import pyarrow as pa

        return (
            pa.OSFile(os.fsencode(self.path(name)))
            if self.is_local
            else self.fs.open(self.path(name), "rb", cache_type="none")
        )

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self.fs.cat_file(self.path(name)))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read_json(self, name: str) -> Any:
        return json.loads(self.read(name) or b"null")

    def write(self, name: str, data: bytes) -> None:
        if not self.is_local:
            self.fs.pipe_file(self.path(name), data)
            return
        # Leases and marks are written with no lease, so a tidier may take the draft for a leftover.
        with Draft(self) as draft, suppress(FileNotFoundError):
            draft.file.write(data)
            return draft.publish(name)
        self.write(name, data)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm_file(self.path(name))

    def make_parent(self, name: str) -> None:
        if self.is_local:
            os.makedirs(os.path.dirname(self.path(name)), exist_ok=True)


class Draft:
    """A file that is being written where no reader looks."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._name = folder, f"{DRAFTS}/{uuid.uuid4().hex}"
        folder.make_parent(self._name)
        self.file: BinaryIO = folder.fs.open(folder.path(self._name), "wb")

    def publish(self, name: str) -> None:
        folder = self._folder
        source, target = folder.path(self._name), folder.path(name)
        if not folder.is_local:
            self.file.close()
            folder.fs.cp_file(source, target)
            return
        self.file.flush()
        os.fsync(self.file.fileno())
        self.file.close()
        folder.make_parent(name)
        os.replace(source, target)
        parent = os.open(os.path.dirname(target), os.O_RDONLY)
        try:
            os.fsync(parent)  # the new name must last before the files that it replaces go
        finally:
            os.close(parent)

    def discard(self) -> None:
        with suppress(OSError):
            self.file.close()
        self._folder.remove(self._name)

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()


def new_names(folder: Folder, others: list[str]) -> Iterator[str]:
    """Stems that sort after every shard and after `others`, and that no other writer uses."""
    used = [int(name.split("-")[1]) for name in (*folder.shards(), *others)]
    prefix = f"part-{max(used, default=-1) + 1:06d}-{uuid.uuid4().hex[:12]}"
    return (f"{prefix}-{number:06d}" for number in range(10**6))
