"""A codec's bottleneck of one FSQ."""

from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from fasttok.nn.fsq import FSQ
from fasttok.nn.soft_rvq import SoftRVQ
from fasttok.nn.split_rvq import SplitRVQ
from fasttok.nn.streaming import State
from fasttok.ops.fsq import fsq_bound


class Bound(nn.Module):
    """FSQ's squashing by itself, for a model that applies it once more before its FSQ."""

    def __init__(self, levels: Sequence[int]) -> None:
        super().__init__()
        self.levels = tuple(levels)

    def forward(self, x: Tensor) -> Tensor:
        return fsq_bound(x, self.levels)


class FSQBottleneck(SplitRVQ):
    """Stands where residual quantizers do: one stream, with no codebook to learn and no loss."""

    grid: FSQ

    def __init__(self, grid: FSQ) -> None:
        super().__init__({"grid": grid})

    def columns(self) -> Iterator[tuple[int, SoftRVQ]]:
        return iter(())

    @property
    def codebook_sizes(self) -> list[int]:
        return [self.grid.codebook_size]

    @property
    def windows(self) -> list[int]:
        return [1]

    def forward(
        self, x: Tensor, freeze_codebook: bool = False, state: State | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        quantized, indices = self.grid(x)
        return quantized, indices[..., None].long(), x.new_zeros(1)

    def dequantize(self, codes: Tensor) -> Tensor:
        return self.grid.indices_to_codes(codes[..., 0])
