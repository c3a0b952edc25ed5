"""Pre-norm Transformers: a causal one with rotary positions, and one that sees a whole clip."""

import math
from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import nn

from fasttok.nn.streaming import Chain, Residual, State, Stateful


class LayerScale(nn.Module):
    def __init__(self, dim: int, initial: float) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.full((dim,), initial))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.scale


class _Heads(nn.Module):
    def __init__(self, dim: int, heads: int, head_dim: int) -> None:
        super().__init__()
        self.heads, self.head_dim = heads, head_dim
        self.query = nn.Linear(dim, heads * head_dim, bias=False)
        self.key = nn.Linear(dim, heads * head_dim, bias=False)
        self.value = nn.Linear(dim, heads * head_dim, bias=False)

    def _project(self, x: torch.Tensor) -> list[torch.Tensor]:
        """Queries, keys and values: [B, heads, T, head_dim] each."""
        return [
            project(x).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        ]


class FullAttention(_Heads):
    """Each row attends to all rows, and knows no positions. Has no output projection."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self._project(x)
        return nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class Attention(_Heads, Stateful):
    """Each row attends to the last `window` rows, itself included. Has no output projection."""

    def __init__(self, dim: int, heads: int, head_dim: int, window: int, rope_base: float) -> None:
        super().__init__(dim, heads, head_dim)
        self.window, self.rope_base = window, rope_base

    def turns(self, device: torch.device) -> torch.Tensor:
        """Whole turns per row of each rotated pair: float32 [head_dim / 2]."""
        exponents = torch.arange(0, self.head_dim, 2, dtype=torch.float64, device=device)
        return (self.rope_base ** (-exponents / self.head_dim) / math.tau).float()

    def forward(self, x: torch.Tensor, state: State | None = None) -> torch.Tensor:
        q, k, v = self._project(x)
        start, old_k, old_v = (state or {}).get(self, (0, k[:, :, :0], v[:, :, :0]))
        end = start + x.shape[1]
        positions = torch.arange(start - old_k.shape[2], end, device=x.device)
        new = positions[old_k.shape[2] :, None]

        # In float64, since float32 angles are off by a hundredth of a radian after an hour.
        angles = math.tau * new.double() * self.turns(x.device).double()
        cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
        q, k = (
            torch.cat([a * cos - b * sin, b * cos + a * sin], dim=3)
            for a, b in (q.chunk(2, dim=3), k.chunk(2, dim=3))
        )

        k, v = torch.cat([old_k, k], dim=2), torch.cat([old_v, v], dim=2)
        if state is not None:
            state[self] = (end, k[:, :, -self.window :], v[:, :, -self.window :])
        visible = (positions <= new) & (positions > new - self.window)
        return (
            nn.functional.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2).flatten(2)
        )


def transformer(
    dim: int,
    layers: int,
    heads: int,
    hidden: int,
    window: int,
    *,
    head_dim: int | None = None,
    rope_base: float = 10_000.0,
    epsilon: float = 1e-5,
    layer_scale: float = 0.01,
) -> Chain:
    """[B, T, dim] -> [B, T, dim], with no final norm."""
    head_dim = head_dim or dim // heads

    def layer() -> Chain:
        attend = Attention(dim, heads, head_dim, window, rope_base)
        return _layer(attend, hidden, lambda: nn.LayerNorm(dim, epsilon), nn.GELU(), layer_scale)

    return Chain(*(layer() for _ in range(layers)))


def full_transformer(
    dim: int, layers: int, heads: int, hidden: int, *, head_dim: int, epsilon: float
) -> Chain:
    """Not causal, with RMS norms and SiLU. [B, T, dim] -> [B, T, dim], with no final norm."""

    def layer() -> Chain:
        attend = FullAttention(dim, heads, head_dim)
        return _layer(attend, hidden, lambda: nn.RMSNorm(dim, epsilon), nn.SiLU())

    return Chain(*(layer() for _ in range(layers)))


def _layer(
    attend: _Heads,
    hidden: int,
    norm: Callable[[], nn.Module],
    activation: nn.Module,
    layer_scale: float | None = None,
) -> Chain:
    dim, width = attend.query.in_features, attend.query.out_features
    attention = OrderedDict(norm=norm(), attend=attend, out=nn.Linear(width, dim, bias=False))
    mlp = OrderedDict(
        norm=norm(),
        up=nn.Linear(dim, hidden, bias=False),
        activation=activation,
        down=nn.Linear(hidden, dim, bias=False),
    )
    if layer_scale is not None:
        attention["gain"], mlp["gain"] = LayerScale(dim, layer_scale), LayerScale(dim, layer_scale)
    return Chain(OrderedDict(attention=Residual(attention), mlp=Residual(mlp)))
