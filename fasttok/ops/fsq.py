"""Finite scalar quantization (Mentzer et al., arXiv 2309.15505).

Dimension i is squashed to a position between 0 and levels[i] - 1, which rounds to a digit. The
index is those digits in mixed radix, the first the least significant.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fasttok.errors import FasttokError
from fasttok.ops.dispatch import (
    MAX_ROW,
    compute_dtype,
    operator,
    require_floats,
    require_positive,
    use_kernel,
)

MARGIN = 1e-3  # the paper's widening of the range


def fsq(x: Tensor, levels: Sequence[int], symmetric: bool = False) -> tuple[Tensor, Tensor]:
    """`x [..., len(levels)]` -> codes in [-1, 1] with straight-through gradients, and indices.

    `symmetric` spreads the levels evenly from -1 to 1, where the paper keeps one at zero.
    """
    _check(x, levels)
    if not use_kernel(x):
        return fsq_definition(x, levels, symmetric)
    return _fsq(x, list(levels), symmetric)


def fsq_bound(x: Tensor, levels: Sequence[int]) -> Tensor:
    """What `fsq` rounds: each position, counted from the level at zero. At least fp32."""
    _check(x, levels)
    position, centre = _positions(x, levels, False)
    return position - centre


def fsq_codes(indices: Tensor, levels: Sequence[int], symmetric: bool = False) -> Tensor:
    """The inverse: `indices [...]` -> fp32 codes `[..., len(levels)]`. Index -1 gives zeros."""
    check_levels(levels)
    check_indices(indices, math.prod(levels))
    if use_kernel(indices):
        return _fsq_codes(indices, list(levels), symmetric)
    *_, centre = _grid(levels, symmetric, indices.device)
    size, place, _ = _radix(levels, indices.device)
    return ((indices[..., None] // place % size - centre) / centre).where(
        indices[..., None] >= 0, 0
    )


def fsq_soft_weights(
    x: Tensor, levels: Sequence[int], temperature: float, symmetric: bool = False
) -> Tensor:
    """`[..., sum(levels)]`: for each dimension, softmax of -(position - digit)^2 / temperature.

    The softmax over all codes is the product of these factors. The result is at least fp32.
    """
    _check(x, levels)
    require_positive("temperature", temperature)
    if not use_kernel(x):
        return fsq_soft_weights_definition(x, levels, temperature, symmetric)
    return _fsq_soft(x, list(levels), symmetric, temperature)


def fsq_soft_assign(
    x: Tensor, levels: Sequence[int], table: Tensor, temperature: float, symmetric: bool = False
) -> Tensor:
    """`fsq_soft_weights(...) @ table`, where `table [sum(levels), width]` stacks a table for each
    dimension."""
    require_floats(x=x, table=table)
    if table.ndim != 2 or table.shape[0] != sum(levels):
        raise FasttokError(f"expected a table [{sum(levels)}, width], got {list(table.shape)}")
    return fsq_soft_weights(x, levels, temperature, symmetric).to(table.dtype) @ table


def fsq_definition(x: Tensor, levels: Sequence[int], symmetric: bool) -> tuple[Tensor, Tensor]:
    position, centre = _positions(x, levels, symmetric)
    size, place, _ = _radix(levels, x.device)
    digits = (position.detach() + 0.5).floor().clamp(min=0).minimum(size - 1)
    codes = (digits - centre + (position - position.detach())) / centre
    dtype = index_dtype(levels)
    return codes.to(x.dtype), (digits.nan_to_num().to(dtype) * place.to(dtype)).sum(-1, dtype=dtype)


def fsq_soft_weights_definition(
    x: Tensor, levels: Sequence[int], temperature: float, symmetric: bool
) -> Tensor:
    positions = _positions(x, levels, symmetric)[0].split(1, dim=-1)
    factors = [
        ((position - torch.arange(size, device=x.device)).square() / -temperature).softmax(-1)
        for position, size in zip(positions, levels, strict=True)
    ]
    return torch.cat(factors, dim=-1)


def index_dtype(levels: Sequence[int]) -> torch.dtype:
    return torch.int64 if math.prod(levels) > 1 << 31 else torch.int32


def check_levels(levels: Sequence[int]) -> None:
    if not levels or not all(isinstance(size, int) and 2 <= size <= MAX_ROW for size in levels):
        raise FasttokError(f"levels must be integers from 2 to {MAX_ROW}, not {list(levels)}")
    if math.prod(levels) > 1 << 63:
        raise FasttokError(f"levels {list(levels)} give more codes than int64 can number")


def check_indices(indices: Tensor, size: int) -> None:
    """Values are checked on the CPU only: reading them from a GPU would stall it."""
    if indices.is_floating_point() or indices.dtype == torch.bool:
        raise FasttokError(f"indices must be integers, not {indices.dtype}")
    if indices.is_cpu and not torch.compiler.is_compiling() and indices.numel():
        low, high = (int(end) for end in indices.long().aminmax())
        if low < -1 or high >= size:
            raise FasttokError(f"indices must lie from -1 to {size - 1}, got {low} to {high}")


def _check(x: Tensor, levels: Sequence[int]) -> None:
    check_levels(levels)
    require_floats(x=x)
    if x.shape[-1:] != (len(levels),):
        raise FasttokError(f"expected x [..., {len(levels)}], a value a level, got {list(x.shape)}")


def _grid(
    levels: Sequence[int], symmetric: bool, device: torch.device, dtype: torch.dtype = torch.float32
) -> Tensor:
    """[4, dims]: position = tanh(x + shift) * span + middle; code = digit / centre - 1."""
    columns = []
    for size in levels:
        middle = (size - 1) / 2
        # With a level at zero, a second one could only be reached from one side.
        if symmetric or size == 2:
            columns.append((0.0, middle, middle, middle))
        else:
            span, centre = middle * (1 + MARGIN), size // 2
            columns.append((math.atanh((centre - middle) / span), span, middle, centre))
    return torch.tensor(list(zip(*columns, strict=True)), dtype=dtype, device=device)


def _radix(levels: Sequence[int], device: torch.device) -> Tensor:
    """[3, dims]: each dimension's levels, its place value, and its first column of weights."""
    before = [list(levels[:i]) for i in range(len(levels))]
    rows = [list(levels), [math.prod(b) for b in before], [sum(b) for b in before]]
    return torch.tensor(rows, device=device)


def _positions(x: Tensor, levels: Sequence[int], symmetric: bool) -> tuple[Tensor, Tensor]:
    shift, span, middle, centre = _grid(levels, symmetric, x.device, compute_dtype(x))
    return (x + shift).tanh() * span + middle, centre


@cache
def _constants(levels: tuple[int, ...], symmetric: bool, device: torch.device) -> tuple[Any, ...]:
    return _grid(levels, symmetric, device), _radix(levels, device)


def _outputs(x: Tensor, levels: list[int], symmetric: bool) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[:-1], dtype=index_dtype(levels))


def _empty_codes(indices: Tensor, levels: list[int], symmetric: bool) -> Tensor:
    return indices.new_empty((*indices.shape, len(levels)), dtype=torch.float32)


def _empty_weights(x: Tensor, levels: list[int], *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], sum(levels)), dtype=torch.float32)


@operator(_outputs)
def _fsq(x: Tensor, levels: list[int], symmetric: bool) -> tuple[Tensor, Tensor]:
    from fasttok.kernels import fsq as kernel

    outputs = _outputs(x, levels, symmetric)
    kernel.forward(x.contiguous(), *_constants(tuple(levels), symmetric, x.device), *outputs)
    return outputs


@operator(_empty_codes)
def _fsq_codes(indices: Tensor, levels: list[int], symmetric: bool) -> Tensor:
    from fasttok.kernels import fsq as kernel

    codes = _empty_codes(indices, levels, symmetric)
    constants = _constants(tuple(levels), symmetric, indices.device)
    kernel.inverse(indices.to(index_dtype(levels)).contiguous(), *constants, codes)
    return codes


@operator(_empty_weights)
def _fsq_soft(x: Tensor, levels: list[int], symmetric: bool, temperature: float) -> Tensor:
    from fasttok.kernels import fsq as kernel

    weights = _empty_weights(x, levels)
    grid, radix = _constants(tuple(levels), symmetric, x.device)
    kernel.soft(x.contiguous(), grid, radix, weights, None, max(levels), temperature)
    return weights


@operator(lambda x, *_: x.new_empty(x.shape))
def _fsq_backward(
    x: Tensor, grad: Tensor, levels: list[int], symmetric: bool, temperature: float | None
) -> Tensor:
    from fasttok.kernels import fsq as kernel

    x, grad, grad_x = x.contiguous(), grad.contiguous(), x.new_empty(x.shape)
    grid, radix = _constants(tuple(levels), symmetric, x.device)
    if temperature is None:
        kernel.backward(x, grid, grad, grad_x)
    else:
        kernel.soft(x, grid, radix, grad, grad_x, max(levels), temperature)
    return grad_x


def _save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.options = inputs[1:]
    ctx.set_materialize_grads(False)  # no zeros for the indices


def _hard_backward(ctx: Any, grad: Tensor, _: None) -> tuple[Any, ...]:
    return _fsq_backward(*ctx.saved_tensors, grad, *ctx.options, None), None, None


def _soft_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return _fsq_backward(*ctx.saved_tensors, grad, *ctx.options), None, None, None


torch.library.register_autograd(_fsq, _hard_backward, setup_context=_save)
torch.library.register_autograd(_fsq_soft, _soft_backward, setup_context=_save)
