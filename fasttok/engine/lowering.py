"""Turns PyTorch layers into a plan, folding scales, residuals and activations into products."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from fasttok.engine.plan import (
    NO_BUFFER,
    Activation,
    Attention,
    Gather,
    Norm,
    Pick,
    Plan,
    Product,
    Prologue,
    Upsample,
)
from fasttok.engine.runner import Direction
from fasttok.errors import FasttokError
from fasttok.nn import conv, split_rvq, streaming, transformer
from fasttok.nn.soft_rvq import SoftRVQ
from fasttok.nn.token_rows import first_places

# A conv with one output channel would fill one vector lane, so it makes this many rows at once.
WIDENED_ROWS = 16


@dataclass(frozen=True)
class Value:
    """A buffer, seen as `rows` rows a frame."""

    buffer: int
    rows: int
    producer: Product | None = None  # set while its activation is still free
    shared: bool = False  # a skip connection needs it unchanged
    pending: Prologue | None = None  # an activation that its reader has yet to apply


Rule = Callable[["Draft", Any, Value], Value]


@dataclass
class Draft(Plan):
    """A plan being written, with the rule for each type of layer."""

    rules: Mapping[type, Rule] = field(default_factory=lambda: RULES)


class Unsupported(FasttokError):
    """The engine has no way to run a layer."""


def unsupported(layer: nn.Module) -> Unsupported:
    name = type(layer).__name__
    return Unsupported(f'the native engine cannot run this {name} layer; use backend="torch"')


@torch.no_grad()
def lower(direction: Direction) -> Plan:
    plan = Draft()
    x = Value(plan.new_buffer(direction.input_rows * direction.input_width), direction.input_rows)
    plan.output = lower_layer(plan, direction.layers, x).buffer
    if plan.frame_values[plan.output] != direction.output_values:
        raise FasttokError("the layers' strides do not add up to the codec's frame size")
    products = [op for op in plan.ops if isinstance(op, Product)]
    read = {plan.output} | {getattr(op, r, None) for op in plan.ops for r in ("input", "residual")}
    for op in products:
        if op.activated != NO_BUFFER and op.output not in read:
            op.output = NO_BUFFER
    return plan


def lower_layer(plan: Draft, layer: nn.Module, x: Value) -> Value:
    # By exact type, since a subclass may compute something else.
    rule = plan.rules.get(type_before_parametrizations(layer))
    if rule is None:
        raise unsupported(layer)
    return rule(plan, layer, x)


def on_host(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().to("cpu", torch.float32).contiguous()
    if not tensor.sum().isfinite():  # or every frame would get code 0, and look like silence
        raise FasttokError("the model's weights hold NaN or infinite values")
    return tensor


def add_product(
    plan: Draft,
    x: Value,
    weight: Tensor,
    bias: Tensor | None,
    kind: type[Product] = Product,
    **options: Any,
) -> Value:
    width, rows = len(weight), x.rows // options.get("stride", 1)
    bias = weight.new_zeros(width) if bias is None else bias
    op = kind(x.buffer, plan.new_buffer(rows * width), on_host(weight), on_host(bias), **options)
    plan.ops.append(op)
    return Value(op.output, rows, op)


def open_product(layer: nn.Module, x: Value) -> Product:
    """The product that made `x`, if `layer` may still change what it computes."""
    if x.producer is None or x.shared or x.producer.residual != NO_BUFFER:
        raise unsupported(layer)
    return x.producer


def lower_chain(plan: Draft, layers: streaming.Chain, x: Value) -> Value:
    for layer in layers:
        x = lower_layer(plan, layer, x)
    return x


def lower_residual(plan: Draft, layers: streaming.Residual, x: Value) -> Value:
    y = lower_chain(plan, layers, replace(x, shared=True))
    open_product(layers, y).residual = x.buffer
    return y


def _layer_scale(plan: Draft, layer: transformer.LayerScale, x: Value) -> Value:
    op, scale = open_product(layer, x), on_host(layer.scale)
    op.weight, op.bias = op.weight * scale[:, None, None], op.bias * scale
    return x


def _activation(plan: Draft, layer: nn.ELU | nn.GELU, x: Value) -> Value:
    is_elu = isinstance(layer, nn.ELU)
    if x.producer is None or (layer.alpha != 1 if is_elu else layer.approximate != "none"):
        raise unsupported(layer)
    x.producer.activation = Activation.ELU if is_elu else Activation.GELU
    x.producer.activated = plan.new_buffer(plan.frame_values[x.buffer])
    return Value(x.producer.activated, x.rows)


def _linear(plan: Draft, layer: nn.Linear, x: Value) -> Value:
    return add_product(plan, x, layer.weight[:, None], layer.bias)


def widened(weight: Tensor, bias: Tensor | None, rows: int) -> tuple[Tensor, Tensor | None]:
    """The weights that make `rows` consecutive rows as one, at a stride of `rows`."""
    shifted = [nn.functional.pad(weight, (0, 0, r, rows - 1 - r)) for r in range(rows)]
    return torch.cat(shifted), None if bias is None else bias.repeat(rows)


def _conv(plan: Draft, layer: conv.CausalConv, x: Value) -> Value:
    weight, bias = layer.weight.transpose(1, 2), layer.bias
    (stride,), (dilation,) = layer.stride, layer.dilation
    if len(weight) == stride == dilation == 1 and x.rows % WIDENED_ROWS == 0:
        stride = WIDENED_ROWS
        weight, bias = widened(weight, bias, stride)
    y = add_product(
        plan, x, weight, bias, stride=stride, dilation=dilation, replicate=layer.replicate
    )
    return replace(y, rows=x.rows // layer.stride[0])


def _upsample(plan: Draft, layer: conv.CausalUpsample, x: Value) -> Value:
    (stride,) = layer.stride
    # [channels, width, taps, stride]; the row before comes first, and meets the later taps.
    weight = layer.weight.unflatten(2, (2, stride)).flip(2)
    if layer.groups == 1:
        bias = None if layer.bias is None else layer.bias.repeat(stride)
        y = add_product(plan, x, weight.permute(3, 1, 2, 0).flatten(0, 1), bias)
        return replace(y, rows=x.rows * stride)
    if not layer.groups == layer.in_channels == layer.out_channels or layer.bias is not None:
        raise unsupported(layer)
    output = plan.new_buffer(plan.frame_values[x.buffer] * stride)
    plan.ops.append(Upsample(x.buffer, output, on_host(weight[:, 0].permute(1, 2, 0))))
    return Value(output, x.rows * stride)


def _norm(plan: Draft, layer: nn.LayerNorm, x: Value) -> Value:
    output = plan.new_buffer(plan.frame_values[x.buffer])
    plan.ops.append(Norm(x.buffer, output, on_host(layer.weight), on_host(layer.bias), layer.eps))
    return Value(output, x.rows)


def _attention(plan: Draft, layer: transformer.Attention, x: Value) -> Value:
    projections = (layer.query, layer.key, layer.value)
    for projection in projections:
        if type_before_parametrizations(projection) is not nn.Linear:
            raise unsupported(projection)
    query, key, value = (on_host(projection.weight) for projection in projections)
    qkv = add_product(plan, x, torch.cat([query * layer.head_dim**-0.5, key, value])[:, None], None)
    output = plan.new_buffer(x.rows * len(query))
    turns = layer.turns(torch.device("cpu"))
    plan.ops.append(Attention(qkv.buffer, output, layer.heads, layer.window, turns))
    return Value(output, x.rows)


def _quantize(plan: Draft, layer: split_rvq.Quantize, x: Value) -> Value:
    _require_codebooks(layer.quantizer)
    tokens = layer.quantizer.frame_tokens
    codes, places = plan.new_buffer(sum(tokens)), first_places(tokens)
    for first, branch in layer.quantizer.columns():
        adapted = (
            lower_layer(plan, branch.adapter, x) if isinstance(branch, split_rvq.AdaptedRVQ) else x
        )
        rest = lower_layer(plan, branch.project_in, adapted)
        if rest.producer is not None:
            rest.producer.exact = True
        books = _codebooks(branch)
        for window, group in groupby(range(len(books)), branch.windows.__getitem__):
            run = list(group)  # layers of one rate, which share their pooled inputs
            entries = [books[i, : branch.codebook_sizes[i]] for i in run]
            for token in range(x.rows // window):
                columns = [places[first + i] + token for i in run]
                _search(plan, _window_mean(plan, rest, window, token), entries, codes, columns)
            if run[-1] + 1 < len(books):
                windows = [window] * len(run)
                taken = _gather(plan, codes, places[first + run[0]], books[run], windows, x.rows)
                minus = -torch.eye(books.shape[2])[:, None]
                rest = add_product(plan, taken, minus, None, exact=True, residual=rest.buffer)
    return Value(codes, 1)


def _require_codebooks(quantizer: split_rvq.SplitRVQ) -> None:
    if not list(quantizer.columns()):
        raise unsupported(quantizer)


def _codebooks(branch: SoftRVQ) -> Tensor:
    """Among unit vectors the nearest is the most similar, so a cosine search needs no more."""
    books = on_host(branch.codebooks)
    return nn.functional.normalize(books, dim=2) if branch.use_cosine_sim else books


def _window_mean(plan: Draft, x: Value, window: int, index: int) -> Value:
    """The mean of a frame's `index`-th window of rows, as that frame's only row."""
    if x.rows == 1:
        return x
    shares = (torch.arange(x.rows) // window == index) / window
    weight = torch.eye(plan.frame_values[x.buffer] // x.rows)[:, None] * shares[:, None]
    return add_product(plan, x, weight, None, stride=x.rows, exact=True)


def _search(plan: Draft, rest: Value, books: list[Tensor], codes: int, columns: list[int]) -> None:
    """Quantize one row a frame with each codebook in turn."""
    for codebook, column in zip(books, columns, strict=True):
        # |x - c|^2 / 2, less the |x|^2 / 2 that all entries share
        half_squares = codebook.double().square().sum(1) / 2
        scores = add_product(plan, rest, -codebook[:, None], half_squares, exact=True)
        remainder = NO_BUFFER if column == columns[-1] else plan.new_buffer(codebook.shape[1])
        plan.ops.append(Pick(scores.buffer, rest.buffer, codes, remainder, column, codebook))
        rest = Value(remainder, 1)


def _gather(
    plan: Draft, codes: int, column: int, books: Tensor, windows: Sequence[int], rows: int
) -> Value:
    """The sum of the entries that these codebooks' tokens name, in each of a frame's rows."""
    if rows > 1:  # a table for each token, whose entries are zero outside that token's rows
        tables = [
            book[:, None] * (torch.arange(rows) // window == token)[:, None]
            for book, window in zip(books, windows, strict=True)
            for token in range(rows // window)
        ]
        books = torch.stack(tables).flatten(2)
    output = plan.new_buffer(books.shape[2])
    plan.ops.append(Gather(codes, output, column, books))
    return Value(output, rows)


def _dequantize(plan: Draft, layer: split_rvq.Dequantize, codes: Value) -> Value:
    _require_codebooks(layer.quantizer)
    total = Value(NO_BUFFER, 1)
    places, rows = first_places(layer.quantizer.frame_tokens), layer.quantizer.frame_steps
    for first, branch in layer.quantizer.columns():
        books = _codebooks(branch)
        if isinstance(branch, split_rvq.RawCosineVQ):
            books = books * on_host(branch.lengths)[:, None]
        entries = _gather(plan, codes.buffer, places[first], books, branch.windows, rows)
        y = lower_layer(plan, branch.project_out, entries)
        if total.buffer != NO_BUFFER:
            open_product(layer, y).residual = total.buffer
        total = y
    return total


def _identity(plan: Draft, layer: nn.Identity, x: Value) -> Value:
    """Only a quantizer without projections has these; a product gives its sums a place."""
    return add_product(plan, x, torch.eye(plan.frame_values[x.buffer] // x.rows)[:, None], None)


RULES: dict[type, Rule] = {
    streaming.Chain: lower_chain,
    streaming.Residual: lower_residual,
    conv.CausalConv: _conv,
    conv.CausalUpsample: _upsample,
    transformer.Attention: _attention,
    transformer.LayerScale: _layer_scale,
    split_rvq.Quantize: _quantize,
    split_rvq.Dequantize: _dequantize,
    nn.ELU: _activation,
    nn.GELU: _activation,
    nn.Identity: _identity,
    nn.LayerNorm: _norm,
    nn.Linear: _linear,
}
