"""A step's way to the device and back."""

from collections import deque
from typing import Any

import torch

from fasttok.codecs.waveform import Samples
from fasttok.corpus.work import Codes


class Staging:
    """For devices that compute as they are called."""

    lag = 0  # steps that may be under way before the oldest one's codes are fetched

    def __init__(self, frames: int, frame_size: int) -> None:
        self._buffer = torch.empty(frames, frame_size, dtype=torch.float32, device="cpu")

    def next_buffer(self) -> Samples:
        """Where to put the next step's audio: [frames, frame_size]."""
        return self._buffer.numpy()

    def upload(self, frames: int) -> torch.Tensor:
        return self._buffer[:frames]

    def download(self, codes: torch.Tensor) -> None:
        self._codes = codes.cpu().numpy().copy()

    def fetch(self) -> Codes:
        """The oldest step's codes."""
        return self._codes


class CudaStaging(Staging):
    """While one step computes, the next is copied up from pinned memory on a stream of its own.

    A buffer comes round again only after its step was fetched, so nothing still reads it.
    """

    lag = 2

    def __init__(self, frames: int, frame_size: int, device: torch.device) -> None:
        shape = (self.lag + 1, frames, frame_size)
        self._host = torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=True)
        self._rows = torch.empty(shape, dtype=torch.float32, device=device)
        self._compute = torch.cuda.current_stream(device)
        self._copies = torch.cuda.Stream(device)
        self._copies.wait_stream(self._compute)  # `_rows` may reuse memory still in use
        self._turn = 0
        self._under_way: deque[tuple[torch.Tensor, Any]] = deque()

    def next_buffer(self) -> Samples:
        return self._host[self._turn].numpy()

    def upload(self, frames: int) -> torch.Tensor:
        rows = self._rows[self._turn, :frames]
        with torch.cuda.stream(self._copies):
            rows.copy_(self._host[self._turn, :frames], non_blocking=True)
        self._compute.wait_stream(self._copies)
        self._turn = (self._turn + 1) % len(self._host)
        return rows

    def download(self, codes: torch.Tensor) -> None:
        host = codes.to("cpu", non_blocking=True)  # torch pins the target of such a copy
        self._under_way.append((host, self._compute.record_event()))

    def fetch(self) -> Codes:
        host, copied = self._under_way.popleft()
        copied.synchronize()
        return host.numpy().copy()  # a long file keeps its codes, which must not stay pinned


def staging_for(device: torch.device, frames: int, frame_size: int) -> Staging:
    if device.type == "cuda":
        return CudaStaging(frames, frame_size, device)
    return Staging(frames, frame_size)
