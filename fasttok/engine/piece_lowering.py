"""The rules for layers that see a whole piece. An activation becomes its reader's prologue."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fasttok.engine import lowering
from fasttok.engine.lowering import Draft, Rule, Value, lower_layer, on_host, unsupported
from fasttok.engine.plan import (
    FILTER_TAPS,
    GATE_UNITS,
    NO_BUFFER,
    Conv,
    Function,
    Prologue,
    Recurrence,
)
from fasttok.nn import conv, recurrent, snake, streaming


def width_of(plan: Draft, x: Value) -> int:
    return plan.frame_values[x.buffer] // x.rows


def settled(plan: Draft, x: Value) -> Value:
    """With its pending activation applied, for a reader that has no prologue."""
    return _conv_op(plan, x, torch.eye(width_of(plan, x))[:, None], None) if x.pending else x


def _conv_op(plan: Draft, x: Value, weight: Tensor, bias: Tensor | None, **options: Any) -> Value:
    prologue = x.pending or Prologue()
    return lowering.add_product(plan, x, weight, bias, Conv, prologue=prologue, **options)


def _require(layer: nn.Module, condition: bool) -> None:
    if not condition:
        raise unsupported(layer)


def _defer(plan: Draft, x: Value, prologue: Prologue) -> Value:
    return Value(settled(plan, x).buffer, x.rows, pending=prologue)


def _activation(plan: Draft, layer: nn.ELU | nn.ReLU | nn.Tanh, x: Value) -> Value:
    # In place, it would also change what a skip connection adds.
    _require(layer, getattr(layer, "alpha", 1) == 1 and not getattr(layer, "inplace", False))
    return _defer(plan, x, Prologue(_FUNCTIONS[type(layer)]))


def _snake(plan: Draft, layer: snake.Snake, x: Value) -> Value:
    frequency, gain = (on_host(c.expand(width_of(plan, x))) for c in layer.coefficients())
    return _defer(plan, x, Prologue(Function.SNAKE, frequency, gain))


def _anti_aliased(plan: Draft, layer: snake.AntiAliased, x: Value) -> Value:
    _require(layer, type(layer.activation) in _SNAKES and len(layer.filter) == FILTER_TAPS)
    y = lower_layer(plan, layer.activation, x)
    assert y.pending
    filters = on_host(torch.stack([2 * layer.filter, layer.filter]))
    return replace(y, pending=replace(y.pending, filters=filters))


def _linear(plan: Draft, layer: nn.Linear, x: Value) -> Value:
    _require(layer, layer.in_features == width_of(plan, x))
    return _conv_op(plan, x, layer.weight[:, None], layer.bias)


def _conv(plan: Draft, layer: conv.CentredConv, x: Value) -> Value:
    weight, bias = layer.weight.transpose(1, 2), layer.bias
    (stride,), (dilation,) = layer.stride, layer.dilation
    _require(layer, layer.in_channels == width_of(plan, x))
    _require(layer, x.rows % stride == 0 and layer.after >= 0)
    rows = x.rows // stride
    if len(weight) == stride == dilation == 1:
        stride = math.gcd(rows, lowering.WIDENED_ROWS)
        weight, bias = lowering.widened(weight, bias, stride)
    options = {"dilation": dilation, "before": layer.before, "reflect": layer.reflect}
    return replace(_conv_op(plan, x, weight, bias, stride=stride, **options), rows=rows)


def _upsample(plan: Draft, layer: conv.CentredUpsample, x: Value) -> Value:
    """A row's `stride` results come from it and a neighbour on either side: three taps."""
    (stride,), cut = layer.stride, int(layer.padding[0])
    _require(layer, layer.in_channels == width_of(plan, x))
    # [channels, width, taps, stride]; the row before comes first, and meets the latest taps.
    weight = pad(layer.weight, (stride - cut, cut)).unflatten(2, (3, stride)).flip(2)
    bias = None if layer.bias is None else layer.bias.repeat(stride)
    y = _conv_op(plan, x, weight.permute(3, 1, 2, 0).flatten(0, 1), bias, before=1)
    return replace(y, rows=x.rows * stride)


def _sum(plan: Draft, branches: streaming.Sum, x: Value) -> Value:
    total, *others = branches
    y = settled(plan, lower_layer(plan, total, replace(x, shared=True)))
    for branch in others:
        before, y = y, lower_layer(plan, branch, replace(x, shared=True))
        _add(plan, branches, y, before)
    return y


def _residual(plan: Draft, layers: streaming.Residual, x: Value) -> Value:
    y = lowering.lower_chain(plan, layers, replace(x, shared=True))
    _add(plan, layers, y, x)
    return y


def _add(plan: Draft, layer: nn.Module, y: Value, other: Value) -> None:
    _require(layer, (y.rows, width_of(plan, y)) == (other.rows, width_of(plan, other)))
    lowering.open_product(layer, y).residual = other.buffer


def _lstm(plan: Draft, lstm: recurrent.SkipLSTM, x: Value) -> Value:
    _require(lstm, lstm.input_size == width_of(plan, x))
    directions, hidden, y = ["", "_reverse"][: 1 + lstm.bidirectional], lstm.hidden_size, x

    def gate_rows(name: str) -> Tensor:
        """[4 * hidden, ...] in the engine's order, with zeros up to whole groups of units."""
        rows = getattr(lstm, name).float().reshape(4, hidden, -1)
        rows = pad(rows, (0, 0, 0, -hidden % GATE_UNITS)).unflatten(1, (-1, GATE_UNITS))
        return rows.transpose(0, 1).flatten(0, 2)

    for index in range(lstm.num_layers):
        output = plan.new_buffer(x.rows * hidden * len(directions))
        skip = x.buffer if index == lstm.num_layers - 1 else NO_BUFFER
        for side, suffix in enumerate(f"_l{index}{name}" for name in directions):
            bias = (gate_rows("bias_ih" + suffix) + gate_rows("bias_hh" + suffix))[:, 0]
            gates = _conv_op(plan, y, gate_rows("weight_ih" + suffix)[:, None], bias).buffer
            weight = on_host(gate_rows("weight_hh" + suffix))
            plan.ops.append(Recurrence(gates, skip, output, side * hidden, side == 1, weight))
        y = Value(output, x.rows)
    return y


def _after_settling(rule: Rule) -> Rule:
    return lambda plan, layer, x: rule(plan, layer, settled(plan, x))


_FUNCTIONS: dict[type, Function] = {
    nn.ELU: Function.ELU,
    nn.ReLU: Function.RELU,
    nn.Tanh: Function.TANH,
}
_SNAKES = (snake.Snake, snake.SnakeBeta)

RULES: dict[type, Rule] = {
    **{kind: _after_settling(rule) for kind, rule in lowering.RULES.items()},
    **dict.fromkeys(_FUNCTIONS, _activation),
    **dict.fromkeys(_SNAKES, _snake),
    streaming.Chain: lowering.lower_chain,
    streaming.Residual: _after_settling(_residual),
    streaming.Sum: _after_settling(_sum),
    conv.CentredConv: _conv,
    conv.CentredUpsample: _upsample,
    recurrent.SkipLSTM: _after_settling(_lstm),
    snake.AntiAliased: _anti_aliased,
    nn.Identity: lambda plan, _, x: settled(plan, x),
    nn.Linear: _linear,
}
