"""The codebooks of a residual quantizer, and how they learn."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fasttok.errors import FasttokError
from fasttok.nn.codebook_statistics import Ranks, add_by_code, draw_frames, kmeans, mean_gap
from fasttok.ops.snapshot import snapshot

GAP_DECAY = 0.9
# vector-quantize-pytorch's names for each layer's state.
FOREIGN_NAMES = {"codebooks": "embed", "cluster_size": "cluster_size", "code_sums": "embed_avg"}


class Codebooks(nn.Module):
    """Stacked codebooks. One smaller than the largest leaves its last rows unused."""

    codebooks: Tensor  # [layers, codes, dim]
    cluster_size: Tensor  # [layers, codes]: running count of each code's frames
    code_sums: Tensor  # [layers, codes, dim]: running sum of those frames
    distance_scale: Tensor  # [layers]: running mean gap to the second code; 0 until measured
    started: Tensor  # false while the k-means start is still to come

    def __init__(
        self,
        sizes: Sequence[int],
        dim: int,
        *,
        cosine: bool,
        learnable: bool,
        ema: bool,
        decay: float,
        eps: float,
        kmeans_iters: int | None,
        kmeans_prior: float,
        dead_ratio: float,
        reset_ratio: float,
        synchronise: bool,
    ) -> None:
        super().__init__()
        if learnable and ema:
            raise FasttokError("learnable_codebook=True needs ema_update=False")
        if not (0 <= decay <= 1 and 0 <= dead_ratio < 1 and reset_ratio >= 0 and eps > 0):
            raise FasttokError(
                "expected decay in [0, 1], dead_code_threshold_ratio in [0, 1), "
                f"reset_cluster_size_ratio >= 0 and eps > 0, got {decay}, {dead_ratio}, "
                f"{reset_ratio} and {eps}"
            )
        if not 0 <= kmeans_prior < math.inf:
            raise FasttokError(f"kmeans_prior must be a number of frames, not {kmeans_prior}")
        self.codebook_sizes, self.codebook_dim, self.kmeans_prior = tuple(sizes), dim, kmeans_prior
        self.use_cosine_sim, self.learnable_codebook, self.ema_update = cosine, learnable, ema
        self.decay, self.eps, self.kmeans_iters = decay, eps, kmeans_iters or 0
        self.dead_ratio, self.reset_ratio, self.sync_codebook = dead_ratio, reset_ratio, synchronise

        codebooks = torch.empty(len(sizes), max(sizes), dim)
        if not codebooks.is_meta:
            for codebook, size in zip(codebooks, sizes, strict=True):
                nn.init.kaiming_uniform_(codebook[None, :size])
                codebook[size:] = 0
            codebooks = normalize(codebooks, dim=2) if cosine else codebooks
        self._adopt(codebooks, None, started=kmeans_iters is None)

    def set_codebooks(self, codebooks: Tensor, cluster_size: Tensor | None = None) -> None:
        """Take trained `codebooks [layers, codes, dim]`.

        `cluster_size [layers, codes]` is the running count of frames behind each code, and so its
        resistance to EMA updates; it defaults to one. A module on the meta device adopts the
        tensor itself.
        """
        shape = self.codebooks.shape
        if cluster_size is None:
            cluster_size = codebooks.new_ones(shape[:2])
        if codebooks.shape != shape or cluster_size.shape != shape[:2]:
            raise FasttokError(
                f"expected codebooks {list(shape)} and cluster sizes {list(shape[:2])}, "
                f"got {list(codebooks.shape)} and {list(cluster_size.shape)}"
            )
        codebooks = codebooks.detach()
        codebooks = normalize(codebooks, dim=2) if self.use_cosine_sim else codebooks
        if not self.codebooks.is_meta:
            with torch.no_grad():  # in place, since an optimiser may hold them
                codebooks = self.codebooks.copy_(codebooks)
        self._adopt(codebooks, cluster_size.detach().to(codebooks, copy=True), started=True)

    def _adopt(self, codebooks: Tensor, cluster_size: Tensor | None, started: bool) -> None:
        if not self.learnable_codebook:
            self.register_buffer("codebooks", codebooks)
        elif not isinstance(codebooks, nn.Parameter):
            self.codebooks = nn.Parameter(codebooks)
        codebooks = codebooks.detach()
        if cluster_size is None:
            cluster_size = codebooks.new_zeros(codebooks.shape[:2])
            self.register_buffer("code_sums", codebooks.new_zeros(codebooks.shape))
        else:
            self.register_buffer("code_sums", codebooks * cluster_size[..., None])
        self.register_buffer("cluster_size", cluster_size)
        self.register_buffer("distance_scale", codebooks.new_zeros(len(codebooks)))
        self.register_buffer("started", codebooks.new_full((), started, dtype=torch.bool))
        self._awaits_start = not started  # the buffer's mirror, read without a device round trip

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Also reads the state of vector-quantize-pytorch's ResidualVQ."""
        layers = [f"{prefix}layers.{i}._codebook." for i in range(len(self.codebook_sizes))]
        if all(layer + "embed" in state for layer in layers):
            shapes = [tuple(state[layer + "embed"].shape[1:]) for layer in layers]
            if shapes != (own := [(size, self.codebook_dim) for size in self.codebook_sizes]):
                raise FasttokError(f"the checkpoint's codebooks are {shapes}, not {own}")
            for name, foreign in FOREIGN_NAMES.items():
                parts = [state.pop(layer + foreign)[0] for layer in layers]
                state[prefix + name] = nn.utils.rnn.pad_sequence(parts, batch_first=True)
            state[prefix + "started"] = torch.stack(
                [state.pop(p + "initted") for p in layers]
            ).all()
            state[prefix + "distance_scale"] = state[prefix + "codebooks"].new_zeros(len(layers))
        if prefix + "started" in state:
            self._awaits_start = not state[prefix + "started"]
        super()._load_from_state_dict(state, prefix, *args)

    def _codebook(self, layer: int) -> Tensor:
        codebook = self.codebooks[layer, : self.codebook_sizes[layer]]
        if self.use_cosine_sim and self.learnable_codebook:
            return normalize(snapshot(codebook), dim=1)
        return codebook

    def _ranks(self) -> Ranks:
        # Evaluation may run on one rank alone.
        return Ranks(self.sync_codebook and self.training)

    @torch.no_grad()
    def _start(self, layer: int, frames: Tensor, valid: Tensor) -> None:
        size, cosine = self.codebook_sizes[layer], self.use_cosine_sim
        self.codebooks[layer, :size] = kmeans(
            frames, valid, size, self.kmeans_iters, cosine, self.kmeans_prior, self._ranks()
        )

    @torch.no_grad()
    def _measure_scale(self, layer: int, frames: Tensor, valid: Tensor, store: bool) -> Tensor:
        """The running gap. While there is none, this batch's; 1 if it has no gap either."""
        gap = mean_gap(
            frames, valid, self._codebook(layer), self._ranks() if store else Ranks(False)
        )
        scale = self.distance_scale[layer].float()
        # A geometric mean, which follows a shrinking scale as quickly as a growing one.
        updated = scale**GAP_DECAY * gap ** (1 - GAP_DECAY) if store else scale
        scale = updated.where(scale > 0, gap).where(gap > 0, scale)
        if store:
            self.distance_scale[layer] = scale
        return scale.where(scale > 0, 1)

    @torch.no_grad()
    def _update(self, seen: list[tuple[Tensor, Tensor]]) -> None:
        """One EMA step from the frames and indices of the first layers. Index -1 is ignored."""
        if not self.ema_update and not self.dead_ratio:
            return
        ranks, (layers, size, dim) = self._ranks(), self.codebooks.shape
        totals = self.codebooks.new_zeros(layers, size + 1, dim + 1, dtype=seen[0][0].dtype)
        for layer, (frames, indices) in enumerate(seen):
            add_by_code(totals[layer], frames, indices)
        sums, counts = ranks.sum(totals)[:, :size].to(self.codebooks.dtype).split(dim, dim=2)
        # A layer that no rank used keeps its state.
        used = (counts > 0).any(1, keepdim=True)
        rate = used.to(counts.dtype) * (1 - self.decay)
        self.cluster_size.lerp_(counts[..., 0], rate[..., 0])
        if self.ema_update:
            self.code_sums.lerp_(sums, rate)
            # A code that is never chosen stays where it is.
            means = self.code_sums.add(self.codebooks, alpha=self.eps)
            means /= self.cluster_size[..., None] + self.eps
            means = normalize(means, dim=2) if self.use_cosine_sim else means
            self.codebooks.copy_(means.where(used, self.codebooks))
        if self.dead_ratio:
            nothing = seen[0][0][:0], seen[0][1][:0]  # for the layers that this rank dropped
            for layer in range(layers):
                self._revive(layer, *(seen[layer] if layer < len(seen) else nothing), ranks)

    def _revive(self, layer: int, frames: Tensor, indices: Tensor, ranks: Ranks) -> None:
        """Move rarely chosen codes onto frames of this batch."""
        rows = layer, slice(self.codebook_sizes[layer])
        counts = self.cluster_size[rows]
        mean = counts.mean()
        fresh, dead = draw_frames(frames, indices >= 0, counts < mean * self.dead_ratio, ranks)
        reset = mean * self.reset_ratio
        self.codebooks[rows] = fresh.where(dead[:, None], self.codebooks[rows])
        self.code_sums[rows] = (fresh * reset).where(dead[:, None], self.code_sums[rows])
        self.cluster_size[rows] = reset.where(dead, counts)
