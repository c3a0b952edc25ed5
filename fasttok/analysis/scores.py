"""Every quality metric over a sample of clips. One that cannot be had says why."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean, stdev

from fasttok.analysis import quality
from fasttok.analysis.options import Options
from fasttok.analysis.predictors import SpeakerModel, Utmos
from fasttok.analysis.quality import MIN_SECONDS, SPEECH_RATE, at_speech_rate
from fasttok.analysis.recognition import Whisper, error_rates
from fasttok.analysis.reconstruction import MAX_SECONDS, Comparison
from fasttok.analysis.text import words
from fasttok.codecs.waveform import Samples
from fasttok.errors import FasttokError

Versions = list[list[Samples]]  # the original clips, then each corpus's, at 16 kHz


@dataclass(frozen=True)
class Score:
    value: float
    clips: int  # that it is defined for
    standard_error: float | None = None
    by_clip: Sequence[float | None] = ()


@dataclass(frozen=True)
class Metric:
    source: str  # the library or model
    original: Score | None = None
    corpora: list[Score] = field(default_factory=list)
    not_measured: str | None = None  # the reason


@dataclass(frozen=True)
class Quality:
    ids: list[str]
    seconds: float
    metrics: dict[str, Metric]
    languages: list[str]  # that Whisper was told, for each clip
    heard: list[list[str]]  # by Whisper, in the original clips and then in each corpus's


def score(
    comparison: Comparison, options: Options, device: str, announce: Callable[[str], None]
) -> Quality:
    versions = [
        [at_speech_rate(wave, version.sample_rate) for wave in version.waves]
        for version in (comparison.original, *comparison.decoded)
    ]
    measures: dict[str, tuple[str, Callable[[Versions], list[Score | None]]]] = {
        "stoi": ("pystoi", partial(_against_original, quality.stoi)),
        "pesq": ("pesq, wide band", partial(_against_original, quality.pesq)),
        "mel_distance": ("7 scales, 16 kHz", partial(_against_original, quality.mel_distance)),
        "speaker_similarity": (options.speaker_model, partial(_similarity, options.speaker_model)),
        "utmos": (options.utmos_model, partial(_utmos, options.utmos_model)),
    }
    metrics = {}
    for name, (source, measure) in measures.items():
        announce(f"Measuring {name.replace('_', ' ')}")
        try:
            metrics[name] = _metric(source, measure(versions))
        except FasttokError as error:
            metrics[name] = Metric(source, not_measured=str(error))
    announce("Transcribing")
    try:
        errors, languages, heard = _recognition(versions, comparison.texts, options, device)
    except FasttokError as error:
        errors = dict.fromkeys(("wer", "cer"), Metric(options.whisper, not_measured=str(error)))
        languages, heard = [], []
    seconds = sum(map(len, versions[0])) / SPEECH_RATE
    return Quality(comparison.ids, seconds, metrics | errors, languages, heard)


def _metric(source: str, scores: Sequence[Score | None]) -> Metric:
    original, *corpora = scores
    if None in corpora:
        return Metric(source, not_measured="the clips are too short or hold no speech")
    return Metric(source, original, [score for score in corpora if score])


def mean_score(by_clip: Sequence[float | None]) -> Score | None:
    if not (values := [value for value in by_clip if value is not None]):
        return None
    error = stdev(values) / len(values) ** 0.5 if len(values) > 1 else None
    return Score(fmean(values), len(values), error, by_clip)


def _against_original(
    measure: Callable[[Samples, Samples, int], float | None], versions: Versions
) -> list[Score | None]:
    pairs = (zip(versions[0], waves, strict=True) for waves in versions[1:])
    return [None, *(mean_score([measure(x, y, SPEECH_RATE) for x, y in clips]) for clips in pairs)]


def _similarity(name: str, versions: Versions) -> list[Score | None]:
    model = SpeakerModel(name)
    voices = [model.embed(x, SPEECH_RATE) if _is_long_enough(x) else None for x in versions[0]]

    def cosines(waves: list[Samples]) -> list[float | None]:
        return [
            float(voice @ model.embed(y, SPEECH_RATE))
            if voice is not None and _is_long_enough(y)
            else None
            for voice, y in zip(voices, waves, strict=True)
        ]

    return [None, *(mean_score(cosines(waves)) for waves in versions[1:])]


def _utmos(name: str, versions: Versions) -> list[Score | None]:
    model = Utmos(name)
    return [
        mean_score([model.score(x, SPEECH_RATE) if _is_long_enough(x) else None for x in waves])
        for waves in versions
    ]


def _recognition(
    versions: Versions, texts: list[str | None], options: Options, device: str
) -> tuple[dict[str, Metric], list[str], list[list[str]]]:
    known = {row: text for row, text in enumerate(texts) if text and words(text)}
    if not known:
        raise FasttokError(f"no sampled clip of up to {MAX_SECONDS} s has a transcript")
    whisper = Whisper(options.whisper, device)
    if options.language:
        languages = [options.language] * len(texts)
    else:
        languages = whisper.languages(versions[0], SPEECH_RATE)
    heard = [whisper.transcribe(waves, SPEECH_RATE, languages) for waves in versions]
    references, spoken = list(known.values()), [languages[row] for row in known]
    rates = [
        error_rates(references, [guesses[row] for row in known], spoken, whisper.spellings)
        for guesses in heard
    ]
    metrics = {
        name: _metric(options.whisper, [Score(getattr(rate, name), len(known)) for rate in rates])
        for name in ("wer", "cer")
    }
    return metrics, languages, heard


def _is_long_enough(wave: Samples) -> bool:
    return len(wave) >= MIN_SECONDS * SPEECH_RATE
