"""Runs layers that are not causal: a clip is cut at fixed places, and each piece runs alone."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn

from fasttok.engine.native import engine_threads
from fasttok.engine.one_thread import map_on_one_thread_each
from fasttok.engine.reference import full_precision
from fasttok.engine.runner import Direction, Runner, Slot
from fasttok.errors import FasttokError

T = TypeVar("T")
# Some layers, from one list of pieces to another. A piece is [1, time, channels].
Stage = Callable[[list[Tensor]], list[Tensor]]

# Whole pieces in a step: enough to repay an LSTM's weights, and to keep every thread busy.
FEWEST_STEP_PIECES, STEP_PIECES_A_THREAD = 8, 2
MAX_SLOTS = 512  # they hold nothing


def step_pieces() -> int:
    return max(FEWEST_STEP_PIECES, STEP_PIECES_A_THREAD * engine_threads())


def in_groups(items: Iterable[T], size: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """The items in order, as many at a time as have `most` in size, which bounds the memory."""
    group: list[T] = []
    total = 0
    for item in items:
        if group and total + size(item) > most:
            yield group
            group, total = [], 0
        group.append(item)
        total += size(item)
    if group:
        yield group


class TorchStage:
    """Layers in PyTorch, one piece at a time."""

    def __init__(self, layers: nn.Module) -> None:
        self.layers = layers

    def __call__(self, pieces: list[Tensor]) -> list[Tensor]:
        run = self._function_for(pieces)
        with full_precision(pieces[0].device):
            if pieces[0].device.type == "cpu":
                return map_on_one_thread_each(run, pieces, engine_threads())
            return [run(x) for x in pieces]

    def _function_for(self, pieces: Sequence[Tensor]) -> Callable[[Tensor], Tensor]:
        return self._run

    @torch.no_grad()
    def _run(self, x: Tensor) -> Tensor:
        # A copy, since BLAS libraries may round by the alignment of their input.
        return self.layers(x.clone(memory_format=torch.contiguous_format))


class PieceRunner(Runner):
    max_slots = MAX_SLOTS

    def __init__(self, direction: Direction, stage: Stage) -> None:
        assert direction.piece_frames is not None
        self._direction, self.stage = direction, stage
        weight = next(direction.layers.parameters())
        self.device, self._dtype = weight.device, weight.dtype
        self.grain = direction.piece_frames
        self.step_frames = step_pieces() * self.grain

    def new_slot(self) -> Slot:
        return Slot(None)

    @torch.no_grad()
    def step(self, slots: Sequence[Slot], frames: Sequence[int], rows: Tensor) -> Tensor:
        direction, total = self._direction, sum(frames)
        width = direction.input_rows * direction.input_width
        if rows.shape != (total, width) or min(frames, default=0) < 0:
            raise FasttokError(f"a step of {total} frames got rows of shape {list(rows.shape)}")
        if any(n and slot.position % self.grain for slot, n in zip(slots, frames, strict=True)):
            raise FasttokError(
                f"these layers are not causal, so a clip can go on only after a multiple of "
                f"{self.grain} frames"
            )
        out = torch.empty(
            total, direction.output_values, dtype=direction.output_dtype, device=self.device
        )
        pieces = [
            slice(first, min(first + self.grain, end))
            for start, end in pairwise([0, *accumulate(frames)])
            for first in range(start, end, self.grain)
        ]
        for group in in_groups(pieces, lambda x: x.stop - x.start, self.step_frames):
            results = self.stage([self._input(rows[piece]) for piece in group])
            for piece, result in zip(group, results, strict=True):
                if result.numel() != out[piece].numel():
                    raise FasttokError(
                        "the layers' strides do not add up to the codec's frame size"
                    )
                out[piece] = result.reshape(-1, direction.output_values)
        for slot, count in zip(slots, frames, strict=True):
            slot.position += count
        return out

    def _input(self, rows: Tensor) -> Tensor:
        rows = rows.to(self.device, self._dtype if rows.is_floating_point() else None)
        return rows.reshape(1, -1, self._direction.input_width)
