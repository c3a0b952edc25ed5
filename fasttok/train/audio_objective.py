"""Trains a whole codec of tokens on waveforms."""

from collections.abc import Collection

from torch import Tensor, nn
from torch.nn.functional import cosine_similarity

from fasttok.codecs import trained
from fasttok.train import token_losses
from fasttok.train.objective import TokenObjective, learning_options
from fasttok.train.recipe import Recipe
from fasttok.train.store import Batch
from fasttok.train.wave_objective import WaveObjective


class AudioObjective(WaveObjective, TokenObjective):
    def __init__(self, recipe: Recipe) -> None:
        bottleneck = trained.BottleneckConfig("rvq", (recipe.quantizer,))
        super().__init__(
            recipe, token_losses.TERMS, learning_options(recipe), bottleneck=bottleneck
        )
        if "distillation" in recipe.weights.used():
            self.to_teacher = nn.Linear(recipe.quantizer.dim, self.teacher.dim)
        (_, quantizer), *_ = self.codec.bottleneck.columns()
        self.tokens = token_losses.TokenLosses(quantizer, recipe)

    def start_bottleneck(self, x: Tensor) -> Tensor:
        (_, quantizer), *_ = self.codec.bottleneck.columns()
        return quantizer.project_out(quantizer.project_in(x))

    def forward(self, batch: Batch, wanted: Collection[str]) -> dict[str, Tensor]:
        wave, audio = self.listen(batch)
        losses = self.tokens(wanted) | self.audio_losses(wave, audio, wanted)
        if "distillation" in wanted:
            guess = self.to_teacher(self.tokens.first_stream()).float()
            target = self.teacher(wave, guess.shape[1])
            losses["distillation"] = 1 - cosine_similarity(guess, target, dim=2).mean()
        return losses
