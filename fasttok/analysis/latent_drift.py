"""How far a predictor that runs free leaves real latents, on a scale that all spaces share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fasttok.analysis.language_model import VALIDATION_SHARE
from fasttok.analysis.latent_predictor import train_predictor
from fasttok.analysis.latent_sample import Catalog, LatentClip, Latents, Speakers
from fasttok.analysis.options import SEGMENT_SECONDS, SEGMENTS, Options
from fasttok.analysis.split import Split, random_split
from fasttok.codecs import latent_rows
from fasttok.corpus.reader import Corpus
from fasttok.errors import FasttokError

MAX_RUNS = 64
MIN_SEGMENTS = 16  # to train on, and as many held out
MAX_VALIDATION_SEGMENTS = 64


@dataclass(frozen=True)
class Curve:
    """One value for each segment, over all runs."""

    norm: list[float]  # the mean, as a multiple of the prompts'
    distance: list[float]  # from real latents: 0 for the prompts, 1 for latents stuck at the mean


@dataclass(frozen=True)
class Drift:
    seconds: list[int]  # at which each segment ends
    free: Curve
    projected: Curve | None  # for a sphere, with each sample put back on it
    other_voices: float  # the distance of real training latents: of forgetting the voice alone
    explained: float  # the share of held-out variance that is predicted one frame ahead
    runs: int
    train_seconds: float
    held_out_seconds: float
    held_out_speakers: tuple[str, ...]  # none if the split had to be by clip


def latent_drift(
    latents: Corpus | Latents,
    train_speakers: Speakers = None,
    test_speakers: Speakers = None,
    steps: int = Options.drift_steps,
    seed: int = 0,
) -> Drift:
    """Train a predictor on some speakers, and let it run free from prompts of the others.

    Give both lists, or neither for a random split.
    """
    catalog = Catalog(latents, seed)
    if train_speakers is None and test_speakers is None:
        return drift_of(random_split(catalog.sample(), seed), catalog, steps, seed)
    if train_speakers is None or test_speakers is None:
        raise FasttokError("give both train_speakers and test_speakers, or neither")
    split = Split(catalog.sample(train_speakers), catalog.sample(test_speakers), True)
    if both := set(train_speakers) & set(test_speakers):
        raise FasttokError(f"speaker {min(both)!r} is both trained on and held out")
    return drift_of(split, catalog, steps, seed)


def drift_of(split: Split[LatentClip], space: Catalog, steps: int, seed: int) -> Drift:
    if steps < 1:
        raise FasttokError("the predictor needs at least 1 step")
    length = round(SEGMENT_SECONDS * space.rate)
    clips, held = (
        [torch.from_numpy(clip.latents).float() for clip in part if len(clip.latents) >= length]
        for part in (split.train, split.held_out)
    )
    counts = [sum(len(clip) // length for clip in part) for part in (clips, held)]
    if min(counts) < MIN_SEGMENTS:
        raise FasttokError(
            f"drift needs {MIN_SEGMENTS} whole segments of {SEGMENT_SECONDS} s to train on and as "
            f"many held out, not {counts[0]} and {counts[1]}"
        )
    real, runs = _shuffled_segments(held, length, seed), min(MAX_RUNS, counts[0], counts[1] // 2)
    prompts, scale = real[:runs], Scale(real[:runs], real[runs:])
    (other_voices,) = scale.curve(_shuffled_segments(clips, length, seed)[:runs]).distance
    spare = min(round(VALIDATION_SHARE * counts[0]), MAX_VALIDATION_SEGMENTS)
    clips, validation = _set_aside(clips, spare, length)
    model = train_predictor(clips, validation, space.rate, steps, seed)
    errors = model.expected(prompts[:, :-1]) - prompts[:, 1:]
    run = partial(model.run, prompts, SEGMENTS * length, seed)
    return Drift(
        seconds=[SEGMENT_SECONDS * (index + 1) for index in range(SEGMENTS)],
        free=scale.curve(run()),
        projected=scale.curve(run(_onto_sphere)) if space.sphere else None,
        other_voices=other_voices,
        explained=float(1 - errors.square().mean() / prompts.flatten(0, 1).var(0).mean()),
        runs=runs,
        train_seconds=sum(map(len, clips)) / space.rate,
        held_out_seconds=len(real) * length / space.rate,
        held_out_speakers=split.held_out_speakers,
    )


class Scale:
    """Scores runs against `reference`. It and `prompts` are real segments, [rows, frames, dim].

    The distance is Fréchet's, between Gaussians fitted to pairs of successive latents, so it also
    sees latents that change too fast or too slowly. The prompts are as many as the runs, and so
    score what the sample's size alone would give.
    """

    def __init__(self, prompts: Tensor, reference: Tensor) -> None:
        self._length, self._norm = prompts.shape[1], _mean_norm(prompts)
        self._mean, covariance = _pair_moments(reference)
        variances, axes = torch.linalg.eigh(covariance)
        self._root = axes * variances.clamp(min=0).sqrt()
        self._collapsed = float(covariance.trace())
        self._real = self.frechet(prompts)
        if self._collapsed <= self._real:
            raise FasttokError("the held-out latents vary too little to set a scale")

    def frechet(self, segments: Tensor) -> float:
        """Squared, as it is usually given."""
        mean, covariance = _pair_moments(segments)
        shared = torch.linalg.eigvalsh(self._root.T @ covariance @ self._root).clamp(min=0).sqrt()
        spread = covariance.trace() + self._collapsed - 2 * shared.sum()
        return float((mean - self._mean).square().sum() + spread)

    def curve(self, runs: Tensor) -> Curve:
        segments = runs.split(self._length, 1)
        return Curve(
            [_mean_norm(x) / self._norm for x in segments],
            [(self.frechet(x) - self._real) / (self._collapsed - self._real) for x in segments],
        )


def _shuffled_segments(clips: Sequence[Tensor], length: int, seed: int) -> Tensor:
    segments = torch.cat([clip.unfold(0, length, length).mT for clip in clips])
    return segments[torch.randperm(len(segments), generator=torch.Generator().manual_seed(seed))]


def _set_aside(clips: list[Tensor], count: int, length: int) -> tuple[list[Tensor], Tensor]:
    """The clips less their last `count` segments, and those segments."""
    clips, aside = list(clips), list[Tensor]()
    while len(aside) < count:
        last = clips[-1]
        aside.append(last[-length:])
        clips[-1:] = [last[:-length]] if len(last) >= 2 * length else []
    return clips, torch.stack(aside)


def _pair_moments(segments: Tensor) -> tuple[Tensor, Tensor]:
    pairs = torch.cat([segments[:, :-1], segments[:, 1:]], -1).flatten(0, 1).double()
    return pairs.mean(0), pairs.T.cov()


def _mean_norm(segments: Tensor) -> float:
    return float(segments.norm(dim=-1).mean())


def _onto_sphere(latents: Tensor) -> Tensor:
    return torch.from_numpy(latent_rows.means(latents.numpy(), "sphere", latents.shape[-1]))
