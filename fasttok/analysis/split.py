"""Clips to train on and clips to hold out, of other speakers wherever they are named."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from fasttok.analysis.language_model import held_out_speakers
from fasttok.analysis.latent_sample import LatentClip
from fasttok.analysis.sample import Clip

AnyClip = TypeVar("AnyClip", Clip, LatentClip)


@dataclass(frozen=True)
class Split(Generic[AnyClip]):
    train: list[AnyClip]
    held_out: list[AnyClip]
    by_speaker: bool

    @property
    def held_out_speakers(self) -> tuple[str, ...]:
        """None if the split had to be by clip."""
        names = {str(clip.speaker) for clip in self.held_out}
        return tuple(sorted(names)) if self.by_speaker else ()


def random_split(clips: Sequence[AnyClip], seed: int) -> Split[AnyClip]:
    groups = [clip.speaker or "" for clip in clips]
    chosen = held_out_speakers(groups, seed)
    by_speaker = all(groups) and bool(chosen)
    if not by_speaker:
        groups = [clip.id for clip in clips]
        chosen = held_out_speakers(groups, seed)
    train = [clip for clip, group in zip(clips, groups, strict=True) if group not in chosen]
    held = [clip for clip, group in zip(clips, groups, strict=True) if group in chosen]
    return Split(train, held, by_speaker)
