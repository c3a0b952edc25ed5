"""What every back end offers: streams that advance together in ragged steps."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fasttok.nn.streaming import Chain


@dataclass(frozen=True)
class Direction:
    """A codec's layers from audio to codes, or back."""

    layers: Chain
    input_rows: int  # a frame
    input_width: int
    input_dtype: torch.dtype
    output_values: int  # a frame
    output_dtype: torch.dtype
    # For layers that are not causal: a clip is cut every so many frames, and each piece runs alone.
    piece_frames: int | None = None


@dataclass(eq=False)
class Slot:
    """One stream's state. It outlives a change of weights, but belongs to one kind of runner."""

    memory: Any  # conv tails and key/value rings, in the back end's own form
    position: int = 0  # frames done; at 0 the memory's content is ignored
    steps: int = 0

    def reset(self) -> None:
        self.position = 0


class Runner(ABC):
    """One direction of a codec with fixed weights."""

    device: torch.device
    step_frames: int  # frames, over all slots, that make a step run at full speed
    max_slots: int  # more streams in flight than this cost memory and gain nothing
    # A stream's output is reproducible if all its pieces but the last are multiples of this.
    grain: int

    @abstractmethod
    def new_slot(self) -> Slot: ...

    @abstractmethod
    def step(
        self, slots: Sequence[Slot], frames: Sequence[int], rows: torch.Tensor
    ) -> torch.Tensor:
        """Advance each of the distinct `slots` by its number of `frames`, however large.

        `rows` is [sum(frames), width], slot after slot, on any device; the result is laid out
        alike, on `device`. Audio is float32 with a frame's samples in a row, and codes are int32
        with a column for each codebook. The caller has checked the values.
        """

    def run_clips(self, clips: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Run whole clips of rows, each from a fresh state, `max_slots` of them at a time."""
        results: list[torch.Tensor] = []
        # Kept between calls, since fresh pages cost short clips 4%; taken, so threads share none.
        slots: list[Slot] = vars(self).pop("_idle_slots", [])
        remaining = iter(clips)
        while group := self._next_group(remaining):
            for slot in slots:
                slot.reset()
            slots += [self.new_slot() for _ in group[len(slots) :]]
            frames = [len(clip) for clip in group]
            rows = torch.cat([x.to(self.device) for x in group]) if group[1:] else group[0]
            results += self.step(slots[: len(group)], frames, rows).split(frames)
        self._idle_slots = slots
        return results

    def _next_group(self, clips: Iterator[torch.Tensor]) -> list[torch.Tensor]:
        """Several steps' worth, so that steps are nearly full yet few slots are needed."""
        group, frames = [], 0
        for clip in clips:
            group.append(clip)
            frames += len(clip)
            if len(group) == self.max_slots or frames >= 4 * self.step_frames:
                break
        return group
