"""Statistics that keep codebooks up to date, pooled over all ranks.

Every rank makes the same collective calls whatever frames it holds, and nothing is read back from
the device. Frames are `[frames, dim]`; `valid` marks the ones that count.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import normalize, pad

from fasttok import ops

GAP_SAMPLE = 256  # frames a step that estimate the mean gap, to within about 6%


class Ranks:
    """The default process group, or this process alone."""

    def __init__(self, synchronise: bool) -> None:
        self.count = 1
        if synchronise and dist.is_available() and dist.is_initialized():
            self.count = dist.get_world_size()
        self.own = dist.get_rank() if self.count > 1 else 0

    def sum(self, values: Tensor) -> Tensor:
        """In place."""
        if self.count > 1:
            dist.all_reduce(values)
        return values


def add_by_code(totals: Tensor, frames: Tensor, indices: Tensor) -> None:
    """Add each frame to its row of `totals [codes + 1, dim + 1]`, and one to that row's last
    column. The last row takes the frames whose index is -1."""
    totals.index_add_(0, indices % len(totals), pad(frames.to(totals.dtype), (0, 1), value=1))


def _pick(frames: Tensor, valid: Tensor, positions: Tensor) -> Tensor:
    """The valid frames at these positions, counted among the valid ones; zeros for any outside."""
    if not len(frames):
        return frames.new_zeros(len(positions), frames.shape[1])
    rows = torch.searchsorted(valid.cumsum(0), positions + 1)
    inside = (positions >= 0) & (rows < len(frames))
    return frames[rows.clamp(max=len(frames) - 1)].where(inside[:, None], 0)


def draw_frames(
    frames: Tensor, valid: Tensor, wanted: Tensor, ranks: Ranks
) -> tuple[Tensor, Tensor]:
    """A frame for each code that is `wanted`, evenly spread over all ranks' from a random start.

    Also marks the wanted codes that got a frame of their own, where there are too few to go round.
    """
    shared = frames.new_zeros(ranks.count + 1, dtype=torch.int64)
    shared[ranks.own] = valid.sum()
    shared[-1] = torch.randint(1 << 40, (), device=frames.device)
    counts, start = ranks.sum(shared)[:-1], shared[-1]
    total, turn = counts.sum(), wanted.cumsum(0) - 1
    spacing = (total // wanted.sum().clamp(min=1)).clamp(min=1)
    positions = (start + turn * spacing) % total.clamp(min=1) - counts[: ranks.own].sum()
    return ranks.sum(_pick(frames, valid, positions)), wanted & (turn < total)


def kmeans(
    frames: Tensor,
    valid: Tensor,
    size: int,
    iterations: int,
    cosine: bool,
    prior: float,
    ranks: Ranks,
) -> Tensor:
    """Each code ends as if `prior` more of its frames lay at the mean of all.

    In many dimensions, a code that sits on a single frame is too far from any other to be chosen.
    """
    means, _ = draw_frames(frames, valid, valid.new_ones(size), ranks)
    for _ in range(iterations):
        totals = means.new_zeros(size + 1, means.shape[1] + 1)
        add_by_code(totals, frames, ops.nearest_code(frames, means).indices.where(valid, -1))
        sums, counts = ranks.sum(totals)[:size].split(means.shape[1], dim=1)
        moved = normalize(sums, dim=1) if cosine else sums / counts.clamp(min=1)
        means = moved.where(counts > 0, means)
    if not prior:
        return means
    centre = sums.sum(0) / counts.sum().clamp(min=1)
    means = means.lerp(centre, prior / (counts.clamp(min=1) + prior))
    return normalize(means, dim=1) if cosine else means


def mean_gap(frames: Tensor, valid: Tensor, codebook: Tensor, ranks: Ranks) -> Tensor:
    """How much further the second-nearest code is than the nearest, in squared distance.

    NaN if there is no valid frame, or no second code.
    """
    count = valid.sum()
    positions = torch.arange(GAP_SAMPLE, device=frames.device) * count // GAP_SAMPLE
    # In float64, which autocast leaves alone and in which equal codes tie.
    sample, codebook = _pick(frames, valid, positions).double(), codebook.double()
    scores = 2 * sample @ codebook.T - codebook.square().sum(1)
    behind = scores.amax(1, keepdim=True) - scores
    distinct = behind > 1e-12 * scores.abs()
    gap = behind.where(distinct, torch.inf).amin(1).nan_to_num(posinf=torch.nan).mean()
    weight = count.where(gap.isfinite(), 0)
    total, weight = ranks.sum(torch.stack([gap.nan_to_num() * weight, weight.double()])).unbind()
    return (total / weight).float()
