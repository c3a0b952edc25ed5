"""The shape of a latent space: how speakers lie in it, and how many directions it uses."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fasttok.analysis.latent_sample import Catalog, LatentClip, Latents, Speakers
from fasttok.corpus.reader import Corpus
from fasttok.errors import FasttokError

MAX_PERPLEXITY = 30
MIN_MAPPED = 4  # utterances


@dataclass(frozen=True)
class Distribution:
    mean: float
    deviation: float
    percentiles: list[float]  # 0 to 100

    @classmethod
    def of(cls, values: NDArray[np.floating]) -> "Distribution":
        values = values.astype(float)
        percentiles = np.percentile(values, np.arange(101)).tolist()
        return cls(float(values.mean()), float(values.std()), percentiles)


@dataclass(frozen=True)
class Variance:
    cumulative: list[float]  # the share of the first 1, 2, ... principal components

    def components(self, share: float) -> int:
        """How many it takes to hold `share` of the variance."""
        return 1 + sum(held < share for held in self.cumulative[:-1])


@dataclass(frozen=True)
class SpeakerMap:
    """Of mean-pooled utterances."""

    speakers: list[str | None]
    points: list[list[float]]  # t-SNE's; none if the utterances are too few or all the same
    silhouette: float | None  # None without two speakers of two utterances each


@dataclass(frozen=True)
class Geometry:
    map: SpeakerMap
    clips: int  # of the sample that the rest is measured on
    frames: int
    utterance_variance: Variance | None  # None if nothing varies
    frame_variance: Variance | None
    norms: Distribution
    concentrations: Distribution | None


def latent_geometry(
    latents: Corpus | Latents, speakers: Speakers = None, seed: int = 0
) -> Geometry:
    """Measured on random clips of `speakers`, or of all."""
    catalog = Catalog(latents, seed)
    return geometry_of(catalog.sample(speakers), catalog.by_speaker(speakers), seed)


def geometry_of(sample: Sequence[LatentClip], mapped: Iterable[LatentClip], seed: int) -> Geometry:
    rows = {clip.lot: (_pooled(clip), clip.speaker) for clip in mapped}
    means, speakers = zip(*(rows[lot] for lot in sorted(rows)), strict=True)
    frames = np.concatenate([clip.latents for clip in sample], dtype=np.float32)
    kappas = [clip.concentration for clip in sample if clip.concentration is not None]
    return Geometry(
        map=speaker_map(means, speakers, seed),
        clips=len(sample),
        frames=len(frames),
        utterance_variance=cumulative_variance([_pooled(clip) for clip in sample]),
        frame_variance=cumulative_variance(frames),
        norms=Distribution.of(np.linalg.norm(frames, axis=1)),
        concentrations=Distribution.of(np.concatenate(kappas)) if kappas else None,
    )


def speaker_map(utterances: ArrayLike, speakers: Sequence[str | None], seed: int = 0) -> SpeakerMap:
    """`utterances` is [clips, dim]. The silhouette is Euclidean, and is taken before t-SNE."""
    from sklearn.manifold import TSNE  # it takes a second to import
    from sklearn.metrics import silhouette_score

    x = _checked(utterances)
    if len(x) != len(speakers):
        raise FasttokError(f"give a speaker, or None, for each of the {len(x)} utterances")
    if not np.ptp(x, axis=0).any():
        return SpeakerMap(list(speakers), [], None)
    clips = Counter(speakers)
    named = [row for row, name in enumerate(speakers) if name and clips[name] > 1]
    labels = [speakers[row] for row in named]
    silhouette = float(silhouette_score(x[named], labels)) if len(set(labels)) > 1 else None
    points = []
    if len(x) >= MIN_MAPPED:
        tsne = TSNE(
            perplexity=min(MAX_PERPLEXITY, (len(x) - 1) / 3),
            init="pca" if x.shape[1] > 1 else "random",
            random_state=seed % 2**32,
        )
        points = tsne.fit_transform(x).tolist()
    return SpeakerMap(list(speakers), points, silhouette)


def cumulative_variance(points: ArrayLike) -> Variance | None:
    """PCA of [points, dim]."""
    x = _checked(points)
    if not np.ptp(x, axis=0).any():
        return None
    variances = np.linalg.eigvalsh(np.atleast_2d(np.cov(x.T)))[::-1].clip(0).cumsum()
    return Variance((variances / variances[-1]).tolist())


def _pooled(clip: LatentClip) -> NDArray[np.float64]:
    return clip.latents.mean(0, dtype=np.float64)


def _checked(points: ArrayLike) -> NDArray[np.float64]:
    x = np.asarray(points, np.float64)
    if x.ndim != 2 or not x.size or not np.isfinite(x).all():
        raise FasttokError(f"give finite points as [points, dim], not shape {list(x.shape)}")
    return x
