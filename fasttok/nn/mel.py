"""The multi-scale mel distance: a training loss, and a measure of reconstruction."""

import torch
from torch import Tensor, nn

WINDOWS = (32, 64, 128, 256, 512, 1024, 2048)  # samples
BANDS = (5, 10, 20, 40, 80, 160, 320)
FLOOR = 1e-5


def spectrum(wave: Tensor, window: Tensor, hop: int | None = None) -> Tensor:
    """[B, samples] -> complex [B, bins, frames], at a hop of a quarter window by default."""
    size = len(window)
    padding = "reflect" if wave.shape[-1] > size // 2 else "constant"  # too short to reflect
    return torch.stft(wave, size, hop, window=window, pad_mode=padding, return_complex=True)


class LogMel(nn.Module):
    """[B, samples] -> [B, bands, frames]: log10 of magnitudes through Slaney's filters."""

    window: Tensor
    filters: Tensor

    def __init__(self, sample_rate: int, window: int, bands: int) -> None:
        # Not torchaudio's: its wheel on PyPI cannot be imported beside a CPU build of torch.
        from transformers.audio_utils import mel_filter_bank

        super().__init__()
        filters = mel_filter_bank(
            window // 2 + 1, bands, 0, sample_rate / 2, sample_rate, "slaney", "slaney"
        )
        self.register_buffer("window", torch.hann_window(window), persistent=False)
        self.register_buffer("filters", torch.tensor(filters.T).float(), persistent=False)

    def forward(self, wave: Tensor) -> Tensor:
        return (self.filters @ spectrum(wave, self.window).abs()).clamp(min=FLOOR).log10()


class MelDistance(nn.Module):
    """The mean absolute difference of log-mel spectrograms, summed over seven scales.

    Takes two waveforms of one shape, [..., samples], and works in float32 under autocast too.
    """

    def __init__(self, sample_rate: int) -> None:
        super().__init__()
        self.scales = nn.ModuleList(
            LogMel(sample_rate, window, bands) for window, bands in zip(WINDOWS, BANDS, strict=True)
        )

    def forward(self, wave: Tensor, reference: Tensor) -> Tensor:
        wave, reference = (x.float().reshape(-1, x.shape[-1]) for x in (wave, reference))
        with torch.autocast(wave.device.type, enabled=False):
            distances = [(mel(wave) - mel(reference)).abs().mean() for mel in self.scales]
        return torch.stack(distances).sum()
