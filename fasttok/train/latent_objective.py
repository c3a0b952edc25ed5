"""Trains a new first branch and adapters between a pretrained Mimi's frozen halves.

Mimi's decoder does not read its encoder's output space, so the target is what all of Mimi's
codebooks give it. The new branch takes the place of the semantic one.
"""

from collections.abc import Collection
from dataclasses import asdict
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, mse_loss

from fasttok import ops
from fasttok.codecs import mimi, trained
from fasttok.codecs.checkpoint import Checkpoint
from fasttok.codecs.codec import Codec
from fasttok.codecs.inputs import padded_frames
from fasttok.engine import backends
from fasttok.engine.runner import Direction, Runner
from fasttok.nn.adapter import match_scale
from fasttok.nn.soft_rvq import SoftRVQ
from fasttok.nn.split_rvq import AdaptedRVQ, Quantize, branch_input
from fasttok.nn.streaming import Chain
from fasttok.train import token_losses
from fasttok.train.objective import TokenObjective, learning_options, recipe_error
from fasttok.train.recipe import Recipe
from fasttok.train.store import Batch, Features


class LatentObjective(TokenObjective):
    source: Codec
    quantizer: AdaptedRVQ
    adapter: Chain

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        terms = {"latent", "distillation", *token_losses.TERMS}
        super().__init__(recipe, terms, "training on a pretrained model")
        source, settings = _pretrained(recipe)
        semantic, acoustic = (branch for _, branch in source.bottleneck.columns())
        self.kept, self.window = recipe.model.kept_codebooks, (*recipe.quantizer.windows, 1)[0]
        self.config = _config(recipe, settings, acoustic)
        self.quantizer = recipe.quantizer.build(semantic.dim, **learning_options(recipe))
        self.adapter = recipe.model.adapter.build(semantic.dim)
        _start_projections(self.quantizer, semantic)
        codec = _transplant(source, self.config, self.quantizer, self.adapter)
        # Set aside as plain attributes: frozen weights belong in no checkpoint or DDP bucket.
        vars(self).update(codec=codec.to(device), source=source.to(device))
        self.semantic, self.acoustic = partial(_output, semantic), partial(_output, acoustic)

        self.tokens = token_losses.TokenLosses(self.quantizer, recipe)
        self.features = _latent_features(source, codec.bottleneck.frame_steps)

    def start(self, batch: Batch) -> None:
        match_scale(self.quantizer.adapter, batch["latents"])
        match_scale(self.adapter, self._targets(batch)[0])

    def forward(self, batch: Batch, wanted: Collection[str]) -> dict[str, Tensor]:
        target, semantic = self._targets(batch)
        output = self._reconstruct(batch)
        losses = self.tokens(wanted)
        if "latent" in wanted:
            losses["latent"] = _relative_error(output, target)
        if "distillation" in wanted:  # Mimi's semantic codebook is itself distilled from WavLM
            guess = self.quantizer.project_out(self.tokens.first_stream())
            losses["distillation"] = _relative_error(guess, ops.avg_pool(semantic, self.window))
        return losses

    def listen(self, batch: Batch) -> tuple[Tensor, Tensor]:
        latents = torch.cat([self._targets(batch)[0], self._reconstruct(batch)])
        target, output = self.source.decoder(latents)[..., 0].float().chunk(2)
        return target, output

    def _targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The decoder's input from every codebook, and the semantic one's part of it."""
        semantic = self.semantic(batch["codes"][..., :1])
        return semantic + self.acoustic(batch["codes"][..., 1:]), semantic

    def _reconstruct(self, batch: Batch) -> Tensor:
        x = self.quantizer(branch_input(self.quantizer, batch["latents"]))[0]
        if self.kept:  # the first codes of a residual search do not depend on the later ones
            x = x + self.acoustic(batch["codes"][..., 1 : 1 + self.kept])
        return self.adapter(x)


def _relative_error(output: Tensor, target: Tensor) -> Tensor:
    return mse_loss(output.float(), target) / target.flatten(0, 1).var(0).mean().clamp(min=1e-12)


@torch.no_grad()
def _output(branch: SoftRVQ, codes: Tensor) -> Tensor:
    """`get_output_from_indices` in one gather, in place of three passes a codebook."""
    offsets = torch.arange(codes.shape[-1], device=codes.device) * branch.codebook_size
    sums = embedding_bag(codes.flatten(0, 1) + offsets, branch.codebooks.flatten(0, 1), mode="sum")
    return branch.project_out(sums).float().unflatten(0, codes.shape[:2])


def _pretrained(recipe: Recipe) -> tuple[Codec, mimi.MimiConfig]:
    checkpoint = Checkpoint(str(recipe.model.pretrained))
    if (family := checkpoint.config.get("model_type")) != "mimi":
        raise checkpoint.config_error("model_type", family, "model.pretrained must be a Mimi")
    c = mimi.MimiConfig.of(checkpoint.config, checkpoint.config_error)
    projected = c.vector_quantization_hidden_dimension < c.hidden_size
    if c.num_semantic_quantizers != 1 or c.num_quantizers < 2 or not projected:
        remedy = "it needs projections, one semantic codebook and some acoustic ones"
        raise recipe_error("pretrained", recipe.model.pretrained, remedy)
    if recipe.model.kept_codebooks >= c.num_quantizers:
        remedy = f"the pretrained model has {c.num_quantizers - 1} acoustic codebooks"
        raise recipe_error("kept_codebooks", recipe.model.kept_codebooks, remedy)
    if recipe.quantizer.dim > (widest := c.vector_quantization_hidden_dimension):
        remedy = f"the pretrained model's codes have {widest} dimensions"
        raise recipe_error("quantizer.dim", recipe.quantizer.dim, remedy)
    return mimi.load(checkpoint, c.num_quantizers).eval().requires_grad_(False), c


def _config(recipe: Recipe, settings: mimi.MimiConfig, acoustic: SoftRVQ) -> trained.TrainedConfig:
    branches = [recipe.quantizer]
    if sizes := acoustic.codebook_sizes[: recipe.model.kept_codebooks]:
        branches.append(trained.BranchConfig(sizes, acoustic.codebook_dim))
    bottleneck = trained.BottleneckConfig("rvq", tuple(branches))
    return trained.TrainedConfig("mimi", asdict(settings), bottleneck, recipe.model.adapter)


@torch.no_grad()
def _transplant(
    source: Codec, config: trained.TrainedConfig, branch: SoftRVQ, adapter: Chain
) -> Codec:
    """The new codec: Mimi's own layers and kept codebooks, around the parts that will learn."""
    with torch.device("meta"):
        codec = trained.build(config, recipe_error)
    _, (_, acoustic) = source.bottleneck.columns()
    codec.encoder, codec.bottleneck["0"] = source.encoder, branch
    codec.decoder.adapter, codec.decoder.backbone = adapter, source.decoder
    for _, kept in list(codec.bottleneck.columns())[1:]:
        kept.project_in, kept.project_out = acoustic.project_in, acoustic.project_out
        kept.set_codebooks(acoustic.codebooks[: kept.num_quantizers])
    return codec


@torch.no_grad()
def _start_projections(branch: SoftRVQ, semantic: SoftRVQ) -> None:
    """Mimi's own, along the main axes of its semantic codebook."""
    entries, share = semantic.codebooks[0], semantic.cluster_size[0] / semantic.cluster_size.sum()
    energy, axes = torch.linalg.eigh((entries.T * share) @ entries)
    energy, axes = energy[-branch.codebook_dim :], axes[:, -branch.codebook_dim :]
    length = energy.sum().sqrt() if branch.use_cosine_sim else 1  # that unit entries stand for
    branch.project_in.weight = nn.Parameter(axes.T @ semantic.project_in.weight / length)
    branch.project_out.weight = nn.Parameter(semantic.project_out.weight @ axes * length)


def _latent_features(source: Codec, frame_steps: int) -> Features:
    dim = next(source.bottleneck.columns())[1].dim

    @cache
    def runners() -> list[Runner]:
        quantize = Chain(Quantize(source.bottleneck))
        directions = [
            Direction(source.encoder, source.frame_size, 1, torch.float32, dim, torch.float32),
            Direction(quantize, 1, dim, torch.float32, source.codebooks, torch.int32),
        ]
        return [backends.new_runner(d, source.backend, "exact") for d in directions]

    def compute(wave: Tensor) -> Batch:
        encoder, quantizer = runners()
        (latents,) = encoder.run_clips([padded_frames(wave, source.frame_size)])
        return {"latents": latents, "codes": quantizer.run_clips([latents])[0]}

    name = "latents-" + source.describe()["weights"].removeprefix("sha256:")[:16]
    return Features(name, source.sample_rate, source.frame_rate, frame_steps, compute)
