"""WebDataset shards: for each document, KEY.ids.npy, KEY.json and perhaps KEY.mask.npy.

Headers are filled in from a template, since tarfile and numpy.save take longer for a document than
all the rest of an export.
"""

import tarfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from fasttok.lm.layout import Ids

BLOCK = tarfile.BLOCKSIZE
KEY_DIGITS = 12
_CHECKSUM = slice(148, 156)
_ZEROS = [bytes(-size % BLOCK) for size in range(BLOCK)]


class TarWriter:
    def __init__(self, folder: Path, shard_bytes: int, has_mask: bool, files: ExitStack) -> None:
        self._folder, self._shard_bytes, self._has_mask = folder, shard_bytes, has_mask
        self._file: BinaryIO | None = None
        self._documents = self._shards = self._size = 0
        self._parts: list[Any] = []
        files.callback(lambda: self._file and self._file.close())

    def add(
        self, ids: Ids, mask: NDArray[np.bool_], ends: Sequence[int], notes: list[bytes]
    ) -> None:
        """`ids` and `mask` are [steps, ...], which readers get as [..., steps]."""
        arrays = [("ids.npy", ids), *[("mask.npy", mask)] * self._has_mask]
        columns = [(name, x.dtype.str, x.data.cast("B"), x[0].nbytes) for name, x in arrays]
        streams, parts = ids.shape[1:], self._parts
        for (start, stop), note in zip(pairwise([0, *ends]), notes, strict=True):
            key = b"%0*d" % (KEY_DIGITS, self._documents)
            key_sum = sum(key) - KEY_DIGITS * ord("0")
            for name, dtype, data, step_bytes in columns:
                preface = _npy_header(dtype, (*streams, stop - start))
                size = len(preface) + (stop - start) * step_bytes
                body = data[start * step_bytes : stop * step_bytes]
                parts += _header(key, key_sum, name, size), preface, body, _ZEROS[size % BLOCK]
                self._size += BLOCK + size + -size % BLOCK
            parts += _header(key, key_sum, "json", len(note)), note, _ZEROS[len(note) % BLOCK]
            self._size += BLOCK + len(note) + -len(note) % BLOCK
            self._documents += 1
            if self._size >= self._shard_bytes:
                self.finish()
        self._write()

    def finish(self) -> None:
        """End the open shard."""
        self._write()
        if self._file:
            self._file.write(bytes(2 * BLOCK))
            self._file.close()
        self._file, self._size = None, 0

    def _write(self) -> None:
        if self._parts:
            if self._file is None:
                self._file = (self._folder / f"shard-{self._shards:06d}.tar").open("wb")
                self._shards += 1
            self._file.write(b"".join(self._parts))
            self._parts.clear()


def _header(key: bytes, key_sum: int, extension: str, size: int) -> bytes:
    before, checksum, after = _template(extension, size)
    return b"%b%b%06o\0 %b" % (key, before, checksum + key_sum, after)


@lru_cache(1 << 13)
def _template(extension: str, size: int) -> tuple[bytes, int, bytes]:
    """Of the key 0: what stands between the key and the checksum, the checksum, and the rest."""
    member = tarfile.TarInfo(f"{'0' * KEY_DIGITS}.{extension}")
    member.size = size
    header = member.tobuf(tarfile.GNU_FORMAT)
    return (
        header[KEY_DIGITS : _CHECKSUM.start],
        int(header[_CHECKSUM][:6], 8),
        header[_CHECKSUM.stop :],
    )


@lru_cache(1 << 13)
def _npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    fields = {"descr": dtype, "fortran_order": len(shape) > 1, "shape": shape}
    return b"\x93NUMPY\1\0\x76\0%-117b\n" % repr(fields).encode()  # 128 bytes, in version 1.0
