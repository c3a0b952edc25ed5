"""Periodic activations (Ziyin et al., 2020), and BigVGAN's way to keep them from aliasing."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, conv_transpose1d, pad

FLOOR = 1e-9  # under a divisor
TAPS = 12  # of the low-pass filter


class Snake(nn.Module):
    """x + gain * sin(frequency * x)^2 in each channel, where the gain is one over the frequency."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(channels))

    def coefficients(self) -> tuple[Tensor, Tensor]:
        """The frequency and the gain: [channels] each."""
        return self.alpha, 1 / (self.alpha + FLOOR)

    def forward(self, x: Tensor) -> Tensor:
        frequency, gain = self.coefficients()
        return x + gain * (frequency * x).sin().square()


class SnakeBeta(Snake):
    """With a gain of its own. Both parameters are logarithms."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        nn.init.zeros_(self.alpha)
        self.beta = nn.Parameter(torch.zeros(channels))

    def coefficients(self) -> tuple[Tensor, Tensor]:
        # In float64, so that they round to the same bits on every processor.
        alpha, beta = (x.double().exp().to(x.dtype) for x in (self.alpha, self.beta))
        return alpha, 1 / (beta + FLOOR)


class AntiAliased(nn.Module):
    """Runs `activation` at twice the rate. Each of the two filters repeats its input's end rows."""

    filter: Tensor  # [TAPS], symmetric, with a sum of one

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation
        self.register_buffer("filter", _half_band_filter(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        channels, half = x.shape[2], TAPS // 2
        taps = self.filter.expand(channels, 1, TAPS)
        x = pad(x.transpose(1, 2), (half // 2, half // 2), "replicate")
        x = conv_transpose1d(x, 2 * taps, stride=2, padding=TAPS - 1, groups=channels)
        x = self.activation(x.transpose(1, 2)).transpose(1, 2)
        x = pad(x, (half - 1, half - 1), "replicate")
        return conv1d(x, taps, stride=2, groups=channels).transpose(1, 2)


def anti_aliased_snake(channels: int) -> AntiAliased:
    return AntiAliased(SnakeBeta(channels))


def _half_band_filter() -> Tensor:
    """A windowed sinc. Kaiser's formulas give the window for a transition band of 0.6."""
    decibels = 2.285 * (TAPS // 2 - 1) * math.tau * 0.6 + 7.95
    beta = 0.1102 * (decibels - 8.7)
    window = torch.kaiser_window(TAPS, False, beta, dtype=torch.float64, device="cpu")
    taps = window * torch.sinc((torch.arange(TAPS, device="cpu").double() - (TAPS - 1) / 2) / 2)
    return (taps / taps.sum()).float()
