"""The language model's part of a report: a corpus's sample, split by speaker and learned."""

from dataclasses import dataclass, replace
from itertools import accumulate

from fasttok.analysis.language_model import BATCH, WINDOW, Learnability, learnability
from fasttok.analysis.options import Options
from fasttok.analysis.sample import Clip
from fasttok.analysis.split import random_split
from fasttok.errors import FasttokError

MAX_HELD_OUT_SECONDS = 1800


@dataclass(frozen=True)
class Learning:
    result: Learnability | None = None
    not_measured: str | None = None  # the reason
    held_out_clips: int = 0
    held_out_speakers: tuple[str, ...] = ()  # none if the split had to be by clip


def sample_seconds(options: Options) -> float:
    """Enough that training at 12.5 Hz seldom sees a token twice. The same at any rate."""
    return max(options.steps, Options.steps) * BATCH * WINDOW / 10


def learn(clips: list[Clip], size: int, rate: float, options: Options) -> Learning:
    if not options.steps:
        return Learning(not_measured="--steps is 0")
    split = random_split(clips, options.seed)
    train, held = split.train, split.held_out
    ends = accumulate(len(clip.tokens) / rate for clip in held)
    held = held[: 1 + sum(end < MAX_HELD_OUT_SECONDS for end in ends)]
    try:
        train_tokens, held_tokens = ([clip.tokens for clip in part] for part in (train, held))
        result = learnability(train_tokens, held_tokens, size, rate, options.steps, options.seed)
    except FasttokError as error:
        return Learning(not_measured=str(error))
    return Learning(result, None, len(held), replace(split, held_out=held).held_out_speakers)
