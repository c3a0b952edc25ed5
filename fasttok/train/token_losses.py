"""The losses that come from a quantizer: codebook, commitment and the autoregressive one."""

from collections.abc import Collection

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, mse_loss

from fasttok.nn.ar_regularizer import ARRegularizer
from fasttok.nn.assignment import CodebookAssignment, Tap
from fasttok.nn.fsq import FSQ
from fasttok.nn.soft_rvq import SoftRVQ
from fasttok.train.recipe import Recipe, value_at

TERMS = frozenset({"codebook", "commitment", "ar"})


class TokenLosses(nn.Module):
    """Reads the quantizer's last call. Does not own the quantizer."""

    def __init__(self, quantizer: SoftRVQ | FSQ, recipe: Recipe) -> None:
        super().__init__()
        self._quantizer, self._temperature = [quantizer], recipe.regularizer.temperature
        self.tap = quantizer.tap = Tap(quantizer.num_quantizers)
        if "ar" in recipe.weights.used():
            r = recipe.regularizer
            self.regularizer = ARRegularizer(
                quantizer,
                streams=r.streams,
                model=r.model,
                dim=r.dim,
                layers=r.layers,
                heads=r.heads,
                soft_targets=r.soft_targets,
            )

    @property
    def layers(self) -> list[CodebookAssignment]:
        return [layer for layer in self.tap.assignments if isinstance(layer, CodebookAssignment)]

    def set_progress(self, progress: float) -> None:
        self._quantizer[0].temperature = value_at(self._temperature, progress)

    def first_stream(self) -> Tensor:
        """Its entries, at its own rate, with a gradient that passes straight to the encoder."""
        layer = self.layers[0]
        return layer.inputs + (_entries(layer) - layer.inputs).detach()

    def forward(self, wanted: Collection[str]) -> dict[str, Tensor]:
        pairs, losses = [(layer.inputs, _entries(layer)) for layer in self.layers], {}
        if "codebook" in wanted:
            losses["codebook"] = torch.stack([mse_loss(c, x.detach()) for x, c in pairs]).sum()
        if "commitment" in wanted:
            losses["commitment"] = torch.stack([mse_loss(x, c.detach()) for x, c in pairs]).sum()
        if "ar" in wanted:
            losses["ar"] = self.regularizer(self.tap.assignments)
        return losses


def _entries(layer: CodebookAssignment) -> Tensor:
    return embedding(layer.indices, layer.codebook)
