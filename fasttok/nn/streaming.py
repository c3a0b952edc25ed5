"""Containers of layers on [batch, time, channels]. Causal layers can carry a stream's past."""

from typing import Any

import torch
from torch import nn

# What each layer remembers of one stream. An empty dict starts a stream; None keeps nothing.
State = dict[nn.Module, Any]


class Stateful(nn.Module):
    """Marks a layer whose `forward` takes the state as its second argument."""


def _call(layer: nn.Module, x: torch.Tensor, state: State | None) -> torch.Tensor:
    return layer(x, state) if isinstance(layer, Stateful) else layer(x)


class Chain(nn.Sequential, Stateful):
    def forward(self, x: torch.Tensor, state: State | None = None) -> torch.Tensor:
        for layer in self:
            x = _call(layer, x, state)
        return x


class Residual(Chain):
    def forward(self, x: torch.Tensor, state: State | None = None) -> torch.Tensor:
        return x + super().forward(x, state)


class Sum(nn.Sequential, Stateful):
    """Branches that each take the input. Their outputs add."""

    def forward(self, x: torch.Tensor, state: State | None = None) -> torch.Tensor:
        first, *others = (_call(branch, x, state) for branch in self)
        return sum(others, first)


class Concat(nn.Sequential, Stateful):
    """Branches that each take the input. Their outputs' channels lie side by side."""

    def forward(self, x: torch.Tensor, state: State | None = None) -> torch.Tensor:
        return torch.cat([_call(branch, x, state) for branch in self], dim=2)
