"""How a generated voice keeps to its prompt's over time: SphereVAE's segment similarities."""

from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fasttok.analysis.options import SEGMENT_SECONDS, SEGMENTS
from fasttok.analysis.predictors import SpeakerModel
from fasttok.analysis.quality import SPEECH_RATE, at_speech_rate
from fasttok.errors import FasttokError

LATE_SEGMENTS = 3
MAX_SECONDS = 60  # that a speaker model hears at once; attention's memory grows with the square
SEGMENT_SAMPLES = SEGMENT_SECONDS * SPEECH_RATE


@dataclass(frozen=True)
class SegmentSimilarity:
    """Cosines with the prompt's speaker embedding."""

    segments: list[float]  # of the first nine whole segments of 3 s, or as many as there are
    f_sim: float  # the first
    l_sim: float  # the last
    m_sim: float  # their mean
    sim_late: float | None  # the mean of the last three, if there are three


def segment_similarity(
    generated: ArrayLike,
    prompt: ArrayLike,
    sample_rate: int,
    model: SpeakerModel,
    prompt_rate: int | None = None,
) -> SegmentSimilarity:
    """Both are mono clips. The prompt is at `sample_rate` too, unless `prompt_rate` is given."""
    voice = voice_of(prompt, sample_rate if prompt_rate is None else prompt_rate, model)
    return against_voice(generated, sample_rate, voice, model)


def voice_of(wave: ArrayLike, sample_rate: int, model: SpeakerModel) -> NDArray[np.float64]:
    return model.embed(at_speech_rate(wave, sample_rate)[: MAX_SECONDS * SPEECH_RATE], SPEECH_RATE)


def against_voice(
    generated: ArrayLike, sample_rate: int, voice: NDArray[np.float64], model: SpeakerModel
) -> SegmentSimilarity:
    wave = at_speech_rate(generated, sample_rate)
    if not (count := min(SEGMENTS, len(wave) // SEGMENT_SAMPLES)):
        raise FasttokError(
            f"the audio lasts {len(wave) / SPEECH_RATE:.2f} s, and a segment is {SEGMENT_SECONDS} s"
        )
    pieces = wave[: count * SEGMENT_SAMPLES].reshape(count, -1)
    cosines = [float(voice @ model.embed(piece, SPEECH_RATE)) for piece in pieces]
    late = fmean(cosines[-LATE_SEGMENTS:]) if count >= LATE_SEGMENTS else None
    return SegmentSimilarity(cosines, cosines[0], cosines[-1], fmean(cosines), late)
