"""A codec whose bottleneck is continuous."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fasttok.codecs import latent_rows
from fasttok.codecs.codec import OVERFLOW, Codec
from fasttok.codecs.inputs import Array, as_tensor, checked_latents
from fasttok.engine.runner import Direction
from fasttok.errors import FasttokError
from fasttok.nn.posterior import Posterior, SpherePosterior
from fasttok.nn.streaming import Chain


@dataclass
class LatentOutput:
    audio: Tensor  # the input's shape
    latents: Tensor  # [..., latent_dim, frames]: samples in training, or else the means
    losses: dict[str, Tensor]


class LatentCodec(Codec):
    """Float32 latents [..., latent_dim, frames] stand wherever a `Codec` has codes.

    `encode` and the streams give each latent's mean, which lies on the sphere if there is one.
    """

    bottleneck: Posterior  # type: ignore[assignment]

    @property
    def latent_dim(self) -> int:
        return self.bottleneck.latent_dim

    @property
    def codebooks(self) -> int:
        raise FasttokError("this codec gives continuous latents, so it has no codebooks")

    def forward(self, wave: Tensor) -> LatentOutput:  # type: ignore[override]
        audio, latents, penalty = self._reconstruct(wave)
        return LatentOutput(audio, latents, {"kl": penalty})

    def encode_with_concentration(self, wave: Any, sample_rate: int | None = None) -> Any:
        """`encode`'s latents, and their concentrations [..., frames] for `sample`."""
        self._sphere()
        both = self._encode(wave, sample_rate, self._with_concentration)
        if isinstance(both, list):
            return [x[:-1] for x in both], [x[-1] for x in both]
        return both[..., :-1, :], both[..., -1, :]

    def project(self, latents: Array, dim: int = -2) -> Tensor:
        """Put predicted latents back on the sphere. Zeros stay zeros, and gradients pass.

        `dim` is the axis of `latent_dim`. A Gaussian codec's latents come back as they are.
        """
        latents = as_tensor(latents, "latents")
        if not -latents.ndim <= dim < latents.ndim or latents.shape[dim] != self.latent_dim:
            raise FasttokError(
                f"latents have shape {list(latents.shape)}; axis {dim} must have "
                f"{self.latent_dim} values, or else name that axis with dim="
            )
        return self.bottleneck.project(latents, dim)

    def sample(self, latents: Array, concentration: Array) -> Tensor:
        """A fresh draw around each of [..., latent_dim, frames], from torch's generator."""
        means = checked_latents(latents, self.latent_dim)
        kappa = as_tensor(concentration, "concentration").to(means)
        if not (kappa.isfinite() & (kappa >= 0)).all():
            raise FasttokError("a concentration must be finite and not negative")
        return self._sphere().sample(means, kappa)[0].mT

    def encode_direction(self) -> Direction:
        b, steps = self.bottleneck, self.frame_tokens[0]
        layers, width = Chain(self.encoder, b.adapter, b.project_in), b.project_in.out_channels
        return Direction(
            layers,
            self.frame_size,
            1,
            torch.float32,
            steps * width,
            torch.float32,
            self.piece_frames,
        )

    def decode_direction(self) -> Direction:
        layers, steps = Chain(self.bottleneck.project_out, self.decoder), self.frame_tokens[0]
        return Direction(
            layers,
            steps,
            self.latent_dim,
            torch.float32,
            self.frame_size,
            torch.float32,
            self.piece_frames,
        )

    def codes_of(self, rows: Tensor) -> Tensor:
        means = latent_rows.means(self._parameter_rows(rows), self.bottleneck.kind, self.latent_dim)
        return torch.from_numpy(means).mT.contiguous().to(rows.device)

    def columns_of(self, codes: Array, batched: bool = True) -> Tensor:
        return checked_latents(codes, self.latent_dim, batched).detach()

    def rows_of(self, columns: Tensor) -> Tensor:
        """The last latent is repeated to fill an unfinished frame."""
        steps, length = self.frame_tokens[0], columns.shape[-2]
        columns = torch.cat([columns, *[columns[..., -1:, :]] * (-length % steps)], dim=-2)
        return columns.unflatten(-2, (-(-length // steps), steps)).flatten(-2)

    def _vocabulary(self) -> dict[str, Any]:
        kind = self.bottleneck.kind
        return {"latents": {"kind": kind, "dim": self.latent_dim, "rate": self.frame_rate}}

    def _codebook_tensors(self) -> list[Tensor]:
        return []

    def _sphere(self) -> SpherePosterior:
        if not isinstance(self.bottleneck, SpherePosterior):
            raise FasttokError(f"{self.bottleneck.kind} latents have no concentration")
        return self.bottleneck

    def _parameter_rows(self, rows: Tensor) -> latent_rows.Floats:
        """[..., frames, a frame's parameters] -> [..., latents, a latent's parameters]"""
        rows = rows.cpu()
        if not rows.isfinite().all():
            raise FasttokError(OVERFLOW)
        return rows.unflatten(-1, (self.frame_tokens[0], -1)).flatten(-3, -2).numpy()

    def _with_concentration(self, rows: Tensor) -> Tensor:
        kappa = torch.from_numpy(latent_rows.concentrations(self._parameter_rows(rows)))
        return torch.cat([self.codes_of(rows), kappa[None].to(rows.device)])
