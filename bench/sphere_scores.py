"""Scores a continuous bottleneck of Mimi on speakers that it never heard."""

from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import torch
from experiment import split_speakers

from fasttok.analysis import quality
from fasttok.analysis.latent_sample import Latents
from fasttok.corpus.waveforms import read_waveforms
from fasttok.engine import backends

METRICS = {"STOI": quality.stoi, "PESQ": quality.pesq, "Mel distance": quality.mel_distance}


@dataclass
class Clip:
    speaker: str
    wave: np.ndarray
    rows: torch.Tensor  # the frozen encoder's, which every variant shares
    codes: torch.Tensor  # [frames, all of Mimi's codebooks]


class Scorer:
    def __init__(self, data, mimi, store, scored, decoded_clips):
        self.mimi, self.rate, self.clips = mimi, store.features.sample_rate, []
        for row, wave in sorted(read_waveforms(data, self.rate), key=lambda pair: pair[0].id):
            stored = store.read(store.add(row.id, row.speaker, torch.from_numpy(wave)))
            self.clips.append(Clip(row.speaker, wave, stored["latents"], stored["codes"]))
        speakers = {clip.speaker for clip in self.clips}
        self.tuning, self.test = split_speakers(speakers)
        self.train, self.scored = (
            sorted(speakers - {*self.tuning, *self.test}),
            getattr(self, scored),
        )
        held = [clip for clip in self.clips if clip.speaker in self.scored]
        picks = np.linspace(0, len(held), decoded_clips, endpoint=False).astype(int)
        self.decoded = [held[i] for i in np.unique(picks)]

    def minutes(self, speakers):
        return sum(len(c.wave) for c in self.clips if c.speaker in speakers) / self.rate / 60

    def latents(self, codec, clips):
        """As shards hold them, from the cached rows in place of the audio."""
        direction = codec.encode_direction()
        width = self.mimi.config.hidden_size
        head = replace(direction, layers=direction.layers[1:], input_rows=2, input_width=width)
        rows = backends.new_runner(head, "native", "exact").run_clips(clip.rows for clip in clips)
        return [codec.codes_of(x).half() for x in rows]

    def space(self, codec):
        pairs = zip(self.clips, self.latents(codec, self.clips), strict=True)
        clips = [(clip.speaker, latents) for clip, latents in pairs]
        return Latents(clips, codec.frame_rate, codec.bottleneck.kind == "sphere")

    def sound(self, codec):
        return self._scores(codec.decode(self.latents(codec, self.decoded)))

    def stock(self, codebooks):
        return self._scores(self.mimi.codec.decode([c.codes.T[:codebooks] for c in self.decoded]))

    def pca(self, values_a_second):
        """Of the decoder's input from all of Mimi's codebooks, fitted to the training speakers."""
        codec = self.mimi.codec

        def inputs(clip):
            return self.mimi.targets(clip.codes[None])[0][0]

        fitted = torch.cat([inputs(clip) for clip in self.clips if clip.speaker in self.train])
        axes = torch.linalg.eigh(fitted.T.cov())[1][:, -round(values_a_second / codec.frame_rate) :]
        mean = fitted.mean(0)
        decoder = replace(
            codec.decode_direction(),
            layers=codec.decoder,
            input_width=len(mean),
            input_dtype=mean.dtype,
        )
        kept = ((inputs(clip) - mean) @ axes @ axes.T + mean for clip in self.decoded)
        waves = backends.new_runner(decoder, "native", "exact").run_clips(kept)
        return self._scores([wave.flatten() for wave in waves])

    def _scores(self, waves):
        """For each metric, every clip's score."""
        pairs = list(zip(self.decoded, waves, strict=True))
        return {
            name: [metric(clip.wave, wave.numpy(), self.rate) for clip, wave in pairs]
            for name, metric in METRICS.items()
        }


def mean_score(scores):
    return fmean(score for score in scores if score is not None)
