"""Folders of chosen tokens or latents, written with pyarrow alone as the format describes."""

import json
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.signal import lfilter

from fasttok.corpus.output.tables import LATENT_SCHEMA, SCHEMA

SAMPLE_RATE = 24_000


def write_tokens(folder, clips, books):
    """`clips` yields dicts with `id`, `codes` (a list for each codebook) and perhaps `text` and
    `speaker`. `books` lists each codebook's size and rate."""
    record = {
        "frame_size": round(SAMPLE_RATE / min(rate for _, rate in books)),
        "codebooks": [{"size": size, "rate": rate} for size, rate in books],
    }
    rows = (_row(clip, len(clip["codes"][0]) / books[0][1]) for clip in clips)
    return _write(folder, record, SCHEMA, rows, 200)


def write_latents(folder, clips, kind, dim, rate=25.0):
    """As `write_tokens`, with `latents` [dim, frames] and perhaps `concentration` for `codes`."""
    record = {
        "frame_size": round(SAMPLE_RATE / rate),
        "latents": {"kind": kind, "dim": dim, "rate": rate},
    }
    rows = (_row(clip, clip["latents"].shape[1] / rate) for clip in clips)
    return _write(folder, record, LATENT_SCHEMA, rows, 32)


def spoken_latents(clips, speakers, frames, dim=6, sphere=False, seed=0):
    """Each speaker has a mean, about which the latents wander as an AR(1) process of 0.8."""
    rng = np.random.default_rng(seed)
    voices = rng.normal(0, 0.6, (speakers, dim, 1))
    for number in range(clips):
        noise = lfilter([0.6], [1, -0.8], rng.normal(size=(dim, frames + 20)))[:, 20:]
        latents = voices[number % speakers] + noise
        clip = {"id": str(number), "speaker": f"s{number % speakers}", "latents": latents}
        if sphere:
            clip["latents"] = latents / np.sqrt(np.square(latents).mean(0))
            clip["concentration"] = rng.uniform(100, 300, frames).astype(np.float32)
        yield clip


def zipf_tokens(rng, size, count):
    shares = 1 / np.arange(1, size + 1)
    return rng.choice(size, count, p=shares / shares.sum()).astype(np.int32)


def _row(clip, seconds):
    origin = {"recording": clip["id"], "offset": 0.0, "source_rate": SAMPLE_RATE}
    return {"num_samples": round(seconds * SAMPLE_RATE)} | origin | clip


def _write(folder, record, schema, rows, group):
    record |= {"format": 1, "model": None, "weights": "none", "input": "nowhere"}
    rows = ({"stamp": stamp} | row for stamp, row in enumerate(rows))
    folder.mkdir(parents=True)
    path = folder / "part-000001-000000000000-000000.parquet"
    with pq.ParquetWriter(path, schema, use_dictionary=schema is SCHEMA) as writer:
        writer.add_key_value_metadata(
            {"fasttok": json.dumps(record | {"sample_rate": SAMPLE_RATE})}
        )
        while batch := list(islice(rows, group)):
            writer.write_table(_table(batch, schema))
    return folder


def _table(rows, schema):
    if "latents" not in schema.names:
        return pa.Table.from_pylist(rows, schema)
    clips = [row.pop("latents").T for row in rows]
    values = np.concatenate(clips, dtype=np.float16)
    frames = pa.ListArray.from_arrays(np.arange(len(values) + 1) * values.shape[1], values.ravel())
    latents = pa.ListArray.from_arrays(np.cumsum([0, *map(len, clips)]), frames)
    return pa.Table.from_pylist(rows, schema).set_column(1, "latents", latents)
