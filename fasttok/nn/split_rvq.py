"""A codec's discrete bottleneck: residual quantizers side by side, as in Mimi."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fasttok.errors import FasttokError
from fasttok.nn.soft_rvq import SoftRVQ
from fasttok.nn.streaming import Chain, State, Stateful
from fasttok.nn.token_rows import to_columns, to_rows
from fasttok.ops.nearest import NORM_FLOOR


class AdaptedRVQ(SoftRVQ):
    """A branch with causal layers of its own, which `branch_input` runs."""

    def __init__(self, adapter: Chain, **options: Any) -> None:
        super().__init__(**options)
        self.adapter = adapter


class RawCosineVQ(SoftRVQ):
    """One codebook that is searched by angle, yet gives its entries at their own `lengths`."""

    def __init__(self, dim: int, size: int) -> None:
        super().__init__(dim=dim, codebook_size=size, num_quantizers=1, use_cosine_sim=True)
        self.lengths = nn.Parameter(torch.ones(size))

    def set_entries(self, entries: Tensor) -> None:
        """Take [codes, dim]. In float64, so that no processor rounds them differently."""
        lengths = entries.double().norm(dim=1).clamp(min=NORM_FLOOR)
        self.set_codebooks((entries / lengths[:, None])[None])
        self.lengths = nn.Parameter(lengths)
        self.float()

    def forward(self, x: Tensor, *args: Any, **options: Any) -> tuple[Tensor, ...]:
        quantized, indices, *rest = super().forward(x, *args, **options)
        return quantized * self.lengths[indices], indices, *rest

    def get_output_from_indices(self, indices: Tensor) -> Tensor:
        return super().get_output_from_indices(indices) * self.lengths[indices]


def branch_input(branch: nn.Module, x: Tensor, state: State | None = None) -> Tensor:
    return branch.adapter(x, state) if isinstance(branch, AdaptedRVQ) else x


class SplitRVQ(nn.ModuleDict):
    """Named branches that each quantize the same input. Their outputs add; their codes line up."""

    def columns(self) -> Iterator[tuple[int, SoftRVQ]]:
        """Each branch, after the column of its first codebook."""
        column = 0
        for branch in self.values():
            assert isinstance(branch, SoftRVQ)
            yield column, branch
            column += branch.num_quantizers

    @property
    def codebook_sizes(self) -> list[int]:
        return [size for _, branch in self.columns() for size in branch.codebook_sizes]

    @property
    def windows(self) -> list[int]:
        return [window for _, branch in self.columns() for window in branch.windows]

    @property
    def frame_steps(self) -> int:
        """A frame is the slowest codebook's window: this many of the encoder's steps."""
        return max(self.windows)

    @property
    def frame_tokens(self) -> list[int]:
        """Each codebook's tokens in a frame."""
        windows = self.windows
        longest, shortest = max(windows), min(windows)
        if any(longest % window or window % shortest for window in windows):
            raise FasttokError(
                f"the windows are {windows}; each must divide the longest and be a multiple of "
                "the shortest"
            )
        return [longest // window for window in windows]

    def forward(
        self, x: Tensor, freeze_codebook: bool = False, state: State | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """[B, T, dim] -> quantized [B, T, dim], codes [B, T, codebooks], losses [codebooks]."""
        options = {"freeze_codebook": True} if freeze_codebook and self.training else {}
        results = (q(branch_input(q, x, state), **options) for q in self.values())
        quantized, codes, losses = zip(*results, strict=True)
        return torch.stack(quantized).sum(0), torch.cat(codes, dim=-1), torch.cat(losses, dim=-1)

    def dequantize(self, codes: Tensor) -> Tensor:
        """[B, T, codebooks] -> [B, T, dim]"""
        parts = [
            branch.get_output_from_indices(codes[..., first : first + branch.num_quantizers])
            for first, branch in self.columns()
        ]
        return torch.stack(parts).sum(0)


class Quantize(Stateful):
    """A quantizer as the last layer of an encoder: [B, T, dim] -> rows [B, frames, tokens]."""

    def __init__(self, quantizer: SplitRVQ) -> None:
        super().__init__()
        self.quantizer = quantizer

    def forward(self, x: Tensor, state: State | None = None) -> Tensor:
        q = self.quantizer
        return to_rows(q(x, freeze_codebook=True, state=state)[1], q.frame_tokens, q.frame_steps)


class Dequantize(nn.Module):
    """A quantizer as the first layer of a decoder. A code of -1 adds nothing."""

    def __init__(self, quantizer: SplitRVQ) -> None:
        super().__init__()
        self.quantizer = quantizer

    def forward(self, rows: Tensor) -> Tensor:
        q = self.quantizer
        return q.dequantize(to_columns(rows, q.frame_tokens, q.frame_steps).long())
