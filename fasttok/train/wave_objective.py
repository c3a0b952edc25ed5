"""What training any whole codec on waveforms involves, whatever its bottleneck."""

from abc import abstractmethod
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from fasttok.codecs import teachers, trained
from fasttok.nn.mel import MelDistance
from fasttok.nn.speech_models import SpeechModel
from fasttok.nn.streaming import Chain, Concat
from fasttok.train.discriminators import Discriminators
from fasttok.train.inner_teacher import InnerTeacher
from fasttok.train.objective import Objective, recipe_error
from fasttok.train.recipe import BaseRecipe
from fasttok.train.spectral_losses import WeightedMelDistance, stft_distance
from fasttok.train.store import Batch, Features
from fasttok.train.teacher import Teacher

GAN_TERMS = frozenset({"adversarial", "features"})
CONVS = (nn.Conv1d, nn.ConvTranspose1d)
QUIETEST = 1e-3  # a standard deviation; keeps a silent batch from setting the scales


class WaveObjective(Objective):
    def __init__(
        self,
        recipe: BaseRecipe,
        terms: Collection[str],
        learning: dict[str, Any] | None = None,
        **bottleneck: Any,
    ) -> None:
        """`terms` are the bottleneck's own losses, and `bottleneck` its part of the config."""
        model, used = recipe.model, recipe.weights.used()
        known = asdict(trained.backbone_settings(model.family, model.backbone, recipe_error))
        _refuse_unknown(model.backbone, known, "backbone")
        terms = {"mel", "stft", "waveform", "distillation", *GAN_TERMS, *terms}
        if teachers.KEY not in known:
            terms.discard("semantic")
        super().__init__(recipe, terms, f"training {model.family} from scratch")
        inner = None
        if teachers.KEY in known:
            if given := model.backbone.get(teachers.KEY):
                raise recipe_error(f"backbone.{teachers.KEY}", given, "it comes from teacher.model")
            inner = InnerTeacher(recipe.teacher, known[teachers.KEY])
            known[teachers.KEY] = inner.settings
        self.config = trained.TrainedConfig(
            model.family, known, adapter=model.adapter, **bottleneck
        )
        self.backbone = trained.backbone(self.config, recipe_error)
        self.codec = trained.build_around(self.backbone, self.config, recipe_error, learning)
        if inner:
            inner.copy_into(self.codec)

        rate = self.codec.sample_rate
        self.features = Features(
            f"audio-{rate}", rate, rate, self.codec.frame_size, lambda wave: {"wave": wave.half()}
        )
        scales = recipe.mel.scales
        self.mel = WeightedMelDistance(rate, scales) if scales else MelDistance(rate)
        if used & GAN_TERMS:
            self.discriminators = Discriminators(recipe.discriminators)
        if "distillation" in used:
            self.teacher = Teacher(recipe.teacher, rate)

    @torch.no_grad()
    def start(self, batch: Batch) -> None:
        """PyTorch's initial convs shrink speech below their biases, so a bottleneck collapses."""
        wave = batch["wave"].float()
        latents = standardize(self.codec.encoder, wave[..., None])
        standardize(self.codec.decoder, self.start_bottleneck(latents))
        *_, last = (layer for layer in self.codec.decoder.modules() if isinstance(layer, CONVS))
        if last.out_channels == 1:  # a decoder to spectra starts at about the level of speech
            last.weight *= wave.std().clamp(min=QUIETEST)

    @abstractmethod
    def start_bottleneck(self, x: Tensor) -> Tensor:
        """What the fresh bottleneck will make of `x`, roughly."""

    def audio_losses(
        self, wave: Tensor, audio: Tensor, wanted: Collection[str]
    ) -> dict[str, Tensor]:
        losses = {}
        if "mel" in wanted:
            losses["mel"] = self.mel(audio, wave)
        if "stft" in wanted:
            losses["stft"] = stft_distance(audio, wave)
        if "waveform" in wanted:
            losses["waveform"] = (audio - wave).abs().mean()
        if GAN_TERMS.intersection(wanted):
            gan = self.discriminators.losses(audio, wave)
            losses |= {name: gan[name] for name in gan if name in wanted or name not in GAN_TERMS}
        return losses

    def listen(self, batch: Batch) -> tuple[Tensor, Tensor]:
        wave = batch["wave"].float()
        return wave, self.codec(wave).audio.float()


def standardize(layer: nn.Module, x: Tensor) -> Tensor:
    """Run `layer`, giving each product outside a residual branch an output of unit variance."""
    if type(layer) is Chain:
        for child in layer:
            x = standardize(child, x)
        return x
    if isinstance(layer, Concat):
        return torch.cat([standardize(branch, x) for branch in layer], dim=2)
    if isinstance(layer, SpeechModel):
        return layer(x)
    if isinstance(layer, nn.Linear) and layer.bias is not None:
        layer.bias.zero_()
    for conv in layer.modules():
        if isinstance(conv, CONVS) and conv.bias is not None:
            conv.bias.zero_()
    if isinstance(layer, (*CONVS, nn.Linear)) and (spread := layer(x).std()) > QUIETEST:
        layer.weight /= spread
    return layer(x)


def _refuse_unknown(given: dict[str, Any], known: dict[str, Any], table: str) -> None:
    for key, value in given.items():
        if key not in known:
            raise recipe_error(f"{table}.{key}", value, "that key is unknown")
        if isinstance(value, dict):
            _refuse_unknown(value, known[key], f"{table}.{key}")
