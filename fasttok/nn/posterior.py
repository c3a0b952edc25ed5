"""Continuous bottlenecks: SphereVAE's, and the Gaussian baselines of its paper."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, softplus

from fasttok import ops
from fasttok.nn.conv import CausalConv
from fasttok.nn.streaming import Chain

SIGMA_SPREAD = 0.5 / 0.8  # of the sigma-VAE's noise scales


class Posterior(nn.Module, ABC):
    """[B, T, dim] -> a distribution over each row's latent -> [B, T / stride, dim].

    A row of parameters is `latent_dim` values of the mean, then those of the spread. `taps` are
    those of the convs into and out of the latents; with one tap they are linear maps.
    """

    kind: ClassVar[str]

    def __init__(
        self,
        dim: int,
        latent_dim: int,
        adapter: Chain | None = None,
        taps: tuple[int, int] = (1, 1),
        stride: int = 1,
        frame_latents: int = 1,
    ) -> None:
        super().__init__()
        self.latent_dim, self.adapter = latent_dim, adapter or Chain()
        self.project_in = CausalConv(dim, latent_dim + self.spread_values(), taps[0])
        self.project_out = CausalConv(latent_dim, dim, taps[1], stride)
        self.frame_tokens = [frame_latents]

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The decoder's input, the latents, and the mean penalty. Only training draws samples."""
        parameters = self.project_in(self.adapter(x)).float()
        mean, spread = parameters[..., : self.latent_dim], parameters[..., self.latent_dim :]
        draw, penalty = self.draw(mean, spread)
        latents = draw if self.training else self.project(mean)
        return self.project_out(latents.to(x.dtype)), latents, penalty.mean()

    def project(self, latents: Tensor, dim: int = -1) -> Tensor:
        """The nearest points that can be latents."""
        return latents

    @abstractmethod
    def spread_values(self) -> int: ...

    @abstractmethod
    def draw(self, mean: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
        """Reparameterised samples, and each row's penalty."""

    @torch.no_grad()
    def set_noise(self, noise: float) -> None:
        """Start every row with noise of about this share of a unit-variance mean."""
        assert self.project_in.bias is not None
        self.project_in.weight[self.latent_dim :] = 0
        self.project_in.bias[self.latent_dim :] = self._spread_at(noise)

    def _spread_at(self, noise: float) -> float:
        return 0.0


class SpherePosterior(Posterior):
    """Power Spherical, at a radius of sqrt(latent_dim). Its penalty is the KL to uniform."""

    kind = "sphere"

    def project(self, latents: Tensor, dim: int = -1) -> Tensor:
        unit = normalize(latents.to(torch.promote_types(latents.dtype, torch.float32)), dim=dim)
        return (unit * math.sqrt(self.latent_dim)).to(latents.dtype)

    def spread_values(self) -> int:
        return 1

    def draw(self, mean: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
        return self.sample(mean, softplus(spread[..., 0]) + 1)

    def sample(self, mean: Tensor, concentration: Tensor) -> tuple[Tensor, Tensor]:
        unit, kl = ops.power_spherical_sample(mean, concentration)
        return unit * math.sqrt(self.latent_dim), kl

    def _spread_at(self, noise: float) -> float:
        return 2 * (self.latent_dim - 1) / noise**2  # tan^2 of a draw's angle is 2 (d - 1) / kappa


class GaussianPosterior(Posterior):
    """The spread is the log variance. The penalty is the KL to the standard normal law."""

    kind = "gaussian"

    def spread_values(self) -> int:
        return self.latent_dim

    def draw(self, mean: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
        kl = (mean.square() + spread.expm1() - spread).sum(-1) / 2
        return mean + (spread / 2).exp() * torch.randn_like(mean), kl

    def _spread_at(self, noise: float) -> float:
        return 2 * math.log(noise)


class SigmaPosterior(Posterior):
    """Each example draws one scale for its noise. The penalty is the mean squared mean."""

    kind = "sigma"

    def spread_values(self) -> int:
        return 0

    def draw(self, mean: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
        scale = SIGMA_SPREAD * torch.randn_like(mean[:, :1, :1])
        return mean + scale * torch.randn_like(mean), mean.square().mean(-1)


POSTERIORS: dict[str, type[Posterior]] = {
    "sphere": SpherePosterior,
    "gaussian": GaussianPosterior,
    "sigma": SigmaPosterior,
}
