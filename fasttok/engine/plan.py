"""The operations that the native engine runs. csrc/plan.h defines what each computes.

Integers named after a role are buffers; tensors are contiguous float32 on the CPU.
"""

from dataclasses import dataclass, field
from enum import IntEnum

from torch import Tensor

NO_BUFFER = -1
FILTER_TAPS, GATE_UNITS = 12, 16


class Activation(IntEnum):
    NONE = 0
    ELU = 1
    GELU = 2


@dataclass
class Product:
    input: int
    output: int
    weight: Tensor  # [width, taps, channels]
    bias: Tensor  # [width]
    stride: int = 1
    dilation: int = 1
    replicate: bool = False
    exact: bool = False
    residual: int = NO_BUFFER
    activated: int = NO_BUFFER
    activation: Activation = Activation.NONE


@dataclass
class Norm:
    input: int
    output: int
    weight: Tensor
    bias: Tensor
    epsilon: float


@dataclass
class Attention:
    input: int
    output: int
    heads: int
    window: int
    turns: Tensor  # [head_dim / 2]


@dataclass
class Upsample:
    input: int
    output: int
    weight: Tensor  # [2, stride, channels]


@dataclass
class Pick:
    scores: int
    input: int
    codes: int
    remainder: int
    column: int
    codebook: Tensor  # [entries, width]


@dataclass
class Gather:
    codes: int
    output: int
    column: int
    codebooks: Tensor  # [count, entries, width]


class Function(IntEnum):
    IDENTITY = 0
    ELU = 1
    RELU = 2
    TANH = 3
    SNAKE = 4


@dataclass(frozen=True)
class Prologue:
    function: Function = Function.IDENTITY
    frequency: Tensor | None = None  # [channels]
    gain: Tensor | None = None  # [channels]
    filters: Tensor | None = None  # [2, FILTER_TAPS]


@dataclass
class Conv(Product):
    before: int = 0
    reflect: bool = False
    prologue: Prologue = Prologue()


@dataclass
class Recurrence:
    gates: int
    residual: int
    output: int
    column: int
    reverse: bool
    weight: Tensor  # [width of gates, hidden]


Op = Product | Norm | Attention | Upsample | Pick | Gather | Recurrence


@dataclass
class Plan:
    frame_values: list[int] = field(default_factory=list)  # per buffer
    ops: list[Op] = field(default_factory=list)
    input: int = 0
    output: int = NO_BUFFER

    def new_buffer(self, frame_values: int) -> int:
        self.frame_values.append(frame_values)
        return len(self.frame_values) - 1
