"""Three ways to arrange streams of tokens, each with its exact inverse.

Codes are [codebooks, columns] at the fastest codebook's rate. Codebook k holds each of its tokens
for `repeats[k]` columns, and a frame is the fewest columns in which every codebook moves on.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fasttok.errors import FasttokError

Ids = NDArray[Any]


def repeat(streams: Sequence[ArrayLike], repeats: Sequence[int]) -> Ids:
    """Each codebook's tokens, at its own rate -> [codebooks, columns]."""
    arrays = [np.asarray(stream) for stream in streams]
    columns = {len(stream) * times for stream, times in zip(arrays, repeats, strict=False)}
    if len(arrays) != len(repeats) or len(columns) != 1:
        raise FasttokError(
            f"streams of lengths {[*map(len, arrays)]}, repeated {list(repeats)} times, "
            "do not come to one length"
        )
    return np.stack([x if n == 1 else x.repeat(n) for x, n in zip(arrays, repeats, strict=True)])


def unrepeat(codes: ArrayLike, repeats: Sequence[int]) -> list[Ids]:
    """The inverse of `repeat`. It refuses codes that would lose something."""
    codes = np.asarray(codes)
    if codes.ndim != 2 or len(codes) != len(repeats):
        raise FasttokError(
            f"codes have shape {list(codes.shape)}; they must be [{len(repeats)} codebooks, frames]"
        )
    for book, times in enumerate(repeats):
        row = codes[book]
        if times > 1 and not np.array_equal(row[::times].repeat(times), row):
            raise FasttokError(
                f"codebook {book} is slower than the others, so each of its codes must stand "
                f"{times} times in a row; cut codes only at multiples of {math.lcm(*repeats)}"
            )
    return [row[::times] for row, times in zip(codes, repeats, strict=True)]


def delay(streams: ArrayLike, pad: int, lead: int | None = None) -> Ids:
    """[..., streams, steps] -> more steps, with codebook k shifted k steps to the right.

    With a `lead`, the first stream is text. It stays, and all codebooks move `lead` steps further.
    """
    streams = np.asarray(streams)
    delays, steps = _delays(streams, lead), streams.shape[-1]
    kind = np.result_type(streams.dtype, np.min_scalar_type(pad) if pad else bool)
    grid = np.full((*streams.shape[:-1], steps + delays[-1]), pad, kind)
    for row, shift in enumerate(delays):
        grid[..., row, shift : shift + steps] = streams[..., row, :]
    return grid


def undelay(grid: ArrayLike, lead: int | None = None) -> Ids:
    """The inverse of `delay`."""
    grid = np.asarray(grid)
    delays = _delays(grid, lead)
    if (steps := grid.shape[-1] - delays[-1]) < 0:
        raise FasttokError(f"{grid.shape[-1]} steps are fewer than the delay of {delays[-1]}")
    return np.stack([grid[..., row, n : n + steps] for row, n in enumerate(delays)], axis=-2)


def frame_order(repeats: Sequence[int]) -> list[tuple[int, int]]:
    """The column and codebook of each token in a flat frame: by time, then by codebook."""
    columns = range(math.lcm(*repeats))
    return [(at, book) for at in columns for book, times in enumerate(repeats) if at % times == 0]


def flatten(codes: ArrayLike, offsets: Sequence[int], repeats: Sequence[int] | None = None) -> Ids:
    """[codebooks, columns] -> one stream, with each token once and its codebook's offset added."""
    repeats = repeats or [1] * len(offsets)
    streams, order, columns = unrepeat(codes, repeats), frame_order(repeats), math.lcm(*repeats)
    # At least 32 bits, whatever the codes have: a text vocabulary alone may pass 65,536.
    kind = np.result_type(streams[0].dtype, np.int32, np.min_scalar_type(-2 * max(offsets) - 1))
    ids = np.empty((len(streams[0]) * repeats[0] // columns, len(order)), kind)
    for place, (column, book) in enumerate(order):
        tokens = streams[book][column // repeats[book] :: columns // repeats[book]]
        np.add(tokens, offsets[book], out=ids[:, place], dtype=kind)
    return ids.ravel()


def unflatten(ids: ArrayLike, offsets: Sequence[int], repeats: Sequence[int] | None = None) -> Ids:
    """The inverse of `flatten`."""
    repeats = repeats or [1] * len(offsets)
    ids, books = np.asarray(ids), np.array([book for _, book in frame_order(repeats)])
    if ids.ndim != 1 or len(ids) % len(books):
        raise FasttokError(f"ids of shape {list(ids.shape)} are not whole frames of {len(books)}")
    frames = ids.astype(np.int64).reshape(-1, len(books))
    return repeat([frames[:, books == k].ravel() - at for k, at in enumerate(offsets)], repeats)


def _delays(streams: Ids, lead: int | None) -> list[int]:
    if streams.ndim < 2 or streams.shape[-2] < 1 + (lead is not None):
        raise FasttokError(f"the shape {list(streams.shape)} is not [..., streams, steps] of audio")
    if lead is None:
        return list(range(streams.shape[-2]))
    if lead < 0:
        raise FasttokError(f"the lead is {lead}; it must be 0 or more")
    return [0, *range(lead, lead + streams.shape[-2] - 1)]
