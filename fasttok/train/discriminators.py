"""The period, scale and STFT discriminators, and the least-squares GAN's losses."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d, l1_loss, leaky_relu, pad
from torch.nn.utils.parametrizations import weight_norm

from fasttok.nn.mel import spectrum
from fasttok.train import recipe

# For each discriminator, every layer's output. The last is its scores.
Verdicts = Sequence[Sequence[Tensor]]


class _Stack(nn.ModuleList):
    def __init__(self, convs: Sequence[nn.Module], slope: float) -> None:
        super().__init__(weight_norm(conv) for conv in convs)
        self.slope = slope

    def forward(self, x: Tensor) -> list[Tensor]:
        *hidden, last = self
        outputs = []
        for conv in hidden:
            outputs.append(x := leaky_relu(conv(x), self.slope))
        return [*outputs, last(x)]


class PeriodDiscriminator(nn.Module):
    """HiFi-GAN's (Kong et al., 2020): sees every `period`-th sample as a sequence."""

    def __init__(self, period: int, channels: Sequence[int]) -> None:
        super().__init__()
        self.period, widest = period, channels[-1]
        convs = [nn.Conv2d(a, b, (5, 1), (3, 1), (2, 0)) for a, b in pairwise([1, *channels])]
        convs += [nn.Conv2d(widest, widest, (5, 1), padding=(2, 0))]
        self.convs = _Stack([*convs, nn.Conv2d(widest, 1, (3, 1), padding=(1, 0))], 0.1)

    def forward(self, wave: Tensor) -> list[Tensor]:
        wave = pad(wave[:, None], (0, -wave.shape[1] % self.period), "reflect")
        return self.convs(wave.unflatten(2, (-1, self.period)))


class ScaleDiscriminator(nn.Module):
    """MelGAN's (Kumar et al., 2019) at HiFi-GAN's sizes: sees the wave after some `halvings`."""

    def __init__(self, halvings: int, channels: int) -> None:
        super().__init__()
        self.halvings, widest = halvings, 8 * channels
        widths = pairwise(channels * times for times in (1, 1, 2, 4, 8, 8))
        convs = [nn.Conv1d(1, channels, 15, padding=7)]
        convs += [
            nn.Conv1d(a, b, 41, stride, 20, groups=math.gcd(a, groups))
            for (a, b), stride, groups in zip(widths, (2, 2, 4, 4, 1), (4, *[16] * 4), strict=True)
        ]
        convs += [nn.Conv1d(widest, widest, 5, padding=2), nn.Conv1d(widest, 1, 3, padding=1)]
        self.convs = _Stack(convs, 0.1)

    def forward(self, wave: Tensor) -> list[Tensor]:
        wave = wave[:, None]
        for _ in range(self.halvings):
            wave = avg_pool1d(wave, 4, 2, 2)
        return self.convs(wave)


class SpectrumDiscriminator(nn.Module):
    """EnCodec's (Défossez et al., 2022): sees the real and imaginary parts of one STFT."""

    window: Tensor

    def __init__(
        self, window: int, channels: int, hop_share: float = 0.25, slope: float = 0.2
    ) -> None:
        super().__init__()
        self.hop = int(window * hop_share)
        hann = torch.hann_window(window)
        self.register_buffer("window", hann / hann.norm(), persistent=False)
        convs = [nn.Conv2d(2, channels, (3, 9), padding=(1, 4))]
        convs += [nn.Conv2d(channels, channels, (3, 9), (1, 2), (d, 4), (d, 1)) for d in (1, 2, 4)]
        convs += [nn.Conv2d(channels, width, 3, padding=1) for width in (channels, 1)]
        self.convs = _Stack(convs, slope)

    def forward(self, wave: Tensor) -> list[Tensor]:
        parts = torch.view_as_real(spectrum(wave.float(), self.window, self.hop))
        return self.convs(parts.permute(0, 3, 2, 1))  # [B, 2, frames, bins]


class Discriminators(nn.ModuleList):
    def __init__(self, config: recipe.Discriminators) -> None:
        super().__init__(PeriodDiscriminator(p, config.period_channels) for p in config.periods)
        options = config.window_channels, config.hop_share, config.slope
        self.extend(SpectrumDiscriminator(window, *options) for window in config.windows)
        self.extend(ScaleDiscriminator(n, config.scale_channels) for n in range(config.scales))

    def forward(self, wave: Tensor) -> Verdicts:
        return [discriminator(wave) for discriminator in self]

    def losses(self, fake: Tensor, real: Tensor) -> dict[str, Tensor]:
        """Both sides' losses. Each reaches only its own side, so one backward pass serves both."""
        on_real = self(real)
        fixed = {name: weight.detach() for name, weight in self.named_parameters()}
        on_fake = torch.func.functional_call(self, fixed, fake)
        return {
            "adversarial": adversarial_loss(on_fake),
            "features": feature_loss(on_fake, on_real),
            "discriminator": discriminator_loss(self(fake.detach()), on_real),
        }


def adversarial_loss(fake: Verdicts) -> Tensor:
    return _distance(fake, 1)


def discriminator_loss(fake: Verdicts, real: Verdicts) -> Tensor:
    return _distance(real, 1) + _distance(fake, 0)


def feature_loss(fake: Verdicts, real: Verdicts) -> Tensor:
    pairs = (pair for both in zip(fake, real, strict=True) for pair in zip(*both, strict=True))
    return torch.stack([l1_loss(a.float(), b.detach().float()) for a, b in pairs]).sum()


def _distance(verdicts: Verdicts, target: float) -> Tensor:
    return torch.stack([(layers[-1].float() - target).square().mean() for layers in verdicts]).sum()
