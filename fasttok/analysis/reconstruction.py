"""A sample of clips as they were recorded, and as each corpus's codec decodes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from fasttok.analysis.language_model import lot
from fasttok.analysis.options import Options
from fasttok.codecs.loading import load
from fasttok.codecs.waveform import Samples
from fasttok.corpus.output import record as records
from fasttok.corpus.output.tables import frame_tokens
from fasttok.corpus.reader import Corpus, TokenRecord
from fasttok.corpus.restore import model_of
from fasttok.corpus.waveforms import source_waveforms
from fasttok.errors import FasttokError

MAX_SECONDS = 30  # of a longer clip, only the start is scored
LONG_SECONDS = 600  # longer clips are read one at a time


@dataclass(frozen=True)
class Recordings:
    """One version of each sampled clip."""

    sample_rate: int
    waves: list[Samples]


@dataclass(frozen=True)
class Comparison:
    ids: list[str]
    texts: list[str | None]  # None also for a clip that was cut short
    original: Recordings
    decoded: list[Recordings]  # for each corpus


def reconstruct(corpora: Sequence[Corpus], audio: str, options: Options, device: str) -> Comparison:
    first = corpora[0]
    ids = _shared_ids(corpora, options.clips, options.seed)
    rate, clips = first.info["sample_rate"], [first[id] for id in ids]
    original = Recordings(rate, _originals(first, clips, audio))
    texts = [clip.text if clip.num_samples <= MAX_SECONDS * rate else None for clip in clips]
    seconds = {clip.id: clip.num_samples / rate for clip in clips}
    decoded = [
        _decoded(corpus, seconds, model, device)
        for corpus, model in zip(corpora, options.models or [None] * len(corpora), strict=True)
    ]
    return Comparison(ids, texts, original, decoded)


def _shared_ids(corpora: Sequence[Corpus], count: int, seed: int) -> list[str]:
    def lots(corpus: Corpus) -> NDArray[np.uint64]:
        return np.fromiter((lot(id, seed) for id in corpus), np.uint64)

    first = lots(corpora[0])
    shared = reduce(np.intersect1d, map(lots, corpora[1:]), np.unique(first))
    if not len(shared):
        raise FasttokError(
            "the corpora have no clip in common, so one --audio cannot serve them all; "
            "leave it out, or report on each alone"
        )
    return sorted(compress(corpora[0], np.isin(first, shared[-count:])))


def _originals(corpus: Corpus, clips: list[TokenRecord], audio: str) -> list[Samples]:
    rate, waves = corpus.info["sample_rate"], {}
    short = [clip for clip in clips if clip.num_samples <= LONG_SECONDS * rate]
    for group in filter(None, [short, *([clip] for clip in clips if clip not in short)]):
        found = source_waveforms(corpus, group, audio)
        for clip in group:
            if clip.id not in found or len(found[clip.id]) != clip.num_samples:
                raise FasttokError(
                    f"{clip.id} is not in {audio}, or has changed; give as --audio what "
                    f"{corpus.path} was made from, which was at {corpus.info['input']}"
                )
            waves[clip.id] = found[clip.id][: MAX_SECONDS * rate].copy()
    return [waves[clip.id] for clip in clips]


def _decoded(
    corpus: Corpus, seconds: dict[str, float], model: str | None, device: str
) -> Recordings:
    codec = load(model_of(corpus, model), corpus.codebooks, device)
    records.require_equal(corpus.folder, corpus.info, codec.describe(), records.MODEL_KEYS)
    rate, codes, lengths = codec.sample_rate, [], []
    per_frame = max(frame_tokens(corpus.info))
    for id, expected in seconds.items():
        clip = corpus[id]
        if abs(clip.num_samples / rate - expected) > 0.001:
            raise FasttokError(
                f"{id} lasts {clip.num_samples / rate:.2f} s in {corpus.path} but {expected:.2f} s "
                "in the first corpus; --audio compares tokens of the same audio"
            )
        lengths.append(min(clip.num_samples, MAX_SECONDS * rate))
        codes.append(clip.values[:, : -(-lengths[-1] // codec.frame_size) * per_frame].copy())
    waves = zip(codec.decode(codes), lengths, strict=True)
    # Clipped as a WAV file of it would be.
    return Recordings(rate, [wave[:length].clamp(-1, 1).cpu().numpy() for wave, length in waves])
