"""Frozen speech models from transformers, as layers: [B, samples, 1] -> [B, samples / hop, dim]."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils import parametrize

from fasttok.nn.relative_attention import RelativeAttention
from fasttok.nn.wave_convs import WaveConvs

RATE, HOP, WINDOW = 16_000, 320, 400  # what all of these models were trained with
BANDS, FFT_SIZE, PREEMPHASIS = 80, 512, 0.97  # Kaldi's filter bank


class SpeechModel(nn.Module):
    """Never learns and never drops out. Half a hop of zeros at each end gives a row a hop."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        for layer in list(model.modules()):
            if parametrize.is_parametrized(layer):  # weight norm, which would run in every call
                parametrize.remove_parametrizations(layer, "weight")
        self.model = model.eval().requires_grad_(False)
        self.dim: int = model.config.hidden_size

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        return self.features(pad(x[..., 0], (HOP // 2, HOP // 2)))

    def features(self, wave: Tensor) -> Tensor:
        raise NotImplementedError


class LayerMean(SpeechModel):
    """HuBERT, WavLM or wav2vec 2.0: the mean of all hidden states."""

    def __init__(self, model: Any) -> None:
        model.feature_extractor = WaveConvs(model.feature_extractor, WINDOW, HOP)
        super().__init__(model)

    def features(self, wave: Tensor) -> Tensor:
        return torch.stack(self.model(wave, output_hidden_states=True).hidden_states).mean(0)


class FilterBankModel(SpeechModel):
    """w2v-BERT: the last hidden state, from pairs of filter bank frames."""

    def __init__(self, model: Any) -> None:
        for layer in model.encoder.layers:
            layer.self_attn = RelativeAttention(layer.self_attn)
        super().__init__(model)

    def features(self, wave: Tensor) -> Tensor:
        bands = log_filter_bank(wave)
        variance, mean = torch.var_mean(bands, dim=1, keepdim=True)
        pairs = ((bands - mean) / (variance + 1e-7).sqrt()).reshape(len(wave), -1, 2 * BANDS)
        return self.model(pairs.to(wave.dtype)).last_hidden_state


def log_filter_bank(wave: Tensor) -> Tensor:
    """Kaldi's, without dither: [B, samples] -> float64 [B, frames, BANDS], two frames a hop.

    In float32, rounding would fill the bands that speech leaves empty.
    """
    from transformers.audio_utils import mel_filter_bank

    frames = (wave.double() * 32768).unfold(1, WINDOW, HOP // 2)
    frames = frames - frames.mean(2, keepdim=True)
    frames = frames - PREEMPHASIS * torch.cat([frames[..., :1], frames[..., :-1]], dim=2)
    povey = torch.hann_window(WINDOW, False, dtype=torch.float64, device=wave.device) ** 0.85
    power = torch.fft.rfft(frames * povey, FFT_SIZE).abs().square()
    filters = mel_filter_bank(
        FFT_SIZE // 2 + 1,
        BANDS,
        20,
        RATE // 2,
        RATE,
        None,
        "kaldi",
        triangularize_in_mel_space=True,
    )
    return (power @ power.new_tensor(filters)).clamp(min=torch.finfo(torch.float32).eps).log()
