"""Convs with many taps by FFT, such as the one that gives HuBERT its positions."""

from functools import cached_property

import torch
from torch import Tensor, nn

FEWEST_TAPS = 64


class LongConv:
    """Overlap-save, in windows of twice the taps that lie at fixed places."""

    def __init__(self, conv: nn.Conv1d) -> None:
        self._conv, self._taps, self._before = conv, conv.kernel_size[0], int(conv.padding[0])

    @staticmethod
    def suits(conv: nn.Conv1d) -> bool:
        plain = conv.stride == conv.dilation == (1,) and not isinstance(conv.padding, str)
        plain = plain and conv.padding_mode == "zeros" and conv.weight.dtype == torch.float32
        return plain and conv.groups > 1 and conv.kernel_size[0] >= FEWEST_TAPS

    @cached_property
    def _spectrum(self) -> Tensor:
        """[frequencies, groups, inputs, outputs]"""
        spectrum = torch.fft.rfft(self._conv.weight.flip(-1), 2 * self._taps)
        return spectrum.unflatten(0, (self._conv.groups, -1)).permute(3, 0, 2, 1).contiguous()

    def __call__(self, x: Tensor) -> Tensor:
        """[1, channels, T] -> what the conv gives"""
        conv, taps, before = self._conv, self._taps, self._before
        rows = x.shape[2] + 2 * before - taps + 1
        x = nn.functional.pad(x[0], (before, before + 1 + -rows % taps))
        windows = torch.fft.rfft(x.unfold(1, 2 * taps, taps)).unflatten(0, (conv.groups, -1))
        products = windows.permute(3, 0, 2, 1).contiguous() @ self._spectrum
        y = torch.fft.irfft(products, dim=0)[taps - 1 : -1]  # [taps, groups, windows, outputs]
        y = y.permute(2, 0, 1, 3).reshape(-1, conv.out_channels)[:rows]
        return (y if conv.bias is None else y + conv.bias).T[None]
