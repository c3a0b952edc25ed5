"""What the loop trains. A new way to train a codec is a new objective."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable

import torch
from torch import Tensor, nn

from fasttok.codecs.codec import Codec
from fasttok.codecs.trained import TrainedConfig
from fasttok.errors import FasttokError
from fasttok.nn.fsq import FSQ
from fasttok.nn.soft_rvq import SoftRVQ
from fasttok.train.recipe import BaseRecipe, Recipe
from fasttok.train.store import Batch, Features
from fasttok.train.token_losses import TokenLosses


class Objective(nn.Module, ABC):
    """Holds all that learns. Its state dict is what a checkpoint keeps, and each of its child
    modules has its gradient clipped by itself."""

    codec: Codec
    config: TrainedConfig
    features: Features

    def __init__(self, recipe: BaseRecipe, terms: Collection[str], kind: str) -> None:
        super().__init__()
        if foreign := sorted(recipe.weights.used() - set(terms)):
            raise FasttokError(
                f"weights.{foreign[0]} must be 0: {kind} has the losses {', '.join(sorted(terms))}"
            )

    @abstractmethod
    def forward(self, batch: Batch, wanted: Collection[str]) -> dict[str, Tensor]:
        """The wanted losses, unweighted. Any other that it gives has a weight of one."""

    @abstractmethod
    def listen(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The audio that is aimed at, and the reconstruction: [B, samples] each."""

    def start(self, batch: Batch) -> None:
        """Fit the initial weights to the data. Every rank gets the same batch."""

    def set_progress(self, progress: float) -> None:
        """Follow its own schedules to this share of the run."""

    def schedules(self) -> dict[str, float]:
        """Where those stand."""
        return {}

    @torch.no_grad()
    def validate(self, batches: Iterable[Batch], wanted: Collection[str]) -> dict[str, float]:
        """The means of the losses and of `observe`'s figures."""
        rows = [self(batch, wanted) | self.observe() for batch in batches]
        return {name: torch.stack([row[name] for row in rows]).mean().item() for name in rows[0]}

    def observe(self) -> dict[str, Tensor]:
        """Figures of the last batch that are no losses."""
        return {}


class TokenObjective(Objective):
    tokens: TokenLosses

    def set_progress(self, progress: float) -> None:
        self.tokens.set_progress(progress)

    def schedules(self) -> dict[str, float]:
        return {"temperature": self.first_quantizer().temperature}

    def first_quantizer(self) -> SoftRVQ | FSQ:
        quantizer = next(iter(self.codec.bottleneck.values()))
        assert isinstance(quantizer, SoftRVQ | FSQ)
        return quantizer

    def validate(self, batches: Iterable[Batch], wanted: Collection[str]) -> dict[str, float]:
        """Also the share of each codebook in use."""
        self._used: list[list[Tensor]] = []
        figures = super().validate(batches, wanted)
        for number in range(len(self.tokens.tap.assignments)):
            codes = torch.cat([row[number] for row in self._used]).unique()
            figures[f"usage_{number}"] = len(codes) / self.codec.bottleneck.codebook_sizes[number]
        return figures

    def observe(self) -> dict[str, Tensor]:
        streams = self.tokens.tap.assignments
        self._used.append([stream.indices.flatten() for stream in streams])
        return {"assignment_entropy": streams[0].entropy().mean()}


def learning_options(recipe: Recipe) -> dict[str, object]:
    """`SoftRVQ`'s arguments. Without a codebook loss, moving averages keep the codebooks."""
    return {
        "kmeans_init": True,
        "learnable_codebook": "codebook" in recipe.weights.used(),
        "decay": recipe.codebooks.decay,
        "dead_code_threshold_ratio": recipe.codebooks.dead_ratio,
        "reset_cluster_size_ratio": 1.0,  # time for a revived code to find its frames
        "rotation_trick": recipe.codebooks.rotation_trick,
        "relative_temperature": recipe.regularizer.relative_temperature,
    }


def recipe_error(key: str, value: object, remedy: str) -> FasttokError:
    return FasttokError(f"the recipe's model: {key} is {value!r}; {remedy}")
