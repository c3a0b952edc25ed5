"""w2v-BERT's attention, whose keys carry their distance from the query (Shaw et al., 2018)."""

from typing import Any

import torch
from torch import Tensor, nn

BLOCK = 192  # queries at a time; PyTorch's CPU kernel is slower on fewer


class RelativeAttention(nn.Module):
    """Takes the place and the weights of transformers' layer, for clips with no mask.

    That one looks up a vector for every pair of rows, which is 1 GB for 40 s. This scores each
    query against each distance once.
    """

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.linear_q, self.linear_k = original.linear_q, original.linear_k
        self.linear_v, self.linear_out = original.linear_v, original.linear_out
        self.distance_embedding = original.distance_embedding
        self.heads, self.farthest_back = original.num_heads, original.left_max_position_embeddings

    def forward(self, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
        q, k, v = (
            project(hidden_states).unflatten(2, (self.heads, -1)).transpose(1, 2).contiguous()
            for project in (self.linear_q, self.linear_k, self.linear_v)
        )  # [B, heads, T, head_dim]
        scores = q @ (self.distance_embedding.weight.T * q.shape[3] ** -0.5)
        blocks, first = [], 0
        for queries in q.tensor_split(max(q.shape[2] // BLOCK, 1), dim=2):
            end = first + queries.shape[2]
            bias = self._bias(scores[:, :, first:end], first, k.shape[2])
            blocks.append(
                nn.functional.scaled_dot_product_attention(queries, k, v, bias).transpose(1, 2)
            )
            first = end
        return self.linear_out(torch.cat(blocks, dim=1).flatten(2)), None

    def _bias(self, scores: Tensor, first: int, keys: int) -> Tensor:
        """[B, heads, queries from `first` on, distances] -> [B, heads, queries, keys]"""
        *shape, distances = scores.shape
        before = max(first + shape[2] - 1 - self.farthest_back, 0)
        after = max(keys - first + self.farthest_back - distances, 0)
        ends = scores[..., :1].expand(*shape, before), scores[..., -1:].expand(*shape, after)
        wide = torch.cat([ends[0], scores, ends[1]], dim=3)
        # Each query's keys start one distance earlier than those of the query before.
        strides = (*wide.stride()[:2], wide.shape[3] - 1, 1)
        bias = wide.as_strided((*shape, keys), strides, before + self.farthest_back - first)
        return bias if bias.is_cpu else bias.clone(memory_format=torch.contiguous_format)  # aligned
