"""Bounded random samples of a corpus of latents. Only the clips that are drawn are read."""

from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fasttok.analysis.language_model import lot
from fasttok.analysis.sample import MAX_CLIP_SECONDS
from fasttok.corpus.reader import Corpus
from fasttok.errors import FasttokError

MAX_CLIPS, MAX_SECONDS = 2000, 7200
MAX_SPEAKERS, SPEAKER_CLIPS, SPEAKER_SECONDS = 20, 30, 1800
ENOUGH_CLIPS = 5  # speakers with fewer come last

Places = NDArray[np.intp]  # of clips in the corpus's order
Speakers = Collection[str] | None  # None for all
_Entry = tuple[str, str | None, float]  # a clip's id, speaker and seconds
_Content = tuple[str, str | None, NDArray[Any], NDArray[Any] | None]  # latents, concentration


@dataclass(frozen=True)
class Latents:
    """Clips in memory, from any model. They stand wherever a corpus of latents does.

    Each is (speaker or None, latents [dim, frames]), perhaps with a concentration [frames] as well.
    """

    clips: Sequence[tuple[Any, ...]]
    rate: float  # latents per second
    sphere: bool = False  # of radius sqrt(dim)


@dataclass(frozen=True)
class LatentClip:
    lot: int
    id: str
    speaker: str | None
    latents: NDArray[np.floating]  # [frames, dim]
    concentration: NDArray[np.floating] | None


class Catalog:
    """Each clip's lot, speaker and length. Corpora with the same clips give the same samples."""

    def __init__(self, latents: Corpus | Latents, seed: int) -> None:
        self._source = _Memory(latents) if isinstance(latents, Latents) else _Shards(latents)
        self.rate, self.sphere, self._seed = self._source.rate, self._source.sphere, seed
        numbers: dict[str, int] = defaultdict(count(1).__next__, {"": 0})
        lots, speakers, lengths = array("Q"), array("q"), array("d")
        for id, speaker, seconds in self._source.entries():
            lots.append(lot(id, seed))
            speakers.append(numbers[speaker or ""])
            lengths.append(min(seconds, MAX_CLIP_SECONDS))
        self._numbers = {name: number for name, number in numbers.items() if name}
        self._speakers, self._seconds, order = (
            np.array(speakers),
            np.array(lengths),
            np.argsort(lots),
        )
        self._order = order[self._seconds[order] > 0]

    def sample(self, speakers: Speakers = None) -> list[LatentClip]:
        """Up to two hours, in random order."""
        places = self._first(self._of(speakers), MAX_CLIPS, MAX_SECONDS)
        if not len(places):
            of = "" if speakers is None else f" of the speakers {list(speakers)}"
            raise FasttokError(f"{self._source.name} holds no latents{of}")
        return sorted(self._read(places), key=attrgetter("lot"))

    def by_speaker(self, speakers: Speakers = None) -> Iterator[LatentClip]:
        """Several clips each of a few speakers. Without two who have two, as many random clips."""
        places = self._of(speakers)
        clips = np.bincount(self._speakers[places], minlength=len(self._numbers) + 1)
        ranked = sorted(
            (-min(clips[number], ENOUGH_CLIPS), lot(name, self._seed), number)
            for name, number in self._numbers.items()
            if clips[number] > 1
        )
        groups = [places[self._speakers[places] == rank[-1]] for rank in ranked[:MAX_SPEAKERS]]
        limits = SPEAKER_CLIPS, SPEAKER_SECONDS
        if len(groups) < 2:
            return self._read(self._first(places, *(MAX_SPEAKERS * limit for limit in limits)))
        return self._read(np.concatenate([self._first(group, *limits) for group in groups]))

    def _of(self, speakers: Speakers) -> Places:
        if speakers is None:
            return self._order
        if isinstance(speakers, str):
            raise FasttokError(f"give a list of speakers, such as [{speakers!r}]")
        if unknown := [name for name in speakers if name not in self._numbers]:
            example = next(iter(self._numbers), None)
            hint = f"its speakers look like {example!r}" if example else "it names none"
            raise FasttokError(f"{self._source.name} has no speaker {unknown[0]!r}; {hint}")
        wanted = [self._numbers[name] for name in speakers]
        return self._order[np.isin(self._speakers[self._order], wanted)]

    def _first(self, places: Places, clips: int, seconds: float) -> Places:
        places = places[:clips]
        return places[np.cumsum(self._seconds[places]) <= seconds]

    def _read(self, places: Places) -> Iterator[LatentClip]:
        longest = round(MAX_CLIP_SECONDS * self.rate)
        for id, speaker, values, kappa in self._source.read(places):
            latents = values.T[:longest].copy()
            kappa = None if kappa is None else kappa[:longest].copy()
            if not all(np.isfinite(x).all() for x in (latents, kappa) if x is not None):
                raise FasttokError(f"{self._source.name}: clip {id} holds NaN or infinity")
            yield LatentClip(lot(id, self._seed), id, speaker or None, latents, kappa)


class _Shards:
    def __init__(self, corpus: Corpus) -> None:
        if not isinstance(corpus, Corpus):
            raise FasttokError("give what fasttok.open_tokens returns, or Latents(clips, rate)")
        if not corpus.continuous:
            raise FasttokError(f"{corpus.path} holds tokens, not latents")
        self.name, space = corpus.path, corpus.info["latents"]
        self.rate, self.sphere = space["rate"], space["kind"] == "sphere"
        self._corpus, self._groups, self._starts = corpus, list(corpus.groups()), [0]

    def entries(self) -> Iterator[_Entry]:
        corpus, rate = self._corpus, self._corpus.info["sample_rate"]
        for group in self._groups:
            table = corpus.read_group(*group, ["id", "speaker", "num_samples"])
            (ids, speakers, samples), rows = table.to_pydict().values(), corpus.current_rows(*group)
            self._starts.append(self._starts[-1] + len(rows))
            yield from ((ids[row], speakers[row], samples[row] / rate) for row in rows)

    def read(self, places: Places) -> Iterator[_Content]:
        groups = np.searchsorted(self._starts, places, "right") - 1
        for group in np.unique(groups):
            records = self._corpus.records(*self._groups[group])
            for place in places[groups == group]:
                clip = records[place - self._starts[group]]
                yield clip.id, clip.speaker, clip.latents, clip.concentration


class _Memory:
    name = "the list"

    def __init__(self, latents: Latents) -> None:
        self._clips, self.rate, self.sphere = latents.clips, latents.rate, latents.sphere
        if not self.rate >= 1:
            raise FasttokError(f"the rate is {self.rate}; give the latents per second, at least 1")

    def entries(self) -> Iterator[_Entry]:
        for place, (speaker, latents, *_) in enumerate(self._clips):
            if latents.ndim != 2 or len(latents) != len(self._clips[0][1]):
                raise FasttokError(
                    f"clip {place} has shape {list(latents.shape)}; each must be [dim, frames], "
                    "with the same dim"
                )
            yield str(place), speaker, latents.shape[1] / self.rate

    def read(self, places: Places) -> Iterator[_Content]:
        for place in places:
            speaker, *arrays = self._clips[place]
            latents, *kappa = (
                torch.as_tensor(x).detach().float().cpu().numpy() for x in arrays if x is not None
            )
            yield str(place), speaker, latents, kappa[0] if kappa else None
