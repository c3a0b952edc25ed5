"""The per-file work after a step, on a thread of its own: codes are sorted back into clips."""

import pickle
import queue
import threading
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from fasttok.corpus.blocks import Block
from fasttok.corpus.work import Codes, Emit, Failure, Result


@dataclass
class Step:
    blocks: list[tuple[int, Block]] = field(default_factory=list)  # each with its decoder's number
    crashes: list[tuple[int, Result]] = field(default_factory=list)
    codes: Codes | None = None


class Collector:
    def __init__(self, no_frames: Codes, emit: Emit) -> None:
        self._emit = emit
        self._empty = no_frames
        self._parts: dict[int, dict[int, list[Codes]]] = defaultdict(lambda: defaultdict(list))
        self._queue: queue.Queue[Step | Result | None] = queue.Queue(maxsize=256)
        self._overflowed = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def put(self, item: Step | Result) -> None:
        self._queue.put(item)

    def check(self) -> None:
        if self._error:
            raise self._error

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _run(self) -> None:
        while (item := self._queue.get()) is not None:
            try:
                if not self._error:
                    self._emit(item) if isinstance(item, Result) else self._collect(item)
            except BaseException as error:
                self._error = error

    def _collect(self, step: Step) -> None:
        codes, at = self._empty if step.codes is None else step.codes, 0
        for decoder, block in step.blocks:
            parts, start = self._parts[decoder], at
            for lane, frames in zip(block.lanes, block.frames, strict=True):
                parts[lane].append(codes[at : at + frames])
                at += frames
            result, row_lanes = pickle.loads(block.news)
            for lane in row_lanes:
                result.codes.append(self._empty if lane is None else np.concatenate(parts[lane]))
            if _has_overflowed(codes[start:at]) or self._overflowed:
                self._overflowed = True
                _refuse_overflows(result)
            for lane in block.ended:
                parts.pop(lane, None)
            self._emit(result)
        for decoder, losses in step.crashes:
            self._parts.pop(decoder, None)
            self._emit(losses)


def _has_overflowed(frames: Codes) -> bool:
    """Where the CUDA engine's activations overflow, codes are negative and latents not finite."""
    if frames.dtype.kind == "f":
        return not np.isfinite(frames).all()
    return bool(frames.min(initial=0) < 0)


def _refuse_overflows(result: Result) -> None:
    pairs = list(zip(result.rows, result.codes, strict=True))
    bad = {row.stamp: row for row, codes in pairs if _has_overflowed(codes)}
    reason = "the audio overflows the GPU engine's number range"
    result.failures += [Failure(r.id, reason, r.recording, True) for r in bad.values()]
    result.rows = [row for row, _ in pairs if row.stamp not in bad]
    result.codes = [codes for row, codes in pairs if row.stamp not in bad]
