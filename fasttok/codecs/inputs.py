"""Checks what users hand to a codec, and lays it out as rows of frames."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fasttok.codecs.waveform import check_peak
from fasttok.errors import FasttokError
from fasttok.nn.token_rows import to_columns, to_rows

Array = Tensor | NDArray[np.generic]

MAX_LATENT = 65_504  # the most that a shard, or the CUDA engine, can hold


def as_tensor(value: Array, what: str) -> Tensor:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())  # read-only and reversed arrays are common
    if not isinstance(value, Tensor):
        raise FasttokError(f"{what} must be a tensor or a NumPy array, not {type(value).__name__}")
    return value


def checked_audio(audio: Array, batched: bool = True) -> Tensor:
    """Float32 [samples], or [batch, samples] where that is allowed."""
    wave = as_tensor(audio, "audio")
    if wave.ndim != 1 and not (batched and wave.ndim == 2):
        shapes = "[samples] or [batch, samples]" if batched else "[samples] for each clip of a list"
        raise FasttokError(
            f"audio has shape {list(wave.shape)}; it must be mono, {shapes}: "
            "take the mean over its channels"
        )
    if wave.ndim == 2 and 0 < wave.shape[1] <= 8 and len(wave) > 4096:
        raise FasttokError(
            f"audio has shape {list(wave.shape)}, which looks like [samples, channels]; "
            "take the mean over its channels"
        )
    if not wave.is_floating_point():
        raise FasttokError(
            f"audio has type {wave.dtype}; it must be floats in [-1, 1]: "
            "divide 16-bit samples by 32768"
        )
    wave = wave.float()
    if wave.numel():
        check_peak(torch.stack(wave.detach().aminmax()).abs().max().item())
    return wave


def checked_codes(codes: Array, sizes: list[int], batched: bool = True) -> Tensor:
    """[..., codebooks, frames] -> int32 [..., frames, len(sizes)]; absent codebooks are -1."""
    codes = as_tensor(codes, "codes")
    if not (codes.ndim == 2 or (batched and codes.ndim == 3)):
        shapes = "[batch, codebooks, frames] or " if batched else ""
        raise FasttokError(
            f"codes have shape {list(codes.shape)}; they must be {shapes}[codebooks, frames]"
        )
    given = codes.shape[-2]
    if not 1 <= given <= len(sizes):
        raise FasttokError(
            f"codes of shape {list(codes.shape)} have {given} codebooks, and the codec was loaded "
            f"with {len(sizes)}; the last two axes are [codebooks, frames]"
        )
    if codes.is_floating_point() or codes.is_complex() or codes.dtype == torch.bool:
        raise FasttokError(f"codes have type {codes.dtype}; they must be integers")
    rows = codes.long().mT
    outside = (rows < 0) | (rows >= rows.new_tensor(sizes[:given]))
    if outside.any():
        where = outside.nonzero()[0].tolist()
        raise FasttokError(
            f"code {rows[tuple(where)]} in codebook {where[-1]}, frame {where[-2]}, is out of "
            f"range: codes run from 0 to {sizes[where[-1]] - 1}"
        )
    return torch.nn.functional.pad(rows.int(), (0, len(sizes) - given), value=-1)


def checked_latents(latents: Array, dim: int, batched: bool = True) -> Tensor:
    """[..., dim, frames] -> a float32 copy, [..., frames, dim]."""
    latents = as_tensor(latents, "latents")
    if not (latents.ndim == 2 or (batched and latents.ndim == 3)) or latents.shape[-2] != dim:
        shapes = f"[batch, {dim}, frames] or " if batched else ""
        raise FasttokError(
            f"latents have shape {list(latents.shape)}; they must be {shapes}[{dim}, frames]"
        )
    if not latents.is_floating_point():
        raise FasttokError(f"latents have type {latents.dtype}; this codec takes floats, not codes")
    rows = latents.mT.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    if len(outside := (~(rows.abs() <= MAX_LATENT)).nonzero()):
        raise FasttokError(
            f"the latent of frame {int(outside[0, -2])} holds {rows[tuple(outside[0])]}; "
            f"values must lie within {MAX_LATENT} of zero"
        )
    return rows


def code_rows(columns: Tensor, tokens: Sequence[int]) -> Tensor:
    """Checked codes -> a decode runner's rows. The end of an unfinished frame is left absent."""
    steps, length = max(tokens), columns.shape[-2]
    if steps == 1:
        return columns
    padded = torch.nn.functional.pad(columns, (0, 0, 0, -length % steps), value=-1)
    rows = to_rows(padded, tokens, steps)
    if len(unequal := (to_columns(rows, tokens, steps)[..., :length, :] != columns).nonzero()):
        codebook = int(unequal[0, -1])
        repeats = steps // tokens[codebook]
        raise FasttokError(
            f"codebook {codebook} is slower than the others, so each of its codes must stand "
            f"{repeats} times in a row; cut codes only at multiples of {steps} frames"
        )
    return rows


def padded_frames(wave: Tensor, frame_size: int) -> Tensor:
    """[..., samples] -> [..., frames, frame_size], with zeros to fill the last frame."""
    if missing := -wave.shape[-1] % frame_size:
        wave = torch.nn.functional.pad(wave, (0, missing))
    return wave.unflatten(-1, (wave.shape[-1] // frame_size, frame_size))
