"""A shard's columns: from a runner's rows to Arrow tables, and from those to each clip's arrays."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fasttok.codecs import latent_rows
from fasttok.corpus.work import Codes, Row
from fasttok.errors import FasttokError

_CLIP_FIELDS = [
    ("num_samples", pa.int64()),
    ("text", pa.string()),
    ("speaker", pa.string()),
    ("recording", pa.string()),
    ("offset", pa.float64()),
    ("channel", pa.int32()),
    ("source_rate", pa.int32()),
    ("extra", pa.string()),
    ("stamp", pa.int64()),
]
SCHEMA = pa.schema([("id", pa.string()), ("codes", pa.list_(pa.list_(pa.int32()))), *_CLIP_FIELDS])
LATENT_SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("latents", pa.list_(pa.list_(pa.float16()))),  # [frames][dim]
        ("concentration", pa.list_(pa.float32())),  # null unless the latents lie on a sphere
        *_CLIP_FIELDS,
    ]
)

# A clip's codes [codebooks, frames] or latents [dim, frames], and its concentrations [frames].
Values = tuple[NDArray[Any], NDArray[np.float32] | None]


def schema_of(record: Mapping[str, Any]) -> pa.Schema:
    return LATENT_SCHEMA if "latents" in record else SCHEMA


def frame_tokens(record: Mapping[str, Any]) -> list[int]:
    """How many tokens each codebook has in a frame of `frame_size` samples, or how many latents."""
    frame_seconds = record["frame_size"] / record["sample_rate"]
    streams = [record["latents"]] if "latents" in record else record["codebooks"]
    return [round(stream["rate"] * frame_seconds) for stream in streams]


def by_codebook(frames: Codes, tokens: Sequence[int]) -> list[Codes]:
    """A runner's rows, which hold `tokens[i]` codes of codebook i, as each codebook's sequence."""
    return [frames[:, a:b].ravel() for a, b in pairwise([0, *accumulate(tokens)])]


def repeated(books: Sequence[Codes]) -> Codes:
    """[codebooks, frames at the fastest rate]"""
    longest = max(map(len, books), default=0)
    if any(len(book) != longest and (not len(book) or longest % len(book)) for book in books):
        raise FasttokError(f"a row's codebooks have lengths {[*map(len, books)]}; it is damaged")
    return np.array([b if len(b) == longest else b.repeat(longest // len(b)) for b in books])


def to_table(rows: Sequence[Row], frames: Sequence[Codes], record: Mapping[str, Any]) -> pa.Table:
    """`frames` holds what the encode runner gave for each row."""
    columns = dict(zip(Row._fields, zip(*rows, strict=True), strict=True))
    arrays = {name: _column(column, SCHEMA.field(name).type) for name, column in columns.items()}
    arrays |= (_latent_columns if "latents" in record else _code_columns)(frames, record)
    schema = schema_of(record)
    return pa.Table.from_arrays([arrays[name] for name in schema.names], schema=schema)


def values_of(table: pa.Table, record: Mapping[str, Any]) -> Iterator[Values]:
    if "latents" not in record:
        for books in table["codes"]:
            codes, ends = to_numpy(books.values.values), to_numpy(books.values.offsets)
            yield repeated([codes[a:b] for a, b in pairwise(ends.tolist())]), None
        return
    dim = record["latents"]["dim"]
    for latents, kappa in zip(table["latents"], table["concentration"], strict=True):
        if (np.diff(to_numpy(latents.values.offsets)) != dim).any():
            raise FasttokError(f"a row's latents do not have {dim} values each; it is damaged")
        by_frame = to_numpy(latents.values.flatten()).reshape(-1, dim)
        yield by_frame.T.copy(), to_numpy(kappa.values).copy() if kappa.is_valid else None


def _code_columns(codes: Sequence[Codes], record: Mapping[str, Any]) -> dict[str, pa.Array]:
    tokens = frame_tokens(record)
    lengths = np.outer([len(clip) for clip in codes], tokens).ravel()
    if max(tokens) == 1:  # the same, in one copy for each row
        parts = [clip.T.ravel() for clip in codes]
    else:
        parts = [book for clip in codes for book in by_codebook(clip, tokens)]
    books = _lists(lengths, from_numpy(np.concatenate(parts)))
    return {"codes": _lists([len(tokens)] * len(codes), books)}


def _latent_columns(frames: Sequence[Codes], record: Mapping[str, Any]) -> dict[str, pa.Array]:
    kind, dim, (steps,) = record["latents"]["kind"], record["latents"]["dim"], frame_tokens(record)
    lengths = [len(clip) * steps for clip in frames]
    rows = np.concatenate(frames).reshape(sum(lengths), frames[0].shape[1] // steps)
    with np.errstate(over="ignore"):
        means = latent_rows.means(rows, kind, dim).astype(np.float16)
    if kind == "sphere":
        kappa = _lists(lengths, from_numpy(latent_rows.concentrations(rows)))
    elif np.isfinite(means).all():
        kappa = pa.nulls(len(frames), LATENT_SCHEMA.field("concentration").type)
    else:
        raise FasttokError("this model's latents are too large for the float16 of a shard")
    by_frame = _lists(np.full(len(means), dim), from_numpy(means.ravel()))
    return {"latents": _lists(lengths, by_frame), "concentration": kappa}


# Arrays are built from buffers because pa.array and to_numpy import pandas, which takes 0.5 s.
def from_numpy(values: NDArray[Any], valid: Any = None) -> pa.Array:
    kind = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(kind, len(values), [valid, pa.py_buffer(values)])


def to_numpy(array: pa.Array) -> NDArray[Any]:
    """A view of numbers without nulls."""
    dtype = np.dtype(array.type.to_pandas_dtype())
    if not len(array):
        return np.zeros(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def _offsets(lengths: Any) -> pa.Array:
    return from_numpy(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32))


def _lists(lengths: Any, values: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(_offsets(lengths), values)


def _column(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    valid = pa.py_buffer(np.packbits([value is not None for value in values], bitorder="little"))
    if kind != pa.string():
        return from_numpy(np.array([value or 0 for value in values], str(kind)), valid)
    texts = [(value or "").encode() for value in values]
    buffers = [valid, _offsets([*map(len, texts)]).buffers()[1], pa.py_buffer(b"".join(texts))]
    return pa.Array.from_buffers(kind, len(values), buffers)
