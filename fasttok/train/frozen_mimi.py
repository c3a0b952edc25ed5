"""A pretrained Mimi, between whose frozen halves a new bottleneck learns.

Mimi's decoder does not read its encoder's output space, so the target of such a bottleneck is
what all of Mimi's codebooks give the decoder.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, mse_loss

from fasttok.codecs import mimi
from fasttok.codecs.checkpoint import Checkpoint
from fasttok.codecs.inputs import padded_frames
from fasttok.engine import backends
from fasttok.engine.runner import Direction, Runner
from fasttok.nn.soft_rvq import SoftRVQ
from fasttok.nn.split_rvq import Quantize
from fasttok.nn.streaming import Chain
from fasttok.train.objective import recipe_error
from fasttok.train.store import Batch, Features


class FrozenMimi:
    """Not a module, so its weights are in no checkpoint and no DDP bucket."""

    def __init__(self, name: str, device: torch.device) -> None:
        checkpoint = Checkpoint(name)
        if (family := checkpoint.config.get("model_type")) != "mimi":
            raise checkpoint.config_error("model_type", family, "model.pretrained must be a Mimi")
        c = self.config = mimi.MimiConfig.of(checkpoint.config, checkpoint.config_error)
        projected = c.vector_quantization_hidden_dimension < c.hidden_size
        if c.num_semantic_quantizers != 1 or c.num_quantizers < 2 or not projected:
            remedy = "it needs projections, one semantic codebook and some acoustic ones"
            raise recipe_error("pretrained", name, remedy)
        self.codec = mimi.load(checkpoint, c.num_quantizers).to(device).eval().requires_grad_(False)
        self.semantic, self.acoustic = (branch for _, branch in self.codec.bottleneck.columns())

    def targets(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        """The decoder's input from every codebook, and the semantic one's part of it."""
        semantic = branch_output(self.semantic, codes[..., :1])
        return semantic + branch_output(self.acoustic, codes[..., 1:]), semantic

    def features(self, frame_steps: int) -> Features:
        """For each frame, the quantizer's input and all its codes."""
        return self._features("latents", len(self.codec.encoder), frame_steps, lambda x: x)

    def features_before_downsampling(self) -> Features:
        """For each frame, the Transformer's two rows end to end, and all the codes."""
        return self._features("rows", -1, 1, Tensor.half)

    def _features(
        self, kind: str, cut: int, frame_steps: int, stored: Callable[[Tensor], Tensor]
    ) -> Features:
        codec, dim, rows = self.codec, self.config.hidden_size, 2 if cut == -1 else 1
        first, rest = list(codec.encoder)[:cut], list(codec.encoder)[cut:]

        @cache
        def runners() -> list[Runner]:
            quantize = Chain(*rest, Quantize(codec.bottleneck))
            directions = [
                Direction(
                    Chain(*first), codec.frame_size, 1, torch.float32, rows * dim, torch.float32
                ),
                Direction(quantize, rows, dim, torch.float32, codec.codebooks, torch.int32),
            ]
            return [backends.new_runner(d, codec.backend, "exact") for d in directions]

        def compute(wave: Tensor) -> Batch:
            encoder, quantizer = runners()
            (latents,) = encoder.run_clips([padded_frames(wave, codec.frame_size)])
            return {"latents": stored(latents), "codes": quantizer.run_clips([latents])[0]}

        name = f"{kind}-" + codec.describe()["weights"].removeprefix("sha256:")[:16]
        return Features(name, codec.sample_rate, codec.frame_rate, frame_steps, compute)


@torch.no_grad()
def branch_output(branch: SoftRVQ, codes: Tensor) -> Tensor:
    """`get_output_from_indices` in one gather, in place of three passes a codebook."""
    offsets = torch.arange(codes.shape[-1], device=codes.device) * branch.codebook_size
    sums = embedding_bag(codes.flatten(0, 1) + offsets, branch.codebooks.flatten(0, 1), mode="sum")
    return branch.project_out(sums).float().unflatten(0, codes.shape[:2])


def relative_error(output: Tensor, target: Tensor) -> Tensor:
    return mse_loss(output.float(), target) / target.flatten(0, 1).var(0).mean().clamp(min=1e-12)
