"""Turns a corpus into one file of features a clip, which training reads in any order."""

import hashlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from fasttok.corpus.waveforms import read_waveforms
from fasttok.corpus.work import Failure
from fasttok.train.files import replacing

SHOWN_FAILURES = 5

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Features:
    """What an objective wants of each clip."""

    name: str  # of its folder in the cache; it names all that `compute` depends on
    sample_rate: int
    rows_per_second: float
    frame_rows: int  # a segment's length is a multiple of this
    compute: Callable[[Tensor], Batch]  # [samples] -> tensors of [rows, ...]
    start_rows: int = 0  # to fit the initial weights to, where a batch has too few


class StoredClip(NamedTuple):
    id: str
    speaker: str | None
    key: str  # a digest of the waveform, so the cache cannot be out of date
    rows: int


class Store:
    def __init__(self, cache: Path, features: Features) -> None:
        self.folder, self.features = cache / features.name, features

    def path(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key}.safetensors"

    def add_corpus(self, data: str) -> Iterator[StoredClip]:
        """Every readable clip that is not empty. Only new audio is computed."""
        failures: list[Failure] = []
        for row, wave in read_waveforms(data, self.features.sample_rate, failures=failures):
            if len(wave):
                yield self.add(row.id, row.speaker, torch.from_numpy(wave))
        if failures:
            shown = "; ".join(f"{bad.id}: {bad.reason}" for bad in failures[:SHOWN_FAILURES])
            warnings.warn(f"left out {len(failures):,} unreadable clip(s): {shown}", stacklevel=1)

    def add(self, id: str, speaker: str | None, wave: Tensor) -> StoredClip:
        key = hashlib.sha256(wave.contiguous().numpy().data).hexdigest()[:32]
        if not (path := self.path(key)).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                save_file({k: x.cpu() for k, x in self.features.compute(wave).items()}, draft)
        with safe_open(path, "pt") as file:
            return StoredClip(id, speaker, key, file.get_slice(file.keys()[0]).get_shape()[0])

    def read(self, clip: StoredClip, start: int = 0, end: int | None = None) -> Batch:
        with safe_open(self.path(clip.key), "pt") as file:
            return {name: file.get_slice(name)[start:end] for name in file.keys()}  # noqa: SIM118
