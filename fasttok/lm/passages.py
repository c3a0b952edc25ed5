"""Finds consecutive utterances, wherever they lie in the shards, by a sort on disk."""

import re
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fasttok.corpus.output.index import keys_of
from fasttok.corpus.output.tables import to_numpy
from fasttok.corpus.work import AUDIO_EXTENSIONS

FIELDS = ["offset", "recording", "channel", "speaker"]
MAX_CLIPS = 32  # in a passage
MAX_GAP = 10.0  # seconds between two segments
BUCKET_ROWS = 1 << 15
MAX_BUCKET_BITS = 10
# `series` hashes the recording's name without its last number, and that number // MAX_CLIPS.
KEYS = [("series", "u8"), ("number", "i8"), ("offset", "f8"), ("end", "f8"), ("speaker", "u4")]
MAX_DIGITS = 18
_NUMBERED = re.compile(rf"(.*[^0-9]|)([0-9]{{1,{MAX_DIGITS}}})([^0-9/]*)", re.DOTALL)
_EXTENSIONS = {extension.lstrip(".") for extension in AUDIO_EXTENSIONS}

Table = NDArray[Any]


def set_keys(rows: Table, fields: pa.Table, seconds: NDArray[Any], corpus: int) -> None:
    recordings, channels, speakers = (fields[x].to_pylist() for x in FIELDS[1:])
    names, series, numbers = dict[Any, int](), [], []
    for name, channel in zip(recordings, channels, strict=True):
        stem, _, extension = name.rpartition(".")
        if extension.lower() not in _EXTENSIONS:
            stem = name
        before, after = stem.rstrip(string.digits), ""
        if not 0 < len(digits := stem[len(before) :]) <= MAX_DIGITS:  # the regex is slower
            match = _NUMBERED.fullmatch(stem)
            before, digits, after = match.groups() if match else (stem, "0", "/")
        numbers.append(number := int(digits))
        series.append(names.setdefault((before, after, channel, number // MAX_CLIPS), len(names)))
    rows["series"] = keys_of([f"{corpus} {name}" for name in names]).view("u8")[series]
    rows["number"], rows["offset"] = numbers, to_numpy(fields["offset"].combine_chunks())
    rows["end"] = rows["offset"] + seconds
    hashes = {name: crc32(repr(name).encode()) for name in set(speakers)}
    rows["speaker"] = [hashes[name] for name in speakers]


class Sorter:
    """Rows wait in files by the top bits of their series, so only one file's are in memory."""

    def __init__(self, folder: Path, dtype: np.dtype[Any], rows: int) -> None:
        self._bits = min((rows // BUCKET_ROWS).bit_length(), MAX_BUCKET_BITS)
        self._files = [folder / f"bucket-{number}" for number in range(1 << self._bits)]
        self._dtype, self._held, self._count = dtype, list[Table](), 0

    def add(self, rows: Table) -> None:
        self._held.append(rows)
        self._count += len(rows)
        if self._count >= BUCKET_ROWS:
            self._flush()

    def sorted(self) -> Iterator[tuple[Table, NDArray[np.int64]]]:
        """Rows in order, a part at a time, and those at which a passage starts."""
        self._flush()
        for path in filter(Path.exists, self._files):
            rows = np.fromfile(path, self._dtype)
            path.unlink()
            rows = rows.take(np.lexsort([rows[name] for name, _ in reversed(KEYS)]))
            yield rows, _passage_starts(rows)

    def _flush(self) -> None:
        rows = np.concatenate([np.zeros(0, self._dtype), *self._held])
        self._held, self._count = [], 0
        buckets = (rows["series"] >> np.uint64(32) >> np.uint64(32 - self._bits)).astype(np.int16)
        ends = np.bincount(buckets, minlength=len(self._files)).cumsum()
        parts = np.split(rows.take(buckets.argsort(kind="stable")), ends[:-1])
        for path, part in zip(self._files, parts, strict=True):
            if len(part):
                with path.open("ab") as file:
                    file.write(part.tobytes())


def _passage_starts(rows: Table) -> NDArray[np.int64]:
    last, this = rows[:-1], rows[1:]
    step = this["number"] - last["number"]
    next_segment = (step == 0) & (this["offset"] > last["offset"])
    next_segment &= this["offset"] - last["end"] <= MAX_GAP
    next_file = (step == 1) & (this["offset"] == 0) & (last["offset"] == 0)
    next_file &= this["speaker"] == last["speaker"]
    follows = np.append(False, (this["series"] == last["series"]) & (next_segment | next_file))
    numbers = np.arange(len(rows))
    in_run = numbers - np.maximum.accumulate(np.where(follows, 0, numbers))
    return np.flatnonzero(in_run % MAX_CLIPS == 0)
