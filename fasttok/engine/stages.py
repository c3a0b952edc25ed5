"""Splits layers that are not causal into stretches for the CPU engine and stretches for PyTorch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor, nn

from fasttok.engine import piece_lowering
from fasttok.engine.lowering import Draft, Unsupported, Value, lower_layer
from fasttok.engine.native import CpuPlanRunner
from fasttok.engine.pieces import Stage, in_groups, step_pieces
from fasttok.engine.products import AssistedStage, PackedWeights
from fasttok.engine.runner import Direction
from fasttok.errors import FasttokError
from fasttok.nn.recurrent import SkipLSTM
from fasttok.nn.split_rvq import Quantize
from fasttok.nn.streaming import Chain, Concat

# What PyTorch's layers give is found by running them on so many frames. Being prime, it shows a
# length that is no whole number of rows a frame.
PROBE_FRAMES = 7


@dataclass
class Series:
    stages: list[Stage]

    def __call__(self, pieces: list[Tensor]) -> list[Tensor]:
        for stage in self.stages:
            pieces = stage(pieces)
        return pieces


@dataclass
class SideBySide:
    stages: list[Stage]

    def __call__(self, pieces: list[Tensor]) -> list[Tensor]:
        results = [stage(pieces) for stage in self.stages]
        return [torch.cat(parts, dim=2) for parts in zip(*results, strict=True)]


class EngineStage:
    """Consecutive layers as one plan, in whose steps each piece is a whole stream."""

    def __init__(self, x: Tensor) -> None:
        """With no layers yet, for inputs shaped as the probe `x`."""
        self.layers = Chain()
        self._rows, self._width, self._dtype = x.shape[1] // PROBE_FRAMES, x.shape[2], x.dtype
        self._plan = Draft(rules=piece_lowering.RULES)
        self._value = Value(self._plan.new_buffer(self._rows * self._width), self._rows)

    def add(self, layer: nn.Module) -> bool:
        """Take the layer, or change nothing if the engine cannot run it."""
        plan = replace(self._plan, frame_values=[*self._plan.frame_values], ops=[*self._plan.ops])
        try:  # without its producer, which a layer that fails half-way must not have changed
            self._value = lower_layer(plan, layer, replace(self._value, producer=None))
        except Unsupported:
            return False
        self._plan = plan
        self.layers.append(layer)
        return True

    def finish(self, step_frames: int, dtype: torch.dtype) -> Tensor:
        """Build the engine, and give a probe of its output."""
        plan = vars(self).pop("_plan")  # the engine has its own copy of the weights
        y = piece_lowering.settled(plan, vars(self).pop("_value"))
        plan.output, width = y.buffer, piece_lowering.width_of(plan, y)
        gives_codes = isinstance(self.layers[-1], Quantize)
        direction = Direction(
            self.layers,
            self._rows,
            self._width,
            torch.float32 if self._dtype.is_floating_point else torch.int32,
            y.rows * width,
            torch.int32 if gives_codes else torch.float32,
        )
        self._runner = CpuPlanRunner(direction, plan, step_frames)
        dtype = torch.int32 if gives_codes else dtype
        self._output = torch.zeros(1, PROBE_FRAMES * y.rows, width, dtype=dtype, device="cpu")
        return self._output

    def __call__(self, pieces: list[Tensor]) -> list[Tensor]:
        runner, results = self._runner, []
        for group in in_groups(map(self._frames_of, pieces), len, runner.step_frames):
            frames = [len(x) for x in group]
            out = runner.step([runner.new_slot() for _ in group], frames, torch.cat(group))
            results += out.to(self._output.dtype).split(frames)
        return [y.view(1, -1, self._output.shape[2]) for y in results]

    def _frames_of(self, x: Tensor) -> Tensor:
        frames, rest = divmod(x.shape[1], self._rows)
        if rest or frames > self._runner.step_frames or x.shape[2] != self._width:
            raise FasttokError(
                f"the layer before a {type(self.layers[0]).__name__} gave shape {list(x.shape)}, "
                f'not {self._rows} rows of {self._width} for each frame; use backend="torch"'
            )
        return x.reshape(frames, self._rows * self._width)


@torch.no_grad()
def native_stage(direction: Direction) -> Stage:
    assert direction.piece_frames is not None
    dtype = next(direction.layers.parameters()).dtype
    x = torch.zeros(
        (1, PROBE_FRAMES * direction.input_rows, direction.input_width),
        dtype=dtype if direction.input_dtype.is_floating_point else direction.input_dtype,
        device="cpu",
    )
    splitter = _Splitter(direction.piece_frames, dtype, PackedWeights(direction.layers))
    return splitter.split(direction.layers, x)[0]


@dataclass
class _Splitter:
    piece_frames: int
    dtype: torch.dtype  # of the weights
    weights: PackedWeights

    def split(self, layers: nn.Module, x: Tensor) -> tuple[Stage, Tensor]:
        """Their stage for inputs shaped as the probe `x`, and a probe of its output."""
        stages: list[Stage] = []
        left = list(_flattened(layers))
        while left:
            stage: Stage
            if type(left[0]) is Concat:
                parts, probes = zip(
                    *(self.split(b, x) for b in cast(Concat, left.pop(0))), strict=True
                )
                stage, x = SideBySide(list(parts)), torch.cat(probes, dim=2)
            elif lowered := self._take_stretch(left, x):
                stage, x = lowered
            else:
                stage = AssistedStage(left.pop(0), self.weights)
                (x,) = stage([x])
            if (
                stages
                and isinstance(stage, AssistedStage)
                and isinstance(stages[-1], AssistedStage)
            ):
                stages[-1].layers = Chain(stages[-1].layers, stage.layers)
            else:
                stages.append(stage)
        return Series(stages), x

    def _take_stretch(self, left: list[nn.Module], x: Tensor) -> tuple[Stage, Tensor] | None:
        """An LSTM is a stretch by itself: it needs many pieces in a step, and has room for them."""
        if x.ndim != 3 or len(x) != 1 or not x.numel() or x.shape[1] % PROBE_FRAMES:
            return None
        stage, recurrent = EngineStage(x), isinstance(left[0], SkipLSTM)
        while left and isinstance(left[0], SkipLSTM) == recurrent and stage.add(left[0]):
            left.pop(0)
        if not stage.layers:
            return None
        pieces = step_pieces() if recurrent else 1
        return stage, stage.finish(pieces * self.piece_frames, self.dtype)


def _flattened(layer: nn.Module) -> Iterator[nn.Module]:
    if type(layer) is Chain:
        for inner in layer:
            yield from _flattened(inner)
    else:
        yield layer
