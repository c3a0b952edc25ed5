"""Layers of a decoder that stays at the frame rate and ends in a spectrogram, as Vocos does."""

import torch
from torch import Tensor, nn
from torch.nn.functional import fold

from fasttok.nn.conv import CentredConv
from fasttok.nn.streaming import Residual

GROUPS, EPSILON = 32, 1e-6
OVERLAP = 4  # hops in a window
LOUDEST = 100.0  # a bin's magnitude


class ClipGroupNorm(nn.GroupNorm):
    """Takes each group's statistics over the whole clip."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


def normed_unit(dim: int) -> Residual:
    def half() -> list[nn.Module]:
        return [ClipGroupNorm(GROUPS, dim, EPSILON), nn.SiLU(), CentredConv(dim, dim, 3)]

    return Residual(*half(), *half())


class InverseSTFT(nn.Module):
    """Log magnitudes, then phases: [B, T, width] -> [B, T * hop, 1]. Windows centre on the hops."""

    def __init__(self, hop: int) -> None:
        super().__init__()
        self.hop, self.size = hop, OVERLAP * hop
        self.width = self.size + 2

    def forward(self, x: Tensor) -> Tensor:
        levels, phases = x.float().chunk(2, dim=2)
        spectra = torch.polar(levels.exp().clamp(max=LOUDEST), phases)
        window = torch.hann_window(self.size, device=x.device)
        wave = self._overlap_add(torch.fft.irfft(spectra, self.size) * window)
        return wave / self._overlap_add(window.square().expand(1, x.shape[1], -1))

    def _overlap_add(self, windows: Tensor) -> Tensor:
        samples, margin = windows.shape[1] * self.hop, self.size - self.hop
        wave = fold(windows.mT, (samples + margin, 1), (self.size, 1), stride=(self.hop, 1))
        return wave[:, 0, margin // 2 :][:, :samples]
