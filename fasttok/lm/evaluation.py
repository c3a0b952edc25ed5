"""A `SpeechLM`'s figures: error rates of ASR and TTS, StoryCloze accuracy, and loss a second."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch

from fasttok.corpus.reader import TokenRecord
from fasttok.errors import FasttokError, require_modules
from fasttok.lm.batches import Speech, codes_of
from fasttok.lm.clips import require_transcripts
from fasttok.lm.scoring import Block, score, stream_losses
from fasttok.lm.vocabulary import Tokens

if TYPE_CHECKING:
    from fasttok.analysis.recognition import ErrorRates, Whisper
    from fasttok.codecs.codec import Codec
    from fasttok.lm.model import SpeechLM

METRIC_MODULES = ("jiwer", "opencc", "pesq", "pystoi")
CHUNK = 256  # clips whose codes or samples are held at once


def asr_error_rates(
    model: "SpeechLM", tokens: Tokens, language: str = "en", limit: int | None = None
) -> "ErrorRates":
    """Over the clips that have a transcript, or the first `limit` of them."""
    require_modules("an error rate", "report", METRIC_MODULES)
    from fasttok.analysis.recognition import error_rates, language_code

    language, corpora = language_code(language), model.vocabulary.corpora(tokens)
    for corpus in corpora:
        require_transcripts(corpus)
    records = (x for corpus in corpora for x in corpus.values() if (x.text or "").strip())
    references, heard = list[str](), list[str]()
    chunk: list[TokenRecord]
    for chunk in _chunks(islice(records, limit)):
        references += [str(record.text) for record in chunk]
        heard += model.transcribe([*chunk])
    return error_rates(references, heard, language)


def tts_error_rates(
    model: "SpeechLM",
    texts: Sequence[str],
    codec: "Codec",
    whisper: "Whisper | None" = None,
    language: str = "en",
    **options: Any,
) -> "ErrorRates":
    """What Whisper hears when the model speaks `texts`. The `options` are `speak`'s."""
    require_modules("an error rate", "report", METRIC_MODULES)
    from fasttok.analysis.recognition import Whisper, error_rates, language_code

    model.vocabulary.require_codec(codec.describe(), "the codec is")
    if isinstance(texts, str):
        raise FasttokError("give a list of texts")
    language, heard = language_code(language), list[str]()
    whisper = whisper or Whisper(device=str(model.device))
    for chunk in _chunks(texts):
        waves = [wave.cpu() for wave in codec.decode(model.speak(chunk, **options))]
        heard += whisper.transcribe(waves, codec.sample_rate, language)
    return error_rates(texts, heard, language, whisper.spellings)


def story_cloze(
    model: "SpeechLM", stories: Iterable[tuple[Block | None, Block, Block]], mean: bool = True
) -> float:
    """The share of (context, right, wrong) whose right ending scores higher. A tie counts half."""
    wins = []
    for chunk in _chunks(stories):
        pairs = [(context, ending) for context, *endings in chunk for ending in endings]
        right, wrong = score(model, pairs, mean).view(len(chunk), 2).T
        wins.append(((right - wrong).sign() + 1) / 2)
    if not wins:
        raise FasttokError("there are no stories to score")
    return float(torch.cat(wins).double().mean())


def loss_per_second(model: "SpeechLM", speech: Iterable[Speech]) -> list[float]:
    """Each codebook's nats a second of audio. Their sum compares across codecs and rates."""
    nats, columns = torch.zeros(len(model.vocabulary.sizes), dtype=torch.float64), 0
    for chunk in _chunks(codes_of(x, model.vocabulary) for x in speech):
        nats += stream_losses(model, [(None, x) for x in chunk if x.size])[0][:, 1:].sum(0)
        columns += sum(codes.shape[1] for codes in chunk)
    if not columns:
        raise FasttokError("there is no audio to score")
    return (nats / columns * model.vocabulary.rate).tolist()


def _chunks(items: Iterable[Any]) -> Iterator[list[Any]]:
    rest = iter(items)
    return iter(lambda: [*islice(rest, CHUNK)], [])
