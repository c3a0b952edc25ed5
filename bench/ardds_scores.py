"""Scores one tokenizer on speakers that it never heard."""

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from statistics import fmean

import numpy as np
import torch
from ardds_probe import probe
from experiment import split_speakers

from fasttok.analysis import quality
from fasttok.analysis.language_model import learnability
from fasttok.analysis.recognition import Whisper, error_rates
from fasttok.analysis.usage import code_usage
from fasttok.corpus.waveforms import read_waveforms
from fasttok.nn.split_rvq import branch_input


@dataclass
class Clip:
    speaker: str
    text: str
    wave: np.ndarray
    latents: torch.Tensor  # the frozen encoder's, which every variant shares


class Scorer:
    def __init__(self, data, store, scored, decoded_clips, whisper):
        self.rate, self._whisper = store.features.sample_rate, whisper
        clips = []
        for row, wave in sorted(read_waveforms(data, self.rate), key=lambda pair: pair[0].id):
            stored = store.add(row.id, row.speaker, torch.from_numpy(wave))
            clips.append(Clip(row.speaker, row.text, wave, store.read(stored)["latents"]))
        self.tuning, self.test = split_speakers(clip.speaker for clip in clips)
        self.train = [clip for clip in clips if clip.speaker not in self.tuning + self.test]
        self.held_out = [clip for clip in clips if clip.speaker in getattr(self, scored)]
        count = decoded_clips or len(self.held_out)
        picks = np.linspace(0, len(self.held_out), count, endpoint=False).astype(int)
        self.decoded = [self.held_out[i] for i in np.unique(picks)]

    @cached_property
    def whisper(self):
        return Whisper(self._whisper)

    def scale(self):
        parts = {"train": self.train, "scored": self.held_out, "decoded": self.decoded}
        return {
            name: {
                "speakers": len({clip.speaker for clip in clips}),
                "clips": len(clips),
                "minutes": sum(len(clip.wave) for clip in clips) / self.rate / 60,
                "words": sum(len(clip.text.split()) for clip in clips),
            }
            for name, clips in parts.items()
        }

    @torch.no_grad()
    def first_streams(self, codec, clips):
        _, branch = next(codec.bottleneck.columns())
        inputs = (branch_input(branch, clip.latents[None]) for clip in clips)
        return [branch(x)[1][0, :: branch.windows[0], 0].contiguous() for x in inputs]

    def language(self, codec, seed):
        """What a fresh language model and the probe make of the first stream."""
        books = codec.describe()["codebooks"]
        size, rate = books[0]["size"], books[0]["rate"]
        train, held = (self.first_streams(codec, clips) for clips in (self.train, self.held_out))
        figures = {
            "bits_per_second": sum(book["rate"] * math.log2(book["size"]) for book in books),
            "language_model": asdict(learnability(train, held, size, rate, seed=seed)),
            "usage": code_usage(held, size).used / size,
            "streams": [stream.tolist() for stream in train + held],
        }
        return figures | self.probe(train, held, size, rate, seed)

    def probe(self, train, held, size, rate, seed):
        cer, loss = probe(
            [(stream, clip.text) for stream, clip in zip(train, self.train, strict=True)],
            [(stream, clip.text) for stream, clip in zip(held, self.held_out, strict=True)],
            size,
            rate,
            seed,
        )
        return {"probe_cer": cer, "probe_loss": loss}

    def chance(self, size, rate):
        """The probe's floor: random tokens."""
        torch.manual_seed(0)
        train, held = (
            [torch.randint(size, (math.ceil(len(c.wave) / self.rate * rate),)) for c in clips]
            for clips in (self.train, self.held_out)
        )
        return self.probe(train, held, size, rate, 0)

    def sound(self, codec):
        """Through the real decoder, on the engine."""
        with torch.no_grad():
            codes = [codec.bottleneck(clip.latents[None])[1][0].T for clip in self.decoded]
        waves = [wave.numpy() for wave in codec.decode(codes)]
        figures = {}
        for metric in (quality.stoi, quality.pesq):
            pairs = zip(self.decoded, waves, strict=True)
            scores = (metric(clip.wave, wave, self.rate) for clip, wave in pairs)
            figures[metric.__name__] = fmean(score for score in scores if score is not None)
        heard, spellings = self.whisper.transcribe(waves, self.rate), self.whisper.spellings
        rates = [
            error_rates([clip.text], [text], "en", spellings)
            for clip, text in zip(self.decoded, heard, strict=True)
        ]
        errors, words = [round(r.wer * r.words) for r in rates], [r.words for r in rates]
        return figures | {"errors": errors, "words": words, "heard": heard}
