"""A frozen speech model whose features the first stream learns to predict."""

from typing import Any

import soxr
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d

from fasttok.errors import FasttokError
from fasttok.train import recipe


class Teacher:
    """HuBERT, WavLM, wav2vec 2.0 or the like. Not a module, so checkpoints leave it out."""

    def __init__(self, config: recipe.Teacher, sample_rate: int) -> None:
        from transformers import AutoFeatureExtractor

        self.model = pretrained(config)
        self.extractor = _loaded(AutoFeatureExtractor, config.model)
        self.layer, self.sample_rate = config.layer, sample_rate
        self.dim: int = self.model.config.hidden_size

    @torch.no_grad()
    def __call__(self, wave: Tensor, frames: int) -> Tensor:
        """[B, samples] -> [B, frames, dim]"""
        rate = self.extractor.sampling_rate
        clips = [soxr.resample(row, self.sample_rate, rate) for row in wave.float().cpu().numpy()]
        inputs = self.extractor(clips, sampling_rate=rate, return_tensors="pt").to(wave.device)
        states = self.model.to(wave.device)(**inputs, output_hidden_states=True).hidden_states
        features = torch.stack(states).mean(0) if self.layer == "mean" else states[self.layer]
        return adaptive_avg_pool1d(features.mT.float(), frames).mT


def pretrained(config: recipe.Teacher) -> Any:
    from transformers import AutoModel

    model = _loaded(AutoModel, config.model, weights_only=True, dtype=torch.float32).eval()
    layers = model.config.num_hidden_layers
    if config.layer != "mean" and not -layers - 1 <= config.layer <= layers:
        raise FasttokError(f"teacher.layer is {config.layer}; {config.model} has {layers}")
    return model


def _loaded(kind: Any, name: str, **options: Any) -> Any:
    try:
        return kind.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise FasttokError(f"cannot load the teacher {name!r}: {cause}") from None
