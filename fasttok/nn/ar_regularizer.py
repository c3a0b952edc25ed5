"""The autoregressive regulariser of ARDDS (arXiv 2609.04237)."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fasttok.errors import FasttokError
from fasttok.nn.assignment import Assignment, Tap
from fasttok.nn.drop_in import require_counts
from fasttok.nn.fsq import FSQ
from fasttok.nn.soft_rvq import SoftRVQ
from fasttok.nn.transformer import transformer

MAX_FSQ_CLASSES = 4096  # a larger FSQ index is predicted in parts


class ARRegularizer(nn.Module):
    """A causal model that reads a quantizer's soft assignments and predicts its next tokens.

    Once it is built, each call of the quantizer leaves it the assignments, and calling it gives
    their loss. Its parameters are its own: give them to the optimiser. `quantizer.tap = None`
    detaches it.

    Args:
        streams: how many of the first codebooks it watches.
        model: "transformer" or "gru", of `layers` layers, `dim` wide.
        heads, context: the Transformer's attention heads, and the tokens that a layer sees.
        soft_targets: the gradient also reaches the soft assignment of the token that is predicted,
            and moves it toward the codes that the model expects. The loss's value is the same.
    """

    def __init__(
        self,
        quantizer: SoftRVQ | FSQ,
        *,
        streams: int = 1,
        model: Literal["transformer", "gru"] = "transformer",
        dim: int = 512,
        layers: int = 4,
        heads: int = 8,
        context: int = 1024,
        soft_targets: bool = False,
    ) -> None:
        super().__init__()
        require_counts(streams=streams, dim=dim, layers=layers, heads=heads, context=context)
        if isinstance(quantizer, SoftRVQ):
            rows, windows = quantizer.codebook_sizes, quantizer.windows
            parts = [[size] for size in rows]
        elif isinstance(quantizer, FSQ):
            if soft_targets:
                raise FasttokError("soft_targets needs a SoftRVQ; leave it off for an FSQ")
            count = quantizer.num_codebooks
            rows, windows = (sum(quantizer.levels),) * count, (1,) * count
            parts = [_index_parts(quantizer.levels)] * count
        else:
            raise FasttokError(f"expected a SoftRVQ or an FSQ, not {type(quantizer).__name__}")
        if streams > len(rows):
            raise FasttokError(f"streams is {streams}, but the quantizer has {len(rows)}")

        self.model: nn.Module
        if model == "gru":
            self.model = nn.GRU(dim, dim, layers, batch_first=True)
        elif model != "transformer":
            raise FasttokError(f"model must be 'transformer' or 'gru', not {model!r}")
        elif dim % (2 * heads):
            raise FasttokError(f"dim ({dim}) must be a multiple of twice the heads ({heads})")
        else:
            self.model = transformer(dim, layers, heads, 4 * dim, context, layer_scale=1.0)
        self.parts, self.soft_targets = parts[:streams], soft_targets
        # Streams of one rate share a sequence. Mixing rates would show the model its own target.
        self.groups = [
            [stream for stream in range(streams) if windows[stream] == window]
            for window in sorted(set(windows[:streams]))
        ]
        self.tables = nn.ParameterList(torch.randn(size, dim) for size in rows[:streams])
        self.norm = nn.LayerNorm(dim)
        self.heads = nn.ModuleList(nn.Linear(dim, sum(sizes)) for sizes in self.parts)
        self.tap = quantizer.tap = quantizer.tap or Tap(streams)
        self.tap.depth = max(self.tap.depth, streams)

    def forward(self, assignments: Sequence[Assignment] | None = None) -> Tensor:
        """The mean cross-entropy of the next token, in nats, over the watched streams' real frames.

        Takes the assignments of the quantizer's last call, once, unless it is given others.
        """
        if assignments is None:
            assignments, self.tap.assignments = self.tap.assignments, []
        if len(assignments) < len(self.tables):
            raise FasttokError(
                "the regulariser has no assignments: call the quantizer before each call of it"
            )
        losses, counts = [], []
        for group in self.groups:
            weights = {s: assignments[s].weights() for s in group if self.soft_targets}
            inputs = [self._input(s, assignments[s], weights.get(s)) for s in group]
            # The last frame predicts nothing, but keeps a one-frame sequence from being empty.
            hidden = self.model(torch.stack(inputs).sum(0))
            hidden = self.norm((hidden[0] if isinstance(hidden, tuple) else hidden)[:, :-1])
            for stream in group:
                indices = assignments[stream].indices
                scored = ((indices[:, :-1] >= 0) & (indices[:, 1:] >= 0)).flatten()
                target = indices[:, 1:].flatten()
                logits = self.heads[stream](hidden).flatten(0, 1).float()
                for part in logits.split(self.parts[stream], dim=1):
                    digit = (target % part.shape[1]).where(scored, -1)
                    losses.append(cross_entropy(part, digit, ignore_index=-1, reduction="sum"))
                    target = target // part.shape[1]
                if self.soft_targets:
                    cost = _expected_cost(weights[stream][:, 1:].flatten(0, 1), logits)
                    losses.append((cost - cost.detach()).where(scored, 0).sum())
                counts.append(scored.sum())
        return torch.stack(losses).sum() / torch.stack(counts).sum().clamp(min=1)

    def _input(self, stream: int, assignment: Assignment, weights: Tensor | None) -> Tensor:
        table = self.tables[stream]
        embedded = assignment.embed(table) if weights is None else weights.to(table) @ table
        return embedded.to(table.dtype).where(assignment.indices[..., None] >= 0, 0)


def _expected_cost(weights: Tensor, logits: Tensor) -> Tensor:
    """Of each frame's token, in nats, with a gradient for the weights alone.

    No code costs more than a blind guess would. Rare codes would otherwise grow rarer, and die.
    """
    costs = -logits.detach().log_softmax(1)
    return (weights.float() * costs.clamp(max=math.log(logits.shape[1]))).sum(1)


def _index_parts(levels: Sequence[int]) -> list[int]:
    """The class counts of runs of dimensions, the least significant first."""
    parts = [1]
    for size in levels:
        if parts[-1] * size > MAX_FSQ_CLASSES:
            parts.append(1)
        parts[-1] *= size
    return parts
