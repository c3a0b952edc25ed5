"""Token folders with chosen tokens, written with pyarrow alone as the format describes."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fasttok.corpus.output.tables import SCHEMA

SAMPLE_RATE = 24_000


def write_tokens(folder, clips, books):
    """`clips` yields dicts with `id`, `codes` (a list for each codebook) and perhaps `text` and
    `speaker`. `books` lists each codebook's size and rate."""
    slowest = min(rate for _, rate in books)
    record = {
        "format": 1,
        "model": None,
        "weights": "none",
        "input": "nowhere",
        "sample_rate": SAMPLE_RATE,
        "frame_size": round(SAMPLE_RATE / slowest),
        "codebooks": [{"size": size, "rate": rate} for size, rate in books],
    }
    rows = [
        {
            "num_samples": round(len(clip["codes"][0]) / books[0][1] * SAMPLE_RATE),
            "recording": clip["id"],
            "offset": 0.0,
            "source_rate": SAMPLE_RATE,
            "stamp": stamp,
        }
        | clip
        for stamp, clip in enumerate(clips)
    ]
    folder.mkdir(parents=True)
    with pq.ParquetWriter(folder / "part-000001-000000000000-000000.parquet", SCHEMA) as writer:
        writer.add_key_value_metadata({"fasttok": json.dumps(record)})
        for start in range(0, len(rows), 200):
            writer.write_table(pa.Table.from_pylist(rows[start : start + 200], SCHEMA))
    return folder


def zipf_tokens(rng, size, count):
    shares = 1 / np.arange(1, size + 1)
    return rng.choice(size, count, p=shares / shares.sum()).astype(np.int32)
