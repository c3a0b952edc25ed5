"""Distances between two waveforms' spectrograms, [B, samples] each, that some families train on."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fasttok.nn.mel import LogMel

RESOLUTIONS = ((512, 120, 480), (1024, 240, 960), (2048, 300, 1200))  # size, hop and window
QUIETEST = 1e-7  # a bin's power


class WeightedMelDistance(nn.ModuleList):
    """`MelDistance` over scales of a recipe's choice: window, bands and weight."""

    def __init__(self, sample_rate: int, scales: Sequence[tuple[int, int, float]]) -> None:
        with warnings.catch_warnings(action="ignore"):  # a band too narrow for any bin adds nothing
            super().__init__(LogMel(sample_rate, window, bands) for window, bands, _ in scales)
        self.weights = [weight for *_, weight in scales]

    def forward(self, wave: Tensor, reference: Tensor) -> Tensor:
        with torch.autocast(wave.device.type, enabled=False):
            distances = torch.stack([(mel(wave) - mel(reference)).abs().mean() for mel in self])
            return distances @ distances.new_tensor(self.weights)


def stft_distance(wave: Tensor, reference: Tensor) -> Tensor:
    """Spectral convergence plus the L1 between log magnitudes (Yamamoto et al., 2020)."""
    distances = []
    for size, hop, length in RESOLUTIONS:
        window = torch.hann_window(length, device=wave.device)
        padding = "reflect" if wave.shape[1] > size // 2 else "constant"
        spectra = torch.stft(
            torch.cat([wave, reference]),
            size,
            hop,
            length,
            window,
            True,
            padding,
            return_complex=True,
        )
        ours, theirs = spectra.abs().clamp(min=QUIETEST**0.5).chunk(2)
        convergence = (theirs - ours).norm() / theirs.norm()
        distances.append(convergence + (theirs.log() - ours.log()).abs().mean())
    return torch.stack(distances).mean()
