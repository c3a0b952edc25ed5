"""Whisper's transcripts, and their word and character error rates."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import jiwer
import opencc
import torch
from numpy.typing import ArrayLike
from transformers import WhisperForConditionalGeneration, WhisperProcessor, logging
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from fasttok.analysis.models import loading, model_folder
from fasttok.analysis.options import WHISPER
from fasttok.analysis.quality import SPEECH_RATE, at_speech_rate
from fasttok.analysis.text import words
from fasttok.errors import FasttokError

BATCH = 8
WINDOW_SECONDS = 30


@dataclass(frozen=True)
class ErrorRates:
    """Edits over the references' length, summed over clips: a fraction, which can pass 1."""

    wer: float  # in scripts without spaces, each character is a word
    cer: float  # spaces are not counted
    words: int
    characters: int


def error_rates(
    references: Sequence[str],
    hypotheses: Sequence[str],
    language: str | Sequence[str] = "en",
    spellings: Mapping[str, str] | None = None,
) -> ErrorRates:
    """`language` is one for all clips, or one for each. `spellings` maps British to American."""
    if isinstance(references, str) or len(references) != len(hypotheses):
        raise FasttokError("give a list of references, and one hypothesis for each")
    languages = _languages(language, len(references))
    expected, heard = (
        [normalized(*pair, spellings) for pair in zip(texts, languages, strict=True)]
        for texts in (references, hypotheses)
    )
    if not any(expected):
        raise FasttokError("the reference transcripts hold no words")
    letters, heard_letters = ([text.replace(" ", "") for text in x] for x in (expected, heard))
    return ErrorRates(
        float(jiwer.wer(expected, heard)),
        float(jiwer.cer(letters, heard_letters)),
        sum(len(text.split()) for text in expected),
        sum(map(len, letters)),
    )


def normalized(text: str, language: str, spellings: Mapping[str, str] | None = None) -> str:
    """Words between single spaces, so that only what was said can differ."""
    if language == "en":
        text = EnglishTextNormalizer(spellings or {})(text.replace("\u2019", "'"))
    elif language in ("zh", "yue"):
        text = simplified(text)  # Whisper writes either script
    return " ".join(words(text))


def simplified(chinese: str) -> str:
    return str(_simplifier().convert(chinese))


def language_code(language: str) -> str:
    """Whisper's code for "en", "zh-CN" or "German"."""
    name = language.strip().lower()
    code = TO_LANGUAGE_CODE.get(name) or re.split("[-_]", name)[0]
    if code not in TO_LANGUAGE_CODE.values():
        raise FasttokError(f"Whisper knows no language {language!r}; give a code such as en or zh")
    return str(code)


class Whisper:
    """Greedy transcription by a Whisper model, from a Hugging Face id or a folder."""

    def __init__(self, model: str = WHISPER, device: str = "cpu") -> None:
        with loading(model), _quiet():
            weights = "model.safetensors", "model-*.safetensors"  # not large-v3's fp32 copy
            folder = model_folder(model, "*.json", "merges.txt", *weights)
            loaded: Any = WhisperForConditionalGeneration.from_pretrained(
                folder, use_safetensors=True, dtype=torch.float32, output_loading_info=True
            )
            if missing := loaded[1]["missing_keys"]:  # transformers leaves them random
                raise FasttokError(f"it lacks Whisper's weights, such as {min(missing)}")
            self._model = loaded[0].to(device)
            processor: Any = WhisperProcessor.from_pretrained(folder, trust_remote_code=False)
        self._extract, self._tokenizer = processor.feature_extractor, processor.tokenizer
        self._is_multilingual = getattr(self._model.generation_config, "is_multilingual", False)
        self.spellings: Mapping[str, str] = self._tokenizer.english_spelling_normalizer or {}

    def languages(self, waves: Sequence[ArrayLike], sample_rate: int) -> list[str]:
        """The language that Whisper hears in each clip."""
        if not self._is_multilingual:
            return ["en"] * len(waves)
        found = []
        for wave in waves:
            features = self._inputs([at_speech_rate(wave, sample_rate)])["input_features"]
            token = self._tokenizer.convert_ids_to_tokens(
                int(self._model.detect_language(features))
            )
            found.append(token.strip("<|>"))
        return found

    def transcribe(
        self, waves: Sequence[ArrayLike], sample_rate: int, language: str | Sequence[str] = "en"
    ) -> list[str]:
        """`waves` are mono clips of any length."""
        clips = [at_speech_rate(wave, sample_rate) for wave in waves]
        languages, texts = _languages(language, len(clips)), [""] * len(clips)
        by_length = sorted(range(len(clips)), key=lambda i: len(clips[i]))
        short = [i for i in by_length if len(clips[i]) <= WINDOW_SECONDS * SPEECH_RATE]
        batches = [short[i : i + BATCH] for i in range(0, len(short), BATCH)]
        for batch in batches + [[i] for i in by_length[len(short) :]]:
            heard = self._generate([clips[i] for i in batch], [languages[i] for i in batch])
            for i, text in zip(batch, heard, strict=True):
                texts[i] = text
        return texts

    def _generate(self, clips: list[Any], languages: list[str]) -> list[str]:
        settings: dict[str, Any] = {"do_sample": False, "num_beams": 1}
        if self._is_multilingual:
            settings |= {"language": languages, "task": "transcribe"}
        if max(map(len, clips)) > WINDOW_SECONDS * SPEECH_RATE:
            settings["return_timestamps"] = True  # which moves the window along
        with _quiet():
            tokens = self._model.generate(**self._inputs(clips), **settings)
            texts = self._tokenizer.decode(tokens, skip_special_tokens=True)
        return [text.strip() for text in texts]

    def _inputs(self, clips: list[Any]) -> Any:
        window = WINDOW_SECONDS * SPEECH_RATE
        return self._extract(
            clips,
            sampling_rate=SPEECH_RATE,
            max_length=max(window, *map(len, clips)),
            return_attention_mask=True,
            return_tensors="pt",
        ).to(self._model.device)


def _languages(language: str | Sequence[str], clips: int) -> list[str]:
    return [*map(language_code, [language] * clips if isinstance(language, str) else language)]


@cache
def _simplifier() -> Any:
    return opencc.OpenCC("t2s")


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers warns on every call about Whisper's own published settings."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
