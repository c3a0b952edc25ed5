"""Trains a new first branch and adapters between a pretrained Mimi's frozen halves.

The new branch takes the place of the semantic one.
"""

from collections.abc import Collection
from dataclasses import asdict

import torch
from torch import Tensor, nn

from fasttok import ops
from fasttok.codecs import trained
from fasttok.codecs.codec import Codec
from fasttok.nn.adapter import match_scale
from fasttok.nn.soft_rvq import SoftRVQ
from fasttok.nn.split_rvq import AdaptedRVQ, branch_input
from fasttok.nn.streaming import Chain
from fasttok.train import token_losses
from fasttok.train.frozen_mimi import FrozenMimi, branch_output, relative_error
from fasttok.train.objective import TokenObjective, learning_options, recipe_error
from fasttok.train.recipe import Recipe
from fasttok.train.store import Batch

ENTRY_SCALE = 0.16  # RMS of the codes' values, at which one learning rate suits them and the layers
KMEANS_PRIOR = 1.5  # the first batch has only a frame or two for each code


class LatentObjective(TokenObjective):
    quantizer: AdaptedRVQ
    adapter: Chain

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        terms = {"latent", "distillation", "anchor", *token_losses.TERMS}
        super().__init__(recipe, terms, "training on a pretrained model")
        mimi = self.mimi = FrozenMimi(str(recipe.model.pretrained), device)
        self.kept, self.window = recipe.model.kept_codebooks, (*recipe.quantizer.windows, 1)[0]
        self.config = _config(recipe, mimi)
        options = learning_options(recipe) | {"kmeans_prior": KMEANS_PRIOR}
        self.quantizer = recipe.quantizer.build(mimi.semantic.dim, **options)
        self.adapter = recipe.model.adapter.build(mimi.semantic.dim)
        # The anchor measures through the projections, so they must hold still.
        learned = "anchor" not in recipe.weights.used()
        _start_projections(self.quantizer, mimi.semantic, recipe.model.gain, learned)
        codec = _transplant(mimi, self.config, self.quantizer, self.adapter)
        # Set aside as a plain attribute: frozen weights belong in no checkpoint or DDP bucket.
        vars(self).update(codec=codec.to(device))

        self.tokens = token_losses.TokenLosses(self.quantizer, recipe)
        self.features = mimi.features(codec.bottleneck.frame_steps)

    def start(self, batch: Batch) -> None:
        match_scale(self.quantizer.adapter, batch["latents"])
        match_scale(self.adapter, self.mimi.targets(batch["codes"])[0])

    def forward(self, batch: Batch, wanted: Collection[str]) -> dict[str, Tensor]:
        target, semantic = self.mimi.targets(batch["codes"])
        adapted = branch_input(self.quantizer, batch["latents"])
        output = self._reconstruct(adapted, batch["codes"])
        losses = self.tokens(wanted)
        if "latent" in wanted:
            losses["latent"] = relative_error(output, target)
        if "distillation" in wanted:  # Mimi's semantic codebook is itself distilled from WavLM
            guess = self.quantizer.project_out(self.tokens.first_stream())
            losses["distillation"] = relative_error(guess, ops.avg_pool(semantic, self.window))
        if "anchor" in wanted:  # these features hold more of the words than Mimi's entries do
            project = self.quantizer.project_in
            losses["anchor"] = relative_error(project(adapted), project(batch["latents"]).float())
        return losses

    def listen(self, batch: Batch) -> tuple[Tensor, Tensor]:
        output = self._reconstruct(branch_input(self.quantizer, batch["latents"]), batch["codes"])
        latents = torch.cat([self.mimi.targets(batch["codes"])[0], output])
        target, output = self.mimi.codec.decoder(latents)[..., 0].float().chunk(2)
        return target, output

    def _reconstruct(self, adapted: Tensor, codes: Tensor) -> Tensor:
        x = self.quantizer(adapted)[0]
        if self.kept:  # the first codes of a residual search do not depend on the later ones
            x = x + branch_output(self.mimi.acoustic, codes[..., 1 : 1 + self.kept])
        return self.adapter(x)


def _config(recipe: Recipe, mimi: FrozenMimi) -> trained.TrainedConfig:
    acoustic, kept = mimi.acoustic, recipe.model.kept_codebooks
    if kept > acoustic.num_quantizers:
        remedy = f"the pretrained model has {acoustic.num_quantizers} acoustic codebooks"
        raise recipe_error("kept_codebooks", kept, remedy)
    if recipe.quantizer.dim > (widest := mimi.semantic.codebook_dim):
        remedy = f"the pretrained model's codes have {widest} dimensions"
        raise recipe_error("quantizer.dim", recipe.quantizer.dim, remedy)
    branches = [recipe.quantizer]
    if kept:
        branches.append(trained.BranchConfig(acoustic.codebook_sizes[:kept], acoustic.codebook_dim))
    bottleneck = trained.BottleneckConfig("rvq", tuple(branches))
    return trained.TrainedConfig("mimi", asdict(mimi.config), bottleneck, recipe.model.adapter)


@torch.no_grad()
def _transplant(
    mimi: FrozenMimi, config: trained.TrainedConfig, branch: SoftRVQ, adapter: Chain
) -> Codec:
    """The new codec: Mimi's own layers and kept codebooks, around the parts that will learn."""
    with torch.device("meta"):
        codec = trained.build(config, recipe_error)
    codec.encoder, codec.bottleneck["0"] = mimi.codec.encoder, branch
    codec.decoder.adapter, codec.decoder.backbone = adapter, mimi.codec.decoder
    for _, kept in list(codec.bottleneck.columns())[1:]:
        kept.project_in, kept.project_out = mimi.acoustic.project_in, mimi.acoustic.project_out
        kept.set_codebooks(mimi.acoustic.codebooks[: kept.num_quantizers])
    return codec


@torch.no_grad()
def _start_projections(branch: SoftRVQ, semantic: SoftRVQ, gain: float, learned: bool) -> None:
    """Mimi's own, along the main axes of its semantic codebook."""
    entries, share = semantic.codebooks[0], semantic.cluster_size[0] / semantic.cluster_size.sum()
    energy, axes = torch.linalg.eigh((entries.T * share) @ entries)
    energy, axes = energy[-branch.codebook_dim :], axes[:, -branch.codebook_dim :]
    if branch.use_cosine_sim:
        unit = energy.sum().sqrt()  # the length that unit entries stand for
    else:  # learned projections need Mimi's own scale, or a step would swamp them
        unit = 1 if learned else energy.mean().sqrt() / ENTRY_SCALE
    branch.project_in.weight = nn.Parameter(axes.T @ semantic.project_in.weight / unit, learned)
    back = semantic.project_out.weight @ axes * (unit * gain)
    branch.project_out.weight = nn.Parameter(back, learned)
