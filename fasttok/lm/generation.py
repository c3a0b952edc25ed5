"""Text from audio and audio from text, a step at a time over a key/value cache."""

import math
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fasttok.corpus.reader import TokenRecord
from fasttok.errors import FasttokError
from fasttok.lm.batches import Speech, by_length, codes_of, evaluating, stacked
from fasttok.lm.layout import Ids
from fasttok.lm.sequences import Document, encode
from fasttok.lm.vocabulary import Vocabulary

if TYPE_CHECKING:
    from fasttok.codecs.streams import DecodeStream
    from fasttok.lm.model import SpeechLM

TEXT_TOKENS_A_SECOND = 25  # fast Mandarin, at three bytes a character


class CutShortWarning(UserWarning):
    """Generation reached its limit before the model chose to end."""


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.8  # 0 takes the likeliest code
    top_k: int = 50
    max_seconds: float = 60.0
    seed: int | None = None  # None draws from torch's global generator

    def __post_init__(self) -> None:
        if not (self.temperature >= 0 and self.top_k >= 1 and 0 < self.max_seconds < math.inf):
            raise FasttokError(f"{self} needs a temperature from 0, and positive limits")

    def draw(self, logits: Tensor, dice: torch.Generator | None) -> Tensor:
        if self.temperature == 0:
            return logits.argmax(-1)
        best, classes = logits.float().topk(min(self.top_k, logits.shape[-1]))
        shares = (best / self.temperature).softmax(-1).flatten(0, -2)
        picks = torch.multinomial(shares, 1, generator=dice).view(*classes.shape[:-1], 1)
        return classes.gather(-1, picks)[..., 0]


def speech_prompt(vocabulary: Vocabulary, text: str, voice: Any) -> Document:
    """A document whose last block, of audio, is to be continued."""
    tokenizer = vocabulary.require_text("speaking")
    if not isinstance(text, str) or not text.strip():
        raise FasttokError(f"the text to speak is {text!r}")
    if voice is None:
        return Document("tts", [tokenizer.encode(text), _no_audio(vocabulary)])
    voice = (voice.text, voice) if isinstance(voice, TokenRecord) else voice
    if not (isinstance(voice, tuple | list) and len(voice) == 2 and isinstance(voice[0], str)):
        raise FasttokError("a voice is a record with a transcript, or a pair (transcript, codes)")
    return Document("tts", [tokenizer.encode(f"{voice[0]} {text}"), codes_of(voice[1], vocabulary)])


def continuation_prompt(vocabulary: Vocabulary, speech: Speech) -> Document:
    return Document("interleaved", [codes_of(speech, vocabulary), _no_audio(vocabulary)])


@torch.no_grad()
def transcribe(
    model: "SpeechLM", speech: Sequence[Speech], max_tokens: int | None, batch: int
) -> list[str]:
    vocabulary = model.vocabulary
    tokenizer = vocabulary.require_text("transcribing")
    clips, texts = [codes_of(x, vocabulary) for x in speech], [""] * len(speech)
    with evaluating(model):
        for chosen in by_length([codes.shape[1] for codes in clips], batch):
            found = _text_ids(model, [clips[n] for n in chosen], tokenizer.size, max_tokens)
            for number, ids in zip(chosen, found, strict=True):
                texts[number] = tokenizer.decode(ids)
    return texts


def speak(
    model: "SpeechLM", prompts: Sequence[Document], sampling: Sampling, batch: int
) -> list[Tensor]:
    found, dice = dict[int, Tensor](), _dice(model, sampling)
    for chosen in by_length([prompt.blocks[0].shape[-1] for prompt in prompts], batch):
        columns = torch.stack([*_columns(model, [prompts[n] for n in chosen], sampling, dice)], -1)
        found |= {n: codes[:, codes[0] >= 0] for n, codes in zip(chosen, columns, strict=True)}
    return [found[number] for number in range(len(prompts))]


def stream(
    model: "SpeechLM", prompt: Document, sampling: Sampling, decoder: "DecodeStream"
) -> Iterator[Tensor]:
    for column in _columns(model, [prompt], sampling, _dice(model, sampling)):
        if len(wave := decoder.push(column.T)):
            yield wave


class _Context:
    """Prompts of any lengths that go on in lockstep. `hidden` predicts the next step."""

    def __init__(self, model: "SpeechLM", prompts: Sequence[Ids]) -> None:
        from transformers import DynamicCache

        self._model, self._cache = model, DynamicCache(config=model.language_model.config)
        present = [np.ones(prompt.shape[1]) for prompt in prompts]
        self._mask = stacked(present, 0, model.device, left=True)
        self._positions = (self._mask.cumsum(1) - 1).clamp(min=0)
        self._run(stacked(prompts, model.vocabulary.markers.pad, model.device, left=True))

    def append(self, ids: Tensor) -> None:
        """[rows, streams]"""
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self._positions = self._positions[:, -1:] + 1
        self._run(ids[..., None])

    def _run(self, ids: Tensor) -> None:
        self.hidden = self._model.hidden_states(ids, self._positions, self._mask, self._cache)[
            :, -1
        ]


def _text_ids(
    model: "SpeechLM", clips: Sequence[Ids], text_size: int, max_tokens: int | None
) -> list[list[int]]:
    vocabulary, markers = model.vocabulary, model.vocabulary.markers
    documents = (Document("asr", [codes, np.zeros(0, np.int32)]) for codes in clips)
    context = _Context(model, [encode([x], vocabulary).ids[:, :-1] for x in documents])
    seconds = [codes.shape[1] / vocabulary.rate for codes in clips]
    limits = [16 + TEXT_TOKENS_A_SECOND * x if max_tokens is None else max_tokens for x in seconds]
    texts, open_rows = [list[int]() for _ in clips], set(range(len(clips)))
    ids = torch.full((len(clips), 1 + len(vocabulary.sizes)), markers.pad, device=model.device)
    end_class = markers.end - markers.pad - len(markers)  # from the last class
    while True:
        logits = model.text_logits(context.hidden)
        best, ids[:, 0] = logits[:, :text_size].max(-1)
        ends, tokens = (logits[:, end_class] >= best).tolist(), ids[:, 0].tolist()
        for row in sorted(open_rows):
            if not ends[row] and len(texts[row]) < limits[row]:
                texts[row].append(tokens[row])
                continue
            open_rows.remove(row)
            if not ends[row]:
                warnings.warn("a transcript was cut at max_tokens", CutShortWarning, stacklevel=1)
        if not open_rows:
            return texts
        context.append(ids)


@torch.no_grad()
def _columns(
    model: "SpeechLM", prompts: Sequence[Document], sampling: Sampling, dice: torch.Generator | None
) -> Iterator[Tensor]:
    """Each new column of codes as it is completed: [rows, codebooks], -1 once a row has ended."""
    vocabulary, device = model.vocabulary, model.device
    markers, frame, books = vocabulary.markers, vocabulary.frame_columns, len(vocabulary.sizes)
    limit = math.ceil(sampling.max_seconds * vocabulary.rate / frame) * frame
    past, known = zip(*(_parted(prompt, vocabulary) for prompt in prompts), strict=True)
    given = stacked(known, markers.pad, device)  # text that leads, and a prompt's delayed codes
    delays, stop_class = torch.arange(books, device=device), vocabulary.sizes[0]
    offsets, repeats = (
        torch.tensor(x, device=device) for x in (vocabulary.offsets, vocabulary.repeats)
    )
    ends = torch.full((len(prompts), 1), limit, device=device)  # each row's number of columns
    recent = deque([torch.zeros(len(prompts), books, dtype=torch.int64, device=device)], books)
    with evaluating(model):
        context = _Context(model, past)
        for step in count():
            logits = [head(context.hidden).T for head in model.audio_heads]
            if step == 0 or step % frame:  # speech ends only after a whole frame
                logits[0][stop_class] = -math.inf
            drawn = sampling.draw(
                pad_sequence(logits, padding_value=-math.inf).permute(2, 1, 0), dice
            )
            stops = drawn[:, :1] == stop_class
            if step == limit and ((ends == limit) & ~stops).any():
                warnings.warn("speech was cut at max_seconds", CutShortWarning, stacklevel=1)
            ends, columns = ends.where(~stops, ends.clamp(max=step)), step - delays
            recent.append(codes := drawn.where(columns % repeats == 0, recent[-1]))
            if (column := step - books + 1) >= 0:
                if (column >= ends).all():
                    return
                whole = torch.stack([x[:, book] for book, x in enumerate(recent)], 1)
                yield whole.where(column < ends, -1)
            ids = given[..., min(step, given.shape[-1] - 1)].clone()
            audio = (codes + offsets).where(columns < ends, markers.pad)
            ids[:, 1:] = audio.where(columns >= 0, ids[:, 1:])
            ids[:, 1:2].masked_fill_(ends == step, markers.stop)
            context.append(ids)


def _parted(prompt: Document, vocabulary: Vocabulary) -> tuple[Ids, Ids]:
    """The steps before the first new code, and what is known of later ones, ending in padding."""
    ids, markers = encode([prompt], vocabulary).ids, vocabulary.markers
    ids[0, -1] = markers.pad  # in place of <end>
    first_new = np.flatnonzero(ids[1] == markers.stop)[-1]
    return ids[:, :first_new], ids[:, first_new:]


def _no_audio(vocabulary: Vocabulary) -> Ids:
    return np.zeros((len(vocabulary.sizes), 0), np.int32)


def _dice(model: "SpeechLM", sampling: Sampling) -> torch.Generator | None:
    return (
        None if sampling.seed is None else torch.Generator(model.device).manual_seed(sampling.seed)
    )
