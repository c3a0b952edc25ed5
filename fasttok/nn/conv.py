"""Causal and centred convolutions, and the SEANet stacks made of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from fasttok.nn.recurrent import SkipLSTM
from fasttok.nn.streaming import Chain, Residual, State, Stateful, Sum


def _after_tail(
    layer: nn.Module, x: torch.Tensor, rows: int, state: State | None, replicate: bool = False
) -> torch.Tensor:
    """[B, T, C] -> [B, C, rows + T], led by the stream's last `rows` rows."""
    x = x.transpose(1, 2)
    if rows == 0:
        return x
    tail = None if state is None else state.get(layer)
    if tail is None:
        x = nn.functional.pad(x, (rows, 0), "replicate" if replicate else "constant")
    else:
        x = torch.cat([tail, x], dim=2)
    if state is not None:
        state[layer] = x[:, :, -rows:].clone()
    return x


class CausalConv(nn.Conv1d, Stateful):
    """Gives one row for every `stride` rows. `replicate` pads with the first row, not zeros."""

    def __init__(
        self,
        channels: int,
        width: int,
        taps: int,
        stride: int = 1,
        dilation: int = 1,
        bias: bool = True,
        replicate: bool = False,
    ) -> None:
        super().__init__(channels, width, taps, stride, dilation=dilation, bias=bias)
        self.history = (taps - 1) * dilation + 1 - stride
        self.replicate = replicate

    def forward(self, x: torch.Tensor, state: State | None = None) -> torch.Tensor:
        x = _after_tail(self, x, self.history, state, self.replicate)
        return super().forward(x).transpose(1, 2)


class CausalUpsample(nn.ConvTranspose1d, Stateful):
    """A transposed conv of 2 * stride taps: `stride` rows from each row and the one before it."""

    def __init__(
        self, channels: int, width: int, stride: int, groups: int = 1, bias: bool = True
    ) -> None:
        super().__init__(channels, width, 2 * stride, stride, stride, groups=groups, bias=bias)

    def forward(self, x: torch.Tensor, state: State | None = None) -> torch.Tensor:  # type: ignore[override]
        return super().forward(_after_tail(self, x, 1, state)).transpose(1, 2)


class CentredConv(nn.Conv1d):
    """Gives one row for every `stride` rows, padded by `before` and `after` rows.

    `reflect` mirrors the clip about its end rows, in place of zeros. A clip of up to `before` rows
    is first lengthened with zeros to `before + 1`, and as many rows are then cut from the end.
    """

    def __init__(
        self,
        channels: int,
        width: int,
        taps: int,
        stride: int = 1,
        dilation: int = 1,
        bias: bool = True,
        reflect: bool = False,
    ) -> None:
        super().__init__(channels, width, taps, stride, dilation=dilation, bias=bias)
        padding = (taps - 1) * dilation + 1 - stride
        self.before, self.after, self.reflect = padding - padding // 2, padding // 2, reflect

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.transpose(1, 2)
        if not self.reflect or not self.before:
            y = nn.functional.conv1d(
                x, self.weight, self.bias, self.stride, self.before, self.dilation
            )
            return y[:, :, : x.shape[2] // self.stride[0]].transpose(1, 2)
        rows = self.before + x.shape[2] + self.after
        if x.shape[2] <= self.before:
            x = nn.functional.pad(x, (0, self.before + 1 - x.shape[2]))
        x = nn.functional.pad(x, (self.before, self.after), "reflect")
        return super().forward(x[:, :, :rows]).transpose(1, 2)


class CentredUpsample(nn.ConvTranspose1d):
    """A transposed conv of 2 * stride taps, trimmed to `stride` rows for each row.

    The first `padding[0]` rows of the whole result are cut, and the rest of a stride from its end.
    """

    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__(channels, width, 2 * stride, stride, stride - stride // 2, stride % 2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


def elu(channels: int) -> nn.Module:
    return nn.ELU()


@dataclass(frozen=True)
class SEANet:
    """A conv stack from audio to `dim` channels, and its mirror image. DAC's is one too."""

    dim: int
    filters: int
    strides: tuple[int, ...]  # in the encoder's order
    first_taps: int = 7
    residual_taps: int = 3
    last_taps: int = 3
    dilations: tuple[int, ...] = (1,)  # of each stage's residual units
    compress: int = 2
    padding: Literal["causal", "zeros", "reflect"] = "causal"
    activation: Callable[[int], nn.Module] = elu  # from its number of channels
    shortcut: bool = False  # a 1 x 1 conv on each unit's skip connection
    lstm_layers: int = 0  # where the rate is lowest
    bidirectional: bool = False  # the encoder's LSTM

    def encoder(self) -> Chain:
        """[B, samples, 1] -> [B, samples / prod(strides), dim]"""
        channels = self.filters
        layers: list[nn.Module] = [self._conv(1, channels, self.first_taps)]
        for stride in self.strides:
            layers += self._residual_units(channels)
            down = self._conv(channels, 2 * channels, 2 * stride, stride)
            layers += [self.activation(channels), down]
            channels *= 2
        if self.lstm_layers:
            layers.append(SkipLSTM(channels, self.lstm_layers, self.bidirectional))
            channels *= 1 + self.bidirectional
        last = self._conv(channels, self.dim, self.last_taps)
        return Chain(*layers, self.activation(channels), last)

    def decoder(self) -> Chain:
        channels = self.filters << len(self.strides)
        upsample = CausalUpsample if self.padding == "causal" else CentredUpsample
        layers: list[nn.Module] = [self._conv(self.dim, channels, self.first_taps)]
        if self.lstm_layers:
            layers.append(SkipLSTM(channels, self.lstm_layers))
        for stride in reversed(self.strides):
            layers += [self.activation(channels), upsample(channels, channels // 2, stride)]
            channels //= 2
            layers += self._residual_units(channels)
        return Chain(*layers, self.activation(channels), self._conv(channels, 1, self.last_taps))

    def _conv(
        self, channels: int, width: int, taps: int, stride: int = 1, dilation: int = 1
    ) -> nn.Module:
        if self.padding == "causal":
            return CausalConv(channels, width, taps, stride, dilation)
        reflect = self.padding == "reflect"
        return CentredConv(channels, width, taps, stride, dilation, reflect=reflect)

    def _residual_units(self, channels: int) -> list[nn.Module]:
        hidden = channels // self.compress

        def unit(dilation: int) -> nn.Module:
            layers = (
                self.activation(channels),
                self._conv(channels, hidden, self.residual_taps, dilation=dilation),
                self.activation(hidden),
                self._conv(hidden, channels, 1),
            )
            if self.shortcut:
                return Sum(Chain(*layers), self._conv(channels, channels, 1))
            return Residual(*layers)

        return [unit(dilation) for dilation in self.dilations]


def dac_stack(
    dim: int,
    filters: int,
    strides: tuple[int, ...],
    activation: Callable[[int], nn.Module],
    last_taps: int,
    lstm_layers: int = 0,
) -> SEANet:
    """The Descript Audio Codec's: centred, with three dilated units of 7 taps in each stage."""
    return SEANet(
        dim,
        filters,
        strides,
        residual_taps=7,
        last_taps=last_taps,
        dilations=(1, 3, 9),
        compress=1,
        padding="zeros",
        activation=activation,
        lstm_layers=lstm_layers,
    )
