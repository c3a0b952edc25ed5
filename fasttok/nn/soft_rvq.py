"""Residual vector quantization with pooled layers and soft assignments."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, normalize, pad

from fasttok import ops
from fasttok.errors import FasttokError
from fasttok.nn.assignment import Assignment, CodebookAssignment, Tap
from fasttok.nn.codebooks import Codebooks
from fasttok.nn.drop_in import (
    apply_projection,
    as_sequences,
    project_frames,
    projection,
    refuse_unsupported,
    require_counts,
)
from fasttok.ops.dispatch import compute_dtype, require_positive
from fasttok.ops.fsq import check_indices
from fasttok.ops.nearest import NORM_FLOOR
from fasttok.ops.snapshot import snapshot

RELATIVE_TEMPERATURE = 0.1
PAPER_TEMPERATURE = 0.01
SWITCHED_OFF = {
    "accept_image_fmap": False,
    "affine_param": False,
    "beam_size": None,
    "channel_last": True,
    "codebook_diversity_loss_weight": 0,
    "commitment_use_cross_entropy_loss": False,
    "directional_reparam": False,
    "diveq": False,
    "heads": 1,
    "implicit_neural_codebook": False,
    "indices": None,
    "orthogonal_reg_weight": 0,
    "quant_grad_frac": 0,
    "return_zeros_for_masked_padding": True,
    "sample_codebook_temp": None,
    "shared_codebook": False,
    "stochastic_sample_codes": False,
    "straight_through": False,
    "sync_kmeans": True,
}


@dataclass
class _Pass:
    """One trip through the layers. Lists have an entry for each layer that ran."""

    quantized: Tensor  # [B, T, codebook_dim]
    indices: list[Tensor]  # [B, T]
    losses: list[Tensor]
    seen: list[tuple[Tensor, Tensor]]  # flat frames and indices at the layer's rate, to learn from
    assignments: list[Assignment]


class SoftRVQ(Codebooks):
    """A drop-in for vector-quantize-pytorch's `ResidualVQ`, with the arguments that it documents.

    The arguments below are its own.

    Args:
        windows: frames averaged before each layer; `(2,)` halves the first layer's rate. That
            layer's indices are repeated up to the input's rate.
        temperature: of the soft assignment, as a share of the running mean gap between the squared
            distances to the two nearest codes. Defaults to 0.1.
        relative_temperature: if false, `temperature` divides squared distances as they are, and
            defaults to the ARDDS paper's 0.01.
        kmeans_prior: draws each code of the k-means start toward the mean of all frames, with the
            weight of this many frames. For a first batch with few frames a code.
    """

    def __init__(
        self,
        *,
        dim: int,
        codebook_size: int | Sequence[int],
        num_quantizers: int | None = None,
        codebook_dim: int | None = None,
        use_cosine_sim: bool = False,
        commitment_weight: float = 1.0,
        rotation_trick: bool | None = None,
        learnable_codebook: bool = False,
        ema_update: bool | None = None,
        decay: float = 0.8,
        eps: float = 1e-5,
        freeze_codebook: bool = False,
        sync_codebook: bool | None = None,
        kmeans_init: bool = False,
        kmeans_iters: int = 10,
        dead_code_threshold_ratio: float = 0.0,
        reset_cluster_size_ratio: float | None = None,
        threshold_ema_dead_code: float | None = None,
        quantize_dropout: bool = False,
        quantize_dropout_cutoff_index: int = 0,
        quantize_dropout_multiple_of: int = 1,
        windows: Sequence[int] = (),
        temperature: float | None = None,
        relative_temperature: bool = True,
        kmeans_prior: float = 0.0,
        **unsupported: Any,
    ) -> None:
        refuse_unsupported("SoftRVQ", unsupported, SWITCHED_OFF)
        sizes = _layer_sizes(codebook_size, num_quantizers)
        codebook_dim = dim if codebook_dim is None else codebook_dim
        require_counts(dim=dim, codebook_dim=codebook_dim, kmeans_iters=kmeans_iters)
        require_counts(quantize_dropout_multiple_of=quantize_dropout_multiple_of)
        if not isinstance(windows, Sequence) or len(windows) > len(sizes):
            raise FasttokError(f"windows must list up to {len(sizes)} layers' windows: {windows}")
        require_counts(**{f"windows[{i}]": window for i, window in enumerate(windows)})
        if quantize_dropout and not 0 <= quantize_dropout_cutoff_index < len(sizes):
            raise FasttokError(f"quantize_dropout_cutoff_index must be 0 to {len(sizes) - 1}")
        if temperature is None:
            temperature = RELATIVE_TEMPERATURE if relative_temperature else PAPER_TEMPERATURE
        require_positive("temperature", temperature)
        if (threshold := threshold_ema_dead_code) is not None:  # ResidualVQ's older spelling
            dead_code_threshold_ratio = threshold / max(sizes) if threshold >= 1 else threshold
        if reset_cluster_size_ratio is None:
            reset_cluster_size_ratio = dead_code_threshold_ratio

        # Before the codebooks, so that one seed gives ResidualVQ's initial weights.
        projections = projection(dim, codebook_dim), projection(codebook_dim, dim)
        super().__init__(
            sizes,
            codebook_dim,
            cosine=use_cosine_sim,
            learnable=learnable_codebook,
            ema=not learnable_codebook if ema_update is None else ema_update,
            decay=decay,
            eps=eps,
            kmeans_iters=kmeans_iters if kmeans_init else None,
            kmeans_prior=kmeans_prior,
            dead_ratio=dead_code_threshold_ratio,
            reset_ratio=reset_cluster_size_ratio,
            synchronise=sync_codebook is not False,
        )
        self.project_in, self.project_out = projections
        self.dim, self.num_quantizers, self.codebook_size = dim, len(sizes), sizes[0]
        self.commitment_weight, self.freeze_codebook = commitment_weight, freeze_codebook
        self.rotation_trick = codebook_dim > 1 if rotation_trick is None else rotation_trick
        self.quantize_dropout = quantize_dropout
        self.quantize_dropout_cutoff_index = quantize_dropout_cutoff_index
        self.quantize_dropout_multiple_of = quantize_dropout_multiple_of
        self.windows = (*windows, *[1] * (len(sizes) - len(windows)))
        self.temperature, self.relative_temperature = temperature, relative_temperature
        self.tap: Tap | None = None

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        return_all_codes: bool = False,
        freeze_codebook: bool | None = None,
        rand_quantize_dropout_fixed_seed: int | None = None,
        **unsupported: Any,
    ) -> tuple[Tensor, ...]:
        """`x [B, T, dim]` -> quantized `[B, T, dim]`, indices `[B, T, layers]`, losses `[layers]`.

        Where `mask [B, T]` is false, outputs are zero and indices -1. In evaluation mode the
        losses are zero and no gradient reaches `x`.
        """
        refuse_unsupported("SoftRVQ", unsupported, SWITCHED_OFF)
        frozen = self.freeze_codebook if freeze_codebook is None else freeze_codebook
        learning = self.training and not frozen
        frames, valid = self._frames(x, mask)
        # A compiled graph cannot look, so its first batch must hold a real frame.
        starting = self._awaits_start and (
            torch.compiler.is_compiling() or bool(self._ranks().sum(valid.sum()))
        )
        kept = self.num_quantizers if starting else self._kept(rand_quantize_dropout_fixed_seed)
        watched = self.tap.depth if self.tap else 0
        frames = frames if self.training else frames.detach()
        result = self._quantize(
            frames, valid, kept, watched, start=starting, learn=learning, track=self.training
        )
        if starting:
            self.started.fill_(True)
            self._awaits_start = False
        if self.tap:
            self.tap.assignments = result.assignments

        dropped = (0, self.num_quantizers - len(result.indices))
        indices = pad(torch.stack(result.indices, -1), dropped, value=-1)
        indices = indices.view(*x.shape[:-1], self.num_quantizers)
        losses = pad(torch.stack(result.losses), dropped)
        losses = losses * self.commitment_weight if self.training else torch.zeros_like(losses)
        quantized = result.quantized.reshape(*x.shape[:-1], self.codebook_dim).to(x.dtype)
        quantized = apply_projection(self.project_out, quantized)
        if mask is not None:
            quantized = quantized.where(mask[..., None], 0)
        all_codes = (self.get_codes_from_indices(indices),) if return_all_codes else ()
        if learning:
            self._update(result.seen)
        return quantized, indices, losses, *all_codes

    def assign(self, x: Tensor, mask: Tensor | None = None) -> list[Assignment]:
        """Every layer's soft assignment of `x`, with gradients. Changes nothing in the module."""
        layers = self.num_quantizers
        return self._quantize(*self._frames(x, mask), layers, layers).assignments

    @torch.no_grad()
    def statistics(self, x: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
        """For each layer, on `x`: the share of codes used (`usage`), the `perplexity` of their
        counts, and the mean `entropy` of a frame's soft assignment, in nats."""
        rows = []
        for layer, size in zip(self.assign(x, mask), self.codebook_sizes, strict=True):
            valid = layer.indices >= 0
            share = layer.indices[valid].bincount(minlength=size) / valid.sum()
            perplexity = torch.special.entr(share).sum().exp()
            rows.append([(share > 0).float().mean(), perplexity, layer.entropy()[valid].mean()])
        columns = map(torch.stack, zip(*rows, strict=True))
        return dict(zip(("usage", "perplexity", "entropy"), columns, strict=True))

    def get_codes_from_indices(self, indices: Tensor) -> Tensor:
        """`[..., layers]` -> `[num_quantizers, ..., codebook_dim]`; zeros for -1 and for any last
        layers that are left out."""
        codes = self._codes(indices)
        return torch.stack(
            codes + [torch.zeros_like(codes[0])] * (self.num_quantizers - len(codes))
        )

    def get_output_from_indices(self, indices: Tensor) -> Tensor:
        """`[..., layers]` -> `[..., dim]`. The first few layers alone give a coarser output."""
        first, *others = self._codes(indices)
        return apply_projection(self.project_out, sum(others, first))

    def _codes(self, indices: Tensor) -> list[Tensor]:
        if indices.ndim == 0 or not 1 <= indices.shape[-1] <= self.num_quantizers:
            raise FasttokError(
                f"expected indices [..., layers] with 1 to {self.num_quantizers} layers, "
                f"got {list(indices.shape)}"
            )
        codes = []
        for layer, index in enumerate(indices.unbind(-1)):
            check_indices(index, self.codebook_sizes[layer])
            code = embedding(index.long().clamp(min=0), self._codebook(layer))
            codes.append(code.masked_fill_(index[..., None] < 0, 0))
        return codes

    def _frames(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        frames = as_sequences(project_frames(self.project_in, x, self.dim, mask))
        lead = frames.shape[:2]
        valid = frames.new_ones(lead, dtype=torch.bool) if mask is None else mask.reshape(lead)
        return frames.to(compute_dtype(frames, self.codebooks)), valid

    def _kept(self, seed: int | None) -> int | Tensor:
        """How many layers quantizer dropout leaves; a tensor in a compiled graph."""
        first, layers = self.quantize_dropout_cutoff_index, self.num_quantizers
        if not (self.training and self.quantize_dropout):
            return layers
        last: int | Tensor
        if seed is not None:
            last = random.Random(seed).randrange(first, layers)
        else:
            last = torch.randint(first, layers, (), device="cpu")
            last = last if torch.compiler.is_compiling() else int(last)
        return (last // self.quantize_dropout_multiple_of + 1) * self.quantize_dropout_multiple_of

    def _quantize(
        self,
        residual: Tensor,
        real: Tensor,
        kept: int | Tensor,
        watched: int,
        *,
        start: bool = False,
        learn: bool = False,
        track: bool = False,
    ) -> _Pass:
        """Run `kept` layers and record `watched` ones. `start` runs k-means first, `learn` lets
        gradients reach the codebooks, and `track` updates the running distance scale."""
        result = _Pass(torch.zeros_like(residual), [], [], [], [])
        # Without a gradient for the input, the output's goes to a learned codebook instead.
        to_codebook = learn and self.learnable_codebook and not residual.requires_grad
        depth = self.num_quantizers if isinstance(kept, Tensor) else max(kept, watched)
        for layer, window in enumerate(self.windows[:depth]):
            dropped = isinstance(kept, Tensor) or layer >= kept
            active = real & (layer < kept) if dropped else real
            frames, valid = _pool(residual, active, window)
            frames = normalize(frames, dim=2, eps=NORM_FLOOR) if self.use_cosine_sim else frames
            flat = frames.detach().flatten(0, 1)
            if start:
                self._start(layer, flat, (valid & frames.isfinite().all(2)).flatten())
            codebook = self._codebook(layer) if learn else self._codebook(layer).detach()
            index, code, rest, error = ops.nearest_code(frames, codebook, self.rotation_trick)

            # An overflow in one step must not poison the codebook.
            usable = (valid & error.isfinite()).flatten()
            result.seen.append((flat, index.flatten().where(usable, -1)))
            code = embedding(index, codebook) if to_codebook else code
            index = index.where(valid, -1)
            if layer < watched:
                temperature = flat.new_full((), self.temperature)
                if self.relative_temperature:
                    temperature = temperature * self._measure_scale(layer, flat, usable, track)
                result.assignments.append(
                    CodebookAssignment(frames, index, snapshot(codebook), snapshot(temperature))
                )

            loss = error.where(valid, 0).sum() / (valid.sum().clamp(min=1) * self.codebook_dim)
            result.losses.append(loss)
            code = code * (layer < kept) if dropped else code
            if window == 1:
                residual = residual - code.detach() if self.use_cosine_sim else rest
                result.quantized = result.quantized + code
            else:
                residual = ops.subtract_repeated(residual, code.detach(), window)
                result.quantized = ops.subtract_repeated(result.quantized, -code, window)
                index = index.repeat_interleave(window, 1)[:, : real.shape[1]].where(active, -1)
            result.indices.append(index)
        return result


def _pool(frames: Tensor, valid: Tensor, window: int) -> tuple[Tensor, Tensor]:
    """The mean of each window's valid frames, wherever they lie, and which windows have any."""
    if window == 1:
        return frames, valid
    share = ops.avg_pool(valid[..., None].to(frames.dtype), window)
    pooled = ops.avg_pool(frames.where(valid[..., None], 0), window)
    return pooled / share.clamp(min=1 / window), share[..., 0] > 0


def _layer_sizes(codebook_size: int | Sequence[int], layers: int | None) -> list[int]:
    if isinstance(codebook_size, Sequence):
        sizes = list(codebook_size)
        if not sizes or layers not in (None, len(sizes)):
            raise FasttokError(
                f"codebook_size lists {len(sizes)} layers; num_quantizers is {layers}"
            )
    else:
        require_counts(num_quantizers=layers)
        sizes = [codebook_size] * (layers or 0)
    for size in sizes:
        require_counts(codebook_size=size)
    return sizes
