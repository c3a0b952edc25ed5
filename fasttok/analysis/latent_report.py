"""The part of a report that only a corpus of continuous latents has."""

from dataclasses import dataclass

from fasttok.analysis.geometry import Geometry, geometry_of
from fasttok.analysis.latent_drift import Drift, drift_of
from fasttok.analysis.latent_sample import Catalog
from fasttok.analysis.options import Options
from fasttok.analysis.split import random_split
from fasttok.corpus.reader import Corpus
from fasttok.errors import FasttokError


@dataclass(frozen=True)
class LatentReport:
    kind: str
    dim: int
    rate: float  # latents per second
    geometry: Geometry
    drift: Drift | None
    drift_not_measured: str | None  # the reason


def measure_latents(corpus: Corpus, options: Options) -> LatentReport:
    catalog = Catalog(corpus, options.seed)
    sample, space = catalog.sample(), corpus.info["latents"]
    geometry = geometry_of(sample, catalog.by_speaker(), options.seed)
    drift, reason = None, None
    try:
        if not options.drift_steps:
            raise FasttokError("--drift-steps is 0")
        drift = drift_of(
            random_split(sample, options.seed), catalog, options.drift_steps, options.seed
        )
    except FasttokError as error:
        reason = str(error)
    return LatentReport(space["kind"], space["dim"], space["rate"], geometry, drift, reason)
