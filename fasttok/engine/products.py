"""Runs the large matrix products of layers that stay in PyTorch on the CPU engine.

It needs fewer multiplications, and its sums do not follow the thread count, so a piece can use the
threads that other pieces leave idle.
"""

import threading
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fasttok.engine import lowering, native
from fasttok.engine.long_conv import LongConv
from fasttok.engine.pieces import TorchStage
from fasttok.engine.plan import Conv
from fasttok.nn.conv import CentredConv
from fasttok.nn.speech_models import SpeechModel

FEWEST_WEIGHTS = 1 << 18
CHANNEL_MULTIPLE = 32  # the engine reads whole vectors, and PyTorch's tensors end with their rows


class PackedWeights:
    """Engine operations for the large weights of `layers`, each made when it is first met."""

    def __init__(self, layers: nn.Module) -> None:
        modules = list(layers.modules())
        # The engine's convs give transposed results, which code that we do not know may not take.
        known = [
            x for m in modules if isinstance(m, SpeechModel | CentredConv) for x in m.modules()
        ]
        owners: list[nn.Linear | nn.Conv1d] = [m for m in modules if isinstance(m, nn.Linear)]
        owners += [m for m in known if isinstance(m, nn.Conv1d)]
        self._biases: dict[Tensor, Tensor | None] = {
            weight: owner.bias
            for owner in owners
            for weight in owner.parameters(recurse=False)
            if weight.numel() >= FEWEST_WEIGHTS
            and weight.shape[1] % CHANNEL_MULTIPLE == 0
            and weight.dtype == torch.float32
        }
        self.long_convs: dict[Tensor, LongConv] = {
            m.weight: LongConv(m) for m in known if isinstance(m, nn.Conv1d) and LongConv.suits(m)
        }
        self._operations: dict[tuple[int, int, int], Any] = {}
        self._instruction_set, self._lock = native.instruction_set(), threading.Lock()

    def __len__(self) -> int:
        return len(self._operations)

    def can_run(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        known = weight in self._biases and self._biases[weight] is bias
        return known and x.dtype == torch.float32 and x.numel() > 0

    def run(self, x: Tensor, weight: Tensor, stride: int, before: int, threads: int) -> Tensor:
        """[T, channels] -> [T / stride, width], padded by `before` zeros and by enough after."""
        key = (id(weight), stride, before)
        if key not in self._operations:
            with self._lock:
                if key not in self._operations:
                    self._operations[key] = self._pack(weight, stride, before, threads)
        x = x.contiguous()
        y = x.new_empty(len(x) // stride, len(weight))
        self._operations[key].run(x.data_ptr(), y.data_ptr(), len(y), threads)
        return y

    def _pack(self, weight: Tensor, stride: int, before: int, threads: int) -> Any:
        taps = torch.atleast_3d(weight).mT
        taps = nn.functional.pad(taps, (0, 0, 0, -taps.shape[1] % stride))  # for Winograd's forms
        plan = lowering.Draft()
        x = lowering.Value(plan.new_buffer(stride * weight.shape[1]), stride)
        options = {"stride": stride, "before": before}
        plan.output = lowering.add_product(
            plan, x, taps, self._biases[weight], Conv, **options
        ).buffer
        return import_module("fasttok._cpu").Operation(plan, self._instruction_set, threads)


class _OnEngine(TorchFunctionMode):
    """Turns the calls of one thread to the engine, where it can run them."""

    def __init__(self, weights: PackedWeights, threads: Callable[[], int]) -> None:
        super().__init__()
        self._weights, self._threads = weights, threads

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = None
        if func is nn.functional.linear and not kwargs:
            result = self._linear(*args)
        elif func is torch.conv1d and not kwargs:
            result = self._conv(*args)
        return func(*args, **kwargs or {}) if result is None else result

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if not self._weights.can_run(x, weight, bias) or x.shape[-1:] != weight.shape[1:]:
            return None
        y = self._weights.run(x.reshape(-1, x.shape[-1]), weight, 1, 0, self._threads())
        return y.view(*x.shape[:-1], -1)

    def _conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, *rest: Any
    ) -> Tensor | None:
        if weight in self._weights.long_convs and x.shape[:-2] == (1,):
            return self._weights.long_convs[weight](x)
        if not self._weights.can_run(x, weight, bias) or x.shape[:-1] != (1, weight.shape[1]):
            return None
        given = [value[0] if isinstance(value, tuple | list) else value for value in rest]
        stride, padding, dilation, groups = given + [1, 0, 1, 1][len(given) :]
        if (dilation, groups) != (1, 1) or isinstance(padding, str):
            return None
        rows = (x.shape[2] + 2 * padding - weight.shape[2]) // stride + 1
        if not 0 < rows <= -(-x.shape[2] // stride):
            return None
        x = x[0].T
        if len(x) % stride:
            x = torch.cat([x, x.new_zeros(-len(x) % stride, x.shape[1])])
        return self._weights.run(x, weight, stride, padding, self._threads())[None, :rows].mT


class AssistedStage(TorchStage):
    """Layers in PyTorch, but for the products that `weights` holds."""

    def __init__(self, layers: nn.Module, weights: PackedWeights) -> None:
        super().__init__(layers)
        self.weights = weights

    def _function_for(self, pieces: Sequence[Tensor]) -> Callable[[Tensor], Tensor]:
        threads, unfinished = native.engine_threads(), list(pieces)

        def run(x: Tensor) -> Tensor:
            with _OnEngine(self.weights, lambda: max(threads // len(unfinished), 1)):
                y = self._run(x)
            unfinished.pop()
            return y

        return run
