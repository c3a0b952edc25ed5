"""The convs with which HuBERT, WavLM and wav2vec 2.0 read a waveform."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

BLOCK = 96  # frames; at full size their first activations are 13 MB, which the allocator reuses


class WaveConvs(nn.Module):
    """Takes the place and the weights of transformers' feature encoder, and works in blocks.

    That one makes several tensors of 6.5 MB an audio second, and spends most of its time on them.
    """

    def __init__(self, original: Any, window: int, hop: int) -> None:
        super().__init__()
        self.conv_layers, self.window, self.hop = original.conv_layers, window, hop

    def forward(self, wave: Tensor) -> Tensor:
        """[B, samples] -> [B, channels, frames]"""
        first, *others = self.conv_layers
        if isinstance(first.layer_norm, nn.GroupNorm):
            first = _with_norm_folded(first, wave)
        blocks, step = [], BLOCK * self.hop
        for start in range(0, wave.shape[1] - self.window + 1, step):
            x = wave[:, None, start : start + step - self.hop + self.window]
            for layer in (first, *others):
                x = layer(x)
            blocks.append(x.mT)
        return torch.cat(blocks, dim=1).mT


def _with_norm_folded(layer: Any, wave: Tensor) -> Callable[[Tensor], Tensor]:
    """Each channel's mean and variance over the whole clip follow from those of the windows."""
    (taps,), (stride,), norm = layer.conv.kernel_size, layer.conv.stride, layer.layer_norm
    windows, weight = wave.double().unfold(1, taps, stride), layer.conv.weight[:, 0].T.double()
    mean = windows.mean(1, keepdim=True)
    windows = windows - mean
    variance = (windows.mT @ windows @ weight * weight).sum(1, keepdim=True) / windows.shape[1]
    weight = weight * norm.weight / (variance + norm.eps).sqrt()  # [B, taps, channels]
    bias, weight = (norm.bias - mean @ weight).to(wave.dtype), weight.to(wave.dtype)
    return lambda x: layer.activation(bias.baddbmm(x[:, 0].unfold(1, taps, stride), weight)).mT
