"""Trains a whole codec of continuous latents on waveforms."""

from collections.abc import Collection

from torch import Tensor, nn
from torch.nn.functional import cosine_similarity

from fasttok.codecs.latent_codec import LatentCodec
from fasttok.train.recipe import ContinuousRecipe
from fasttok.train.store import Batch
from fasttok.train.wave_objective import WaveObjective, standardize


class SemanticLoss(nn.Linear):
    """One minus the cosine between latents and a learned projection of a teacher's features."""

    def forward(self, latents: Tensor, features: Tensor) -> Tensor:  # type: ignore[override]
        return 1 - cosine_similarity(latents, super().forward(features).float(), dim=-1).mean()


class ContinuousObjective(WaveObjective):
    codec: LatentCodec

    def __init__(self, recipe: ContinuousRecipe) -> None:
        super().__init__(recipe, {"kl"}, posterior=recipe.latents)
        self._noise = recipe.initial_noise
        if "distillation" in recipe.weights.used():
            self.semantic = SemanticLoss(self.teacher.dim, recipe.latents.dim)

    def start_bottleneck(self, x: Tensor) -> Tensor:
        posterior = self.codec.bottleneck
        means = standardize(posterior.project_in, x)[..., : posterior.latent_dim]
        if self._noise:
            posterior.set_noise(self._noise)
        return standardize(posterior.project_out, posterior.project(means))

    def forward(self, batch: Batch, wanted: Collection[str]) -> dict[str, Tensor]:
        wave = batch["wave"].float()
        result = self.codec(wave)
        losses = self.audio_losses(wave, result.audio.float(), wanted)
        if "kl" in wanted:
            losses["kl"] = result.losses["kl"]
        if "distillation" in wanted:
            latents = result.latents.mT
            losses["distillation"] = self.semantic(latents, self.teacher(wave, latents.shape[1]))
        return losses
