"""`fasttok verify`: every row is read and checked, and a sample is encoded again."""

import random
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fasttok.corpus.backlog import encode_all
from fasttok.corpus.encoder import LocalEncoder, Settings
from fasttok.corpus.output import record as records
from fasttok.corpus.output.index import Index
from fasttok.corpus.output.tables import frame_tokens, to_table, values_of
from fasttok.corpus.reader import Corpus, TokenRecord
from fasttok.corpus.restore import default_device, model_of
from fasttok.corpus.waveforms import source_tasks
from fasttok.corpus.work import Result
from fasttok.errors import FasttokError


@dataclass
class Report:
    rows: int = 0
    encoded: int = 0
    problems: list[str] = field(default_factory=list)


def verify_tokens(
    corpus: Corpus,
    sample: int,
    source: str | None = None,
    model: str | None = None,
    device: str | None = None,
) -> Report:
    report = Report()
    chosen: list[TokenRecord] = []
    gone = set(Index.saved(corpus.folder).shards) - set(corpus.folder.shards())
    report.problems += [f"{name} is missing; tokenize again" for name in sorted(gone)]
    for name in corpus.folder.shards():
        try:
            for record in corpus.all_records(name):
                report.rows += 1
                report.problems += (f"{record.id}: {p}" for p in _faults(record, corpus.info))
                if len(chosen) < sample:
                    chosen.append(record)
                elif (place := random.randrange(report.rows)) < sample:
                    chosen[place] = record
        except FasttokError as error:
            report.problems.append(str(error))
    if not report.problems and (twice := report.rows - len(corpus)):
        report.problems.append(f"{twice:,} rows are there twice; tokenize again to finish the run")
    if chosen:
        _encode_again(corpus, chosen, source, model, device, report)
    return report


def _faults(record: TokenRecord, info: records.Record) -> Iterator[str]:
    values, latents = record.values, info.get("latents")
    steps = -(-record.num_samples // info["frame_size"]) * max(frame_tokens(info))
    shape = latents["dim"] if latents else len(info["codebooks"]), steps
    if values.shape != shape:
        yield f"its {'latents' if latents else 'codes'} have shape {values.shape}, not {shape}"
    elif not latents:
        if ((values < 0) | (values >= [[book["size"]] for book in info["codebooks"]])).any():
            yield "a code is out of range"
    elif not np.isfinite(values).all():
        yield "a latent is not finite"
    elif latents["kind"] == "sphere":
        kappa = record.concentration
        if kappa is None or kappa.shape != (steps,) or not (kappa >= 1).all():
            yield "its concentrations are missing or out of range"


def _encode_again(
    corpus: Corpus,
    chosen: list[TokenRecord],
    source: str | None,
    model: str | None,
    device: str | None,
    report: Report,
) -> None:
    info, left = corpus.info, {record.id: record for record in chosen}
    tasks = source_tasks(corpus, set(left), source)
    settings = Settings(
        model_of(corpus, model),
        corpus.codebooks,
        info["backend"],
        info["precision"],
        split_channels=info["split_channels"],
    )
    device = device or ("cpu" if info["device"].startswith("cpu") else default_device())

    def compare(result: Result) -> None:
        for row, frames in zip(result.rows, result.codes, strict=True):
            if record := left.pop(row.id, None):
                report.encoded += 1
                (fresh,) = values_of(to_table([row], [frames], info), info)
                pairs: Any = zip(fresh, (record.values, record.concentration), strict=True)
                is_equal = all(np.array_equal(new, old) for new, old in pairs)
                if not is_equal or row.num_samples != record.num_samples:
                    report.problems.append(f"{row.id}: its audio now gives other tokens")

    with closing(LocalEncoder(settings, device, cores=2)) as encoder:
        described = encoder.describe()
        records.require_equal(corpus.folder, info, described, records.binding_keys(described))
        encode_all(encoder, tasks, compare)
    report.problems += [f"{id}: its audio is gone or unreadable" for id in left]
