"""Scores of generated speech: its voice against the prompt's, and its words against the text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from fasttok.analysis import seedtts
from fasttok.analysis.options import SEGMENTS, SPEAKER_MODEL, WHISPER
from fasttok.analysis.predictors import SpeakerModel
from fasttok.analysis.quality import MIN_SECONDS, SPEECH_RATE
from fasttok.analysis.recognition import BATCH, Whisper, language_code
from fasttok.analysis.scores import Score, mean_score
from fasttok.analysis.seedtts import Utterance
from fasttok.analysis.similarity import SEGMENT_SAMPLES, SegmentSimilarity, against_voice, voice_of
from fasttok.codecs.waveform import Samples
from fasttok.corpus.audio import load_audio
from fasttok.corpus.restore import default_device
from fasttok.errors import FasttokError

FORMAT = 1
SEGMENT_METRICS = "f_sim", "l_sim", "m_sim", "sim_late"
Model = TypeVar("Model")


@dataclass
class ClipScores:
    name: str
    seconds: float | None = None  # None if its audio cannot be read
    similarity: float | None = None  # of the whole clip
    by_segment: SegmentSimilarity | None = None
    text: str | None = None
    heard: str | None = None
    language: str | None = None
    wer: float | None = None
    cer: float | None = None  # in its place, for Chinese and other scripts without spaces
    problem: str | None = None


@dataclass(frozen=True)
class GenerationScores:
    fasttok_drift: int  # the format; it comes first, and marks a file as one to write over
    metrics: dict[str, Score]  # means over the clips that each is defined for
    segments: list[Score]  # the similarity of each segment, over the clips that reach it
    models: dict[str, str]
    not_measured: dict[str, str]  # why a model could not be used
    clips: list[ClipScores]


def score_generation(
    utterances: Sequence[Utterance],
    speaker_model: str = SPEAKER_MODEL,
    whisper: str = WHISPER,
    language: str | None = None,
    device: str | None = None,
    announce: Callable[[str], None] = lambda stage: None,
) -> GenerationScores:
    """Without a `language`, a text with Chinese characters is Chinese and any other is English.

    A clip that cannot be scored has a `problem`, and the others are scored.
    """
    scorer = _Scorer(utterances, speaker_model, whisper, language, device)
    clips: list[ClipScores] = []
    for start in range(0, len(utterances), BATCH):
        announce(f"Scoring clip {start + 1:,} of {len(utterances):,}")
        clips += scorer.score(utterances[start : start + BATCH])
    curves = [clip.by_segment for clip in clips]
    values = {name: [*map(attrgetter(name), clips)] for name in ("wer", "cer", "similarity")}
    values |= {name: [x and getattr(x, name) for x in curves] for name in SEGMENT_METRICS}
    metrics = {name: score for name, each in values.items() if (score := mean_score(each))}
    if not metrics:
        raise FasttokError(f"no clip can be scored: {clips[0].problem}")
    by_segment = (
        mean_score([x.segments[i] if x and i < len(x.segments) else None for x in curves])
        for i in range(SEGMENTS)
    )
    segments = [score for score in by_segment if score]
    return GenerationScores(FORMAT, metrics, segments, scorer.models, scorer.not_measured, clips)


class _Scorer:
    def __init__(
        self,
        utterances: Sequence[Utterance],
        speaker_model: str,
        whisper: str,
        language: str | None,
        device: str | None,
    ) -> None:
        self._language = language and language_code(language)
        self.models: dict[str, str] = {}
        self.not_measured: dict[str, str] = {}
        self._speaker = self._whisper = None
        if any(utterance.prompt for utterance in utterances):
            self._speaker = self._loaded("speaker_model", speaker_model, SpeakerModel)
        if any(utterance.text for utterance in utterances):
            target = device or default_device()
            self._whisper = self._loaded("whisper", whisper, lambda name: Whisper(name, target))
        if not self.models:
            reasons = (
                f"{why} ({flag(key)} names another)" for key, why in self.not_measured.items()
            )
            raise FasttokError("; ".join(reasons) or "give clips, each with a prompt or a text")
        self._voices = cache(self._voice)

    def score(self, utterances: Sequence[Utterance]) -> list[ClipScores]:
        clips, spoken = [], []
        for utterance in utterances:
            clips.append(clip := ClipScores(utterance.name, text=utterance.text))
            try:
                wave = load_audio(utterance.audio, SPEECH_RATE).numpy()
                clip.seconds = len(wave) / SPEECH_RATE
                if utterance.text:
                    spoken.append((clip, utterance.text, wave))
                if utterance.prompt and self._speaker:
                    self._compare(clip, wave, utterance, self._speaker)
            except FasttokError as error:
                clip.problem = str(error)
        if spoken and self._whisper:
            self._recognise(spoken, self._whisper)
        return clips

    def _loaded(self, role: str, name: str, load: Callable[[str], Model]) -> Model | None:
        try:
            model = load(name)
        except FasttokError as error:
            self.not_measured[role] = str(error)
            return None
        self.models[role] = name
        return model

    def _voice(self, prompt: str, model: SpeakerModel) -> NDArray[np.float64]:
        wave = load_audio(prompt, SPEECH_RATE).numpy()
        return voice_of(_long_enough(wave, prompt), SPEECH_RATE, model)

    def _compare(
        self, clip: ClipScores, wave: Samples, utterance: Utterance, model: SpeakerModel
    ) -> None:
        voice = self._voices(utterance.prompt, model)
        whole = voice_of(_long_enough(wave, utterance.audio), SPEECH_RATE, model)
        clip.similarity = float(voice @ whole)
        if len(wave) >= SEGMENT_SAMPLES:
            clip.by_segment = against_voice(wave, SPEECH_RATE, voice, model)

    def _recognise(self, spoken: list[tuple[ClipScores, str, Samples]], whisper: Whisper) -> None:
        languages = [self._language or seedtts.language_of(text) for _, text, _ in spoken]
        heard = whisper.transcribe([wave for *_, wave in spoken], SPEECH_RATE, languages)
        for (clip, text, wave), language, words in zip(spoken, languages, heard, strict=True):
            # Whisper invents words for no sound at all.
            clip.language, clip.heard = language, words if wave.any() else ""
            metric = "cer" if language in seedtts.BY_CHARACTER else "wer"
            setattr(clip, metric, seedtts.error_rate(text, clip.heard, language))


def flag(role: str) -> str:
    return "--" + role.replace("_", "-")


def _long_enough(wave: Samples, name: str) -> Samples:
    if len(wave) < MIN_SECONDS * SPEECH_RATE:
        raise FasttokError(f"{name}: a speaker model needs at least {MIN_SECONDS} s of audio")
    return wave
