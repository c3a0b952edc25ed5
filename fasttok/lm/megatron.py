"""Megatron's indexed dataset: ids in PREFIX.bin, and where each document lies in PREFIX.idx."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fasttok.lm.layout import Ids

MAGIC, VERSION = b"MMIDIDX\0\0", 1
TYPE_CODES = {"uint8": 1, "int32": 4, "uint16": 8}
# In the order in which they take their names: PREFIX.idx is what makes an export readable.
SUFFIXES = (".json", ".jsonl", ".mask.bin", ".mask.idx", ".bin", ".idx")
CHUNK = 1 << 16  # documents


class MegatronWriter:
    """One sequence for each document. Loss masks are a second dataset, PREFIX.mask."""

    def __init__(
        self, prefix: Path, dtype: np.dtype[Any], has_mask: bool, files: ExitStack
    ) -> None:
        self._prefix, self._dtype, self._has_mask, self._count = prefix, dtype, has_mask, 0
        names = [".bin", ".jsonl", ".lengths", *[".mask.bin"] * has_mask]
        paths = {suffix: Path(f"{prefix}{suffix}") for suffix in names}
        self._files = {suffix: files.enter_context(x.open("w+b")) for suffix, x in paths.items()}

    def add(
        self, ids: Ids, mask: NDArray[np.bool_], ends: Sequence[int], notes: list[bytes]
    ) -> None:
        """`ids` and `mask` are [steps, ...]; `ends` count steps."""
        self._files[".bin"].write(ids.data)
        if self._has_mask:
            self._files[".mask.bin"].write(mask.data)
        self._files[".lengths"].write((np.diff(ends, prepend=0) * ids[0].size).astype("<i4").data)
        self._files[".jsonl"].write(b"\n".join([*notes, b""]))
        self._count += len(ends)

    def finish(self) -> None:
        self._write_index(".idx", self._dtype)
        if self._has_mask:
            self._write_index(".mask.idx", np.dtype(np.uint8))

    def _write_index(self, suffix: str, dtype: np.dtype[Any]) -> None:
        counts = self._count, self._count + 1  # of sequences, and of documents' edges
        with Path(f"{self._prefix}{suffix}").open("wb") as index:
            index.write(MAGIC + struct.pack("<QBQQ", VERSION, TYPE_CODES[dtype.name], *counts))
            index.writelines(lengths.data for lengths in self._lengths())
            at = 0  # bytes
            for lengths in self._lengths():
                sizes = lengths.astype("<i8") * dtype.itemsize
                index.write((at + sizes.cumsum() - sizes).data)
                at += int(sizes.sum())
            for first in range(0, self._count + 1, CHUNK):
                index.write(np.arange(first, min(first + CHUNK, self._count + 1), dtype="<i8").data)

    def _lengths(self) -> Iterator[NDArray[np.int32]]:
        (file := self._files[".lengths"]).seek(0)
        while data := file.read(4 * CHUNK):
            yield np.frombuffer(data, "<i4")
