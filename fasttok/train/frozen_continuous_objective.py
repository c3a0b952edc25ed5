"""Trains continuous latents at 25 Hz between a pretrained Mimi's frozen halves.

The latents replace Mimi's downsampler and quantizer. All come from one causal map, so a sequence
has no odd and even kinds; the map back to the decoder reads them in pairs.
"""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import asdict, replace
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fasttok.codecs import trained
from fasttok.codecs.latent_codec import LatentCodec
from fasttok.nn.adapter import match_scale
from fasttok.nn.posterior import Posterior
from fasttok.nn.streaming import Chain
from fasttok.train.continuous_objective import SemanticLoss
from fasttok.train.frozen_mimi import FrozenMimi, relative_error
from fasttok.train.objective import Objective, recipe_error
from fasttok.train.recipe import ContinuousRecipe
from fasttok.train.sensitivity import audible_weighting
from fasttok.train.store import Batch

START_FRAMES = 2048  # several for each weight of an output of the fitted maps
RIDGE = 0.02  # against latents of unit variance
GAIN = 0.3  # of a step of the head, against the size of what it gives


class FrozenContinuousObjective(Objective):
    weighting: Tensor
    weight_gains: Tensor
    bias_gains: Tensor

    def __init__(self, recipe: ContinuousRecipe, device: torch.device) -> None:
        super().__init__(recipe, {"latent", "kl", "distillation"}, "training on a pretrained model")
        if kept := recipe.model.kept_codebooks:
            raise recipe_error("kept_codebooks", kept, "continuous latents keep none")
        if (gain := recipe.model.gain) != 1:
            raise recipe_error("gain", gain, "it is for codebooks")
        mimi = self.mimi = FrozenMimi(str(recipe.model.pretrained), device)
        dim, self._noise = mimi.config.hidden_size, recipe.initial_noise
        if recipe.latents.dim > dim:
            raise recipe_error("latents.dim", recipe.latents.dim, f"Mimi's rows have {dim} values")
        backbone = asdict(mimi.config) | {"upsample": True}
        self.config = trained.TrainedConfig(
            "spherevae", backbone, adapter=recipe.model.adapter, posterior=recipe.latents
        )
        self.features = replace(mimi.features_before_downsampling(), start_rows=START_FRAMES)

        codec = trained.build(self.config, recipe_error)
        assert isinstance(codec, LatentCodec)
        codec.encoder = cast(Chain, mimi.codec.encoder[:-1])
        codec.decoder.backbone = mimi.codec.decoder
        vars(self)["_codec"] = codec.to(device)  # frozen weights belong in no checkpoint
        self.posterior: Posterior = deepcopy(codec.bottleneck)
        self.adapter = cast(Chain, codec.decoder.adapter)
        if "distillation" in recipe.weights.used():
            self.semantic = SemanticLoss(dim, recipe.latents.dim)
        outputs = self.posterior.project_in.out_channels
        self.register_buffer("weighting", torch.eye(dim))
        # Mimi's rows are near 0.004 and a concentration near 10,000, so the head learns in units
        # of its own, for which one learning rate serves.
        self.register_buffer("weight_gains", torch.ones(outputs, 1, 1))
        self.register_buffer("bias_gains", torch.ones(outputs))

    @property
    def codec(self) -> LatentCodec:  # type: ignore[override]
        codec: LatentCodec = vars(self)["_codec"]
        codec.bottleneck.load_state_dict(self.posterior.state_dict() | self._head())
        return codec

    @torch.no_grad()
    def start(self, batch: Batch) -> None:
        """The best linear maps, from which training has little way to go."""
        x, (target, _) = _rows(batch), self.mimi.targets(batch["codes"])
        posterior, head = self.posterior, self.posterior.project_in
        assert head.bias is not None
        source = self.mimi.codec
        self.weighting = audible_weighting(source.decoder, target, source.sample_rate)
        match_scale(posterior.adapter, x)
        match_scale(self.adapter, target)

        axes, dim = self._audible_axes(x.flatten(0, 1)), posterior.latent_dim
        head.weight.zero_()[:dim, :, -1] = axes
        head.bias[:dim] = -axes @ x.mean((0, 1))
        if self._noise:
            posterior.set_noise(self._noise)
        _fit(posterior.project_out, posterior.project(head(x)[..., :dim]), target)

        self.bias_gains[dim:] = (GAIN * head.bias[dim:].abs()).clamp(min=1)
        self.weight_gains[:, 0, 0] = GAIN * self.bias_gains / x.std().clamp(min=1e-12)
        head.weight /= self.weight_gains
        head.bias /= self.bias_gains

    def forward(self, batch: Batch, wanted: Collection[str]) -> dict[str, Tensor]:
        target, semantic = self.mimi.targets(batch["codes"])
        output, latents, penalty = self._reconstruct(batch)
        losses = {
            "latent": relative_error(output.float() @ self.weighting, target @ self.weighting),
            "kl": penalty,
        }
        if "distillation" in wanted:  # Mimi's semantic codebook is itself distilled from WavLM
            losses["distillation"] = self.semantic(latents, semantic.repeat_interleave(2, 1))
        return {name: loss for name, loss in losses.items() if name in wanted}

    def listen(self, batch: Batch) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([self.mimi.targets(batch["codes"])[0], self._reconstruct(batch)[0]])
        target, output = self.mimi.codec.decoder(inputs)[..., 0].float().chunk(2)
        return target, output

    def _head(self) -> dict[str, Tensor]:
        head = self.posterior.project_in
        assert head.bias is not None
        return {
            "project_in.weight": head.weight * self.weight_gains,
            "project_in.bias": head.bias * self.bias_gains,
        }

    def _reconstruct(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        x, latents, penalty = torch.func.functional_call(self.posterior, self._head(), _rows(batch))
        return self.adapter(x), latents, penalty

    def _audible_axes(self, rows: Tensor) -> Tensor:
        """[latent_dim, dim]: the directions of a row that reach the ear most through Mimi's own
        downsampler and acoustic branch, each with unit variance."""
        energy, axes = torch.linalg.eigh(rows.T.double().cov())
        spread = (energy + 1e-3 * energy.mean() + 1e-24).sqrt()
        taps = self.mimi.codec.encoder.get_parameter("downsample.weight")
        out, into = (self.mimi.acoustic.get_parameter(f"project_{x}.weight") for x in ("out", "in"))
        through = self.weighting @ out @ into
        heard = (through @ taps.permute(2, 0, 1)).flatten(0, 1).double() @ (axes * spread)
        best = torch.linalg.eigh(heard.T @ heard)[1][:, -self.posterior.latent_dim :]
        return (best.T @ (axes / spread).T).float()


def _rows(batch: Batch) -> Tensor:
    """[B, frames, 2 * dim] -> [B, 2 * frames, dim]"""
    return batch["latents"].float().unflatten(2, (2, -1)).flatten(1, 2)


def _fit(conv: nn.Conv1d, x: Tensor, target: Tensor) -> None:
    """Set a causal conv to the ridge regression of `target` on `x`."""
    (taps,), (stride,) = conv.kernel_size, conv.stride
    windows = pad(x, (0, 0, taps - stride, 0)).unfold(1, taps, stride).flatten(2).flatten(0, 1)
    target, mean = target.flatten(0, 1), target.mean((0, 1))
    gram = windows.T @ windows
    gram.diagonal().add_(RIDGE * len(windows))
    assert conv.bias is not None
    conv.weight.copy_(
        torch.linalg.solve(gram, windows.T @ (target - mean)).T.reshape_as(conv.weight)
    )
    conv.bias.copy_(mean)
