"""Finite scalar quantization as a module."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fasttok import ops
from fasttok.errors import FasttokError
from fasttok.nn.assignment import Assignment, GridAssignment, Tap
from fasttok.nn.drop_in import (
    apply_projection,
    as_sequences,
    project_frames,
    projection,
    refuse_unsupported,
    require_counts,
)
from fasttok.ops.dispatch import require_positive
from fasttok.ops.fsq import check_levels

SWITCHED_OFF = {
    "bound_hard_clamp": False,
    "force_quantization_f32": True,
    "noise_dropout": 0,
    "orthogonal_rotation": False,
    "return_indices": True,
    "scale": None,
}


class FSQ(nn.Module):
    """A drop-in for vector-quantize-pytorch's `FSQ`.

    `temperature`, of the soft assignment, is in squared steps between levels. A dimension with two
    levels takes the values -1 and 1, with or without `preserve_symmetry`.
    """

    def __init__(
        self,
        levels: Sequence[int],
        dim: int | None = None,
        num_codebooks: int = 1,
        keep_num_codebooks_dim: bool | None = None,
        *,
        channel_first: bool = False,
        projection_has_bias: bool = True,
        preserve_symmetry: bool = False,
        temperature: float = 0.1,
        **unsupported: Any,
    ) -> None:
        super().__init__()
        refuse_unsupported("FSQ", unsupported, SWITCHED_OFF)
        check_levels(levels)
        require_positive("temperature", temperature)
        width = len(levels) * num_codebooks
        self.dim = width if dim is None else dim
        require_counts(num_codebooks=num_codebooks, dim=self.dim)
        if num_codebooks > 1 and keep_num_codebooks_dim is False:
            raise FasttokError("several codebooks need keep_num_codebooks_dim=True")
        self.levels, self.num_codebooks = tuple(levels), num_codebooks
        self.num_quantizers = num_codebooks  # its streams, as SoftRVQ names them
        self.codebook_dim, self.codebook_size = len(levels), math.prod(levels)
        self.keep_num_codebooks_dim = bool(keep_num_codebooks_dim) or num_codebooks > 1
        self.channel_first, self.preserve_symmetry = channel_first, preserve_symmetry
        self.temperature = temperature
        self.project_in = projection(self.dim, width, projection_has_bias)
        self.project_out = projection(width, self.dim, projection_has_bias)
        self.tap: Tap | None = None

    def forward(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`x [B, T, dim]` -> quantized `[B, T, dim]`, indices `[B, T]` or `[B, T, codebooks]`.

        Where `mask [B, T]` is false, outputs are zero and indices -1. An input of four or more
        dimensions has its channels second, as an image does.
        """
        frames, codes, indices = self._quantize(x, mask)
        if self.tap:
            self.tap.assignments = self._assignments(frames, indices)[: self.tap.depth]
        quantized = apply_projection(self.project_out, codes.flatten(-2).to(x.dtype))
        if mask is not None:
            quantized = quantized.where(mask[..., None], 0)
        if self._channels_second(x.ndim):
            quantized = quantized.movedim(-1, 1)
        return quantized, indices if self.keep_num_codebooks_dim else indices[..., 0]

    def assign(self, x: Tensor, mask: Tensor | None = None) -> list[Assignment]:
        """Each codebook's soft assignment of `x`, with gradients."""
        frames, _, indices = self._quantize(x, mask)
        return self._assignments(frames, indices)

    def indices_to_codes(self, indices: Tensor) -> Tensor:
        """The quantized output that goes with these indices."""
        codes = ops.fsq_codes(indices, self.levels, self.preserve_symmetry)
        if self.keep_num_codebooks_dim:
            if indices.shape[-1:] != (self.num_codebooks,):
                raise FasttokError(
                    f"expected indices [..., {self.num_codebooks}], got {list(indices.shape)}"
                )
            codes = codes.flatten(-2)
        codes = apply_projection(self.project_out, codes)
        return codes.movedim(-1, 1) if self._channels_second(codes.ndim) else codes

    def _channels_second(self, ndim: int) -> bool:
        return self.channel_first or ndim >= 4

    def _quantize(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        x = x.movedim(1, -1) if self._channels_second(x.ndim) else x
        frames = project_frames(self.project_in, x, self.dim, mask)
        frames = frames.unflatten(-1, (self.num_codebooks, self.codebook_dim))
        codes, indices = ops.fsq(frames, self.levels, self.preserve_symmetry)
        return frames, codes, indices if mask is None else indices.where(mask[..., None], -1)

    def _assignments(self, frames: Tensor, indices: Tensor) -> list[Assignment]:
        options = self.levels, self.preserve_symmetry, self.temperature
        pairs = zip(frames.unbind(-2), as_sequences(indices).unbind(-1), strict=True)
        return [GridAssignment(as_sequences(x), i.to(torch.int64), *options) for x, i in pairs]
