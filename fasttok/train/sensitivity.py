"""Which directions of a frozen decoder's input can be heard."""

import torch
from torch import Tensor, nn

from fasttok.nn.mel import LogMel, spectrum

SEGMENTS, FRAMES, PROBES = 24, 20, 3  # 1,440 gradients for about 130 directions that matter
FLOOR = 0.01  # of the mean mel magnitude, below which a change is taken as masked
SHRINKAGE = 0.05  # of the mean sensitivity, which every direction keeps


def audible_weighting(decoder: nn.Module, inputs: Tensor, sample_rate: int) -> Tensor:
    """W [dim, dim], such that |error @ W|^2 follows the change in the decoded log-mel spectrum.

    W @ W is the Gauss-Newton matrix around `inputs [B, T, dim]`, from random projections of the
    spectrum. A loss with it costs one product, where running the decoder would take hours.
    """
    mel, rows = LogMel(sample_rate, 1024, 64).to(inputs.device), []
    for part in inputs[:: max(len(inputs) // SEGMENTS, 1), :FRAMES][:SEGMENTS].split(2):
        with torch.enable_grad():
            x = part.detach().requires_grad_()
            bands = mel.filters @ spectrum(decoder(x)[..., 0], mel.window).abs()
            heard = (bands + FLOOR * bands.detach().mean((1, 2), keepdim=True) + 1e-12).log()
            for _ in range(PROBES):
                rows += torch.autograd.grad(heard, x, torch.randn_like(heard), retain_graph=True)
    slopes = torch.cat(rows).flatten(0, 1).double()
    slopes /= slopes.norm(dim=1, keepdim=True).sqrt().clamp(min=1e-12)  # or a few frames rule
    energy, axes = torch.linalg.eigh(slopes.T @ slopes)
    return (axes * (energy / energy.mean() + SHRINKAGE).sqrt() @ axes.T).float()
