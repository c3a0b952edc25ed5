"""Trains a whole codec of tokens on waveforms."""

from collections.abc import Collection
from contextlib import ExitStack

from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, logsigmoid

from fasttok.codecs import trained
from fasttok.errors import FasttokError
from fasttok.nn.fsq import FSQ
from fasttok.train import token_losses
from fasttok.train.inner_teacher import SemanticLoss, speech_model
from fasttok.train.objective import TokenObjective, learning_options
from fasttok.train.recipe import Recipe
from fasttok.train.store import Batch
from fasttok.train.wave_objective import WaveObjective

CODEBOOK_TERMS = frozenset({"codebook", "commitment", "distillation"})


class AudioObjective(WaveObjective, TokenObjective):
    def __init__(self, recipe: Recipe) -> None:
        bottleneck = trained.BottleneckConfig("rvq", (recipe.quantizer,))
        terms, used = {"semantic", *token_losses.TERMS}, recipe.weights.used()
        super().__init__(recipe, terms, learning_options(recipe), bottleneck=bottleneck)
        quantizer, self._axis = self.first_quantizer(), recipe.teacher.axis
        if isinstance(quantizer, FSQ) and (foreign := sorted(used & CODEBOOK_TERMS)):
            raise FasttokError(f"weights.{foreign[0]} must be 0: an FSQ has no codebook")
        if "distillation" in used:
            self.to_teacher = nn.Linear(recipe.quantizer.dim, self.teacher.dim)
        if "semantic" in used:
            assert self.backbone.semantic_decoder
            self.semantic = SemanticLoss(self.backbone.semantic_decoder())
        self.tokens = token_losses.TokenLosses(quantizer, recipe)

    def start_bottleneck(self, x: Tensor) -> Tensor:
        quantizer = self.first_quantizer()
        if isinstance(quantizer, FSQ):
            return quantizer(x)[0]
        return quantizer.project_out(quantizer.project_in(x))

    def forward(self, batch: Batch, wanted: Collection[str]) -> dict[str, Tensor]:
        seen: list[Tensor] = []  # the speech model's features, then the bottleneck's results
        with ExitStack() as hooks:
            if "semantic" in wanted:
                for layer in (speech_model(self.codec), self.codec.bottleneck):
                    hooks.enter_context(layer.register_forward_hook(lambda *x: seen.append(x[2])))
            wave, audio = self.listen(batch)
        losses = self.tokens(wanted) | self.audio_losses(wave, audio, wanted)
        if "semantic" in wanted:
            features, (quantized, *_) = seen
            losses["semantic"] = self.semantic(quantized, features)
        if "distillation" in wanted:
            guess = self.to_teacher(self.tokens.first_stream()).float()
            losses["distillation"] = self._distillation(guess, self.teacher(wave, guess.shape[1]))
        return losses

    def _distillation(self, guess: Tensor, target: Tensor) -> Tensor:
        if self._axis == "time":  # SpeechTokenizer's
            return -logsigmoid(cosine_similarity(guess, target, dim=1)).mean()
        return 1 - cosine_similarity(guess, target, dim=2).mean()
