"""Runs plans on the native engine. This owns the tensors whose addresses the extension gets."""

import os
import threading
from abc import abstractmethod
from collections.abc import Sequence
from importlib import import_module

import numpy as np
import torch
from numpy.typing import NDArray

from fasttok.engine.allowance import cpu_allowance
from fasttok.engine.lowering import lower
from fasttok.engine.plan import Plan
from fasttok.engine.runner import Direction, Runner, Slot
from fasttok.errors import FasttokError

_ADDRESS, _POSITION, _FRAMES, _STEPS = range(4)  # the columns of Segment in csrc/plan.h


class NativeRunner(Runner):
    """Cuts a step into pieces that fit an engine's scratch memory."""

    grain = 1

    def __init__(self, direction: Direction, state_values: int, max_frames: int) -> None:
        self._direction = direction
        self._state_values, self._max_frames = state_values, max_frames
        self._locks: dict[int, threading.Lock] = {}  # by process, since a fork may copy one held

    @abstractmethod
    def _advance(self, table: NDArray[np.int64], rows: torch.Tensor, out: torch.Tensor) -> None:
        """Run the segments of `table`, which hold `max_frames` frames at most."""

    def new_slot(self) -> Slot:
        return Slot(torch.empty(self._state_values, dtype=torch.float32, device=self.device))

    def step(
        self, slots: Sequence[Slot], frames: Sequence[int], rows: torch.Tensor
    ) -> torch.Tensor:
        direction, total = self._direction, sum(frames)
        width = direction.input_rows * direction.input_width
        if rows.shape != (total, width) or min(frames, default=0) < 0:
            raise FasttokError(f"a step of {total} frames got rows of shape {list(rows.shape)}")
        if len(set(slots)) != len(frames) or not all(map(self._fits, slots)):
            raise FasttokError("a step needs distinct slots that this kind of runner made")
        rows = rows.to(self.device, direction.input_dtype, non_blocking=self.device.type != "cpu")
        rows = rows.contiguous()
        out = torch.empty(
            total, direction.output_values, dtype=direction.output_dtype, device=self.device
        )
        if total == 0:
            return out

        table = np.array([(s.memory.data_ptr(), s.position, 0, s.steps) for s in slots], np.int64)
        ends = np.cumsum(frames)
        pieces = -(-total // self._max_frames)
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            for piece in range(pieces):
                start, end = total * piece // pieces, total * (piece + 1) // pieces
                table[:, _FRAMES] = np.diff(ends.clip(start, end), prepend=start)
                active = table[:, _FRAMES] > 0
                self._advance(table[active], rows[start:end], out[start:end])
                table[:, _POSITION] += table[:, _FRAMES]
                table[:, _STEPS] += active
        for slot, progress in zip(slots, table[:, [_POSITION, _STEPS]].tolist(), strict=True):
            slot.position, slot.steps = progress
        return out

    def _fits(self, slot: Slot) -> bool:
        memory = slot.memory
        return (
            isinstance(memory, torch.Tensor)
            and memory.numel() == self._state_values
            and memory.device == self.device
        )


def instruction_sets() -> list[str]:
    """What this processor can run, fastest first. Raises ImportError without the extension."""
    return import_module("fasttok._cpu").instruction_sets()


def instruction_set() -> str:
    """The fastest instruction set, or the one that FASTTOK_ISA names."""
    available = instruction_sets()
    chosen = os.environ.get("FASTTOK_ISA") or available[0]
    if chosen not in available:
        raise FasttokError(f"FASTTOK_ISA is {chosen!r}; this processor runs {', '.join(available)}")
    return chosen


def engine_threads() -> int:
    return min(cpu_allowance(), torch.get_num_threads())


class CpuPlanRunner(NativeRunner):
    device = torch.device("cpu")

    def __init__(self, direction: Direction, plan: Plan, step_frames: int) -> None:
        self.step_frames = step_frames
        self._engine = import_module("fasttok._cpu").Engine(
            plan, instruction_set(), step_frames, engine_threads()
        )
        super().__init__(direction, self._engine.state_values, step_frames)

    def _advance(self, table: NDArray[np.int64], rows: torch.Tensor, out: torch.Tensor) -> None:
        self._engine.step(table, rows.data_ptr(), out.data_ptr(), engine_threads())


class CpuRunner(CpuPlanRunner):
    def __init__(self, direction: Direction) -> None:
        # Two blocks of 60 tiles a thread in the layers with one tile a frame.
        super().__init__(direction, lower(direction), min(120 * max(engine_threads(), 2), 1920))
        # Enough clips of half a second to fill a step; each of Mimi's slots takes 8.6 MB.
        self.max_slots = min(self.step_frames // 6, 64)
