"""A codec: an encoder, a bottleneck and a decoder, with the back end that runs them."""

import hashlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, overload

import torch
from torch import Tensor, nn

from fasttok.codecs import streams
from fasttok.codecs.inputs import Array, checked_audio, checked_codes, code_rows, padded_frames
from fasttok.codecs.streams import DecodeStream, EncodeStream, Stream
from fasttok.codecs.waveform import resampler
from fasttok.engine import backends
from fasttok.engine.runner import Direction, Runner
from fasttok.engine.weights_watch import WeightsWatch
from fasttok.errors import FasttokError
from fasttok.nn.split_rvq import Dequantize, Quantize, SplitRVQ
from fasttok.nn.streaming import Chain
from fasttok.nn.token_rows import to_columns

OVERFLOW = 'the audio overflows the GPU engine\'s range; use backend="torch"'
PIECE_SECONDS = 40  # for families that are not causal; LibriSpeech's longest clips stay whole


@dataclass
class Backbone:
    """What a family of codecs puts around its bottleneck."""

    encoder: Chain  # [B, samples, 1] -> [B, samples / hop, dim]
    decoder: Chain
    dim: int
    sample_rate: int
    hop: int
    # Around continuous latents, which are the encoder's rows:
    decoder_stride: int = 1  # latents to each row that the decoder reads
    frame_latents: int = 1
    causal: bool = True
    levels: tuple[int, ...] = ()  # of the FSQ, if it fits no other bottleneck
    # With a speech model inside: makes the layers that train to get its features back from tokens.
    semantic_decoder: Callable[[], Chain] | None = None

    def piece_frames(self, frame_size: int) -> int | None:
        return None if self.causal else max(PIECE_SECONDS * self.sample_rate // frame_size, 1)


@dataclass
class CodecOutput:
    audio: Tensor  # the input's shape
    codes: Tensor  # [..., codebooks, frames]
    losses: dict[str, Tensor]


class Codec(nn.Module):
    """`encode`, `decode` and the streams run on the back end; calling it runs under autograd.

    A frame of `frame_size` samples holds one token of the slowest codebook, and `frame_tokens[i]`
    of codebook i. Tensors of codes run at the fastest codebook's rate, and repeat slower tokens.
    Layers that are not causal need `piece_frames`: a clip is cut every so many frames, and each
    piece runs alone.
    """

    bottleneck: SplitRVQ

    def __init__(
        self,
        encoder: Chain,
        bottleneck: Any,
        decoder: Chain,
        sample_rate: int,
        frame_size: int,
        backend: str | None = None,
        precision: str = "exact",
        piece_frames: int | None = None,
    ) -> None:
        super().__init__()
        self.encoder, self.bottleneck, self.decoder = encoder, bottleneck, decoder
        self.sample_rate, self.frame_size = sample_rate, frame_size
        self.frame_tokens: list[int] = bottleneck.frame_tokens
        self.piece_frames = piece_frames
        self._backend, self._precision = backend, precision
        self._derived: dict[str, Any] = {}  # from the weights as `_watch` saw them
        self._watch: WeightsWatch | None = None

    @property
    def codebooks(self) -> int:
        return len(self.bottleneck.codebook_sizes)

    @property
    def frame_rate(self) -> float:
        """Of tensors of codes."""
        return self.sample_rate / self.frame_size * max(self.frame_tokens)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def backend(self) -> str:
        return backends.choose(
            self._backend, self.device, self._precision, causal=not self.piece_frames
        )

    def forward(self, wave: Tensor) -> CodecOutput:
        """Reconstruct [batch, samples] at the codec's rate. Call `train()` first to train it."""
        audio, codes, losses = self._reconstruct(wave)
        codes = codes[..., :: min(self.bottleneck.windows)]
        return CodecOutput(audio, codes, {"commitment": losses.sum()})

    @overload
    def encode(self, wave: Array, sample_rate: int | None = None) -> Tensor: ...
    @overload
    def encode(self, wave: list[Any], sample_rate: int | None = None) -> list[Tensor]: ...
    def encode(self, wave: Any, sample_rate: int | None = None) -> Tensor | list[Tensor]:
        """[batch, samples] -> [batch, codebooks, frames]; also without a batch, or list to list.

        Audio is resampled if `sample_rate` is not the codec's, and padded to a whole frame.
        """
        return self._encode(wave, sample_rate, self.codes_of)

    @overload
    def decode(self, codes: Array) -> Tensor: ...
    @overload
    def decode(self, codes: list[Any]) -> list[Tensor]: ...
    def decode(self, codes: Any) -> Tensor | list[Tensor]:
        """[batch, codebooks, frames] -> [batch, samples]; also without a batch, or list to list.

        The first few codebooks alone give coarser audio.
        """
        is_list = isinstance(codes, list | tuple)
        clips = [self.columns_of(x, not is_list) for x in (codes if is_list else [codes])]
        columns = [row for x in clips for row in (x if x.ndim == 3 else [x])]
        frames = self.decode_runner().run_clips(map(self.rows_of, columns))
        waves = [self.audio_of(x, len(own)) for x, own in zip(frames, columns, strict=True)]
        if is_list:
            return waves
        if waves:
            return torch.stack(waves) if clips[0].ndim == 3 else waves[0]
        return torch.empty(0, 0, dtype=torch.float32, device=self.device)

    def encode_stream(self, sample_rate: int | None = None) -> EncodeStream:
        return EncodeStream(self, sample_rate)

    def decode_stream(self) -> DecodeStream:
        return DecodeStream(self)

    def push(self, chunks: Mapping[Stream, Array]) -> dict[Stream, Tensor]:
        """Advance independent streams in one batched step. A stream left out is paused."""
        return streams.push(self, chunks)

    def encode_direction(self) -> Direction:
        layers = Chain(self.encoder, Quantize(self.bottleneck))
        width = sum(self.frame_tokens)
        return Direction(
            layers, self.frame_size, 1, torch.float32, width, torch.int32, self.piece_frames
        )

    def decode_direction(self) -> Direction:
        layers = Chain(Dequantize(self.bottleneck), self.decoder)
        width = sum(self.frame_tokens)
        return Direction(
            layers, 1, width, torch.int32, self.frame_size, torch.float32, self.piece_frames
        )

    def codes_of(self, rows: Tensor) -> Tensor:
        """An encode runner's [..., frames, tokens] -> int64 [..., codebooks, columns]."""
        if (rows < 0).any():  # how the CUDA engine marks such a frame
            raise FasttokError(OVERFLOW)
        columns = to_columns(rows, self.frame_tokens, max(self.frame_tokens))
        return columns.mT.to(torch.int64, memory_format=torch.contiguous_format)

    def columns_of(self, codes: Array, batched: bool = True) -> Tensor:
        """What a user gives to be decoded, checked: [..., columns, codebooks]."""
        return checked_codes(codes, self.bottleneck.codebook_sizes, batched)

    def rows_of(self, columns: Tensor) -> Tensor:
        """[..., columns, codebooks] -> a decode runner's [..., frames, tokens]."""
        return code_rows(columns, self.frame_tokens)

    def audio_of(self, frames: Tensor, columns: int) -> Tensor:
        """A decode runner's [..., frames, frame_size] -> the samples of so many columns."""
        return frames.flatten(-2)[..., : columns * self.frame_size // max(self.frame_tokens)]

    def encode_runner(self) -> Runner:
        return self._runner(self.encode_direction)

    def decode_runner(self) -> Runner:
        return self._runner(self.decode_direction)

    def describe(self) -> dict[str, Any]:
        """Everything about the codec that its tokens depend on, ready for JSON."""
        return {
            "weights": self._kept("hash", self._weights_hash),
            "backend": self.backend,
            "device": backends.device_kind(self.backend, self.device),
            "precision": self._precision,
            "sample_rate": self.sample_rate,
            "frame_size": self.frame_size,
            **({"piece_frames": self.piece_frames} if self.piece_frames else {}),
            **self._vocabulary(),
        }

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_derived": {}, "_watch": None}

    def _vocabulary(self) -> dict[str, Any]:
        books = zip(self.bottleneck.codebook_sizes, self.frame_tokens, strict=True)
        rate = self.sample_rate / self.frame_size
        return {"codebooks": [{"size": size, "rate": rate * tokens} for size, tokens in books]}

    def _codebook_tensors(self) -> list[Tensor]:
        return [branch.codebooks for _, branch in self.bottleneck.columns()]

    def _reconstruct(self, wave: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The audio, and the bottleneck's values [..., width, steps] and losses."""
        wave = checked_audio(wave)
        rows = padded_frames(torch.atleast_2d(wave), self.frame_size).flatten(1)[..., None]
        output, values, losses = self.bottleneck(self.encoder(rows.to(next(self.parameters()))))
        audio = self.decoder(output)[:, : wave.shape[-1], 0]
        return audio.reshape(wave.shape), values.mT if wave.ndim == 2 else values[0].mT, losses

    def _encode(
        self, wave: Any, sample_rate: int | None, finish: Callable[[Tensor], Tensor]
    ) -> Tensor | list[Tensor]:
        is_list, runner = isinstance(wave, list | tuple), self.encode_runner()
        clips = [checked_audio(x, batched=not is_list) for x in (wave if is_list else [wave])]
        frames = (self._frames_of(row, sample_rate) for x in clips for row in torch.atleast_2d(x))
        results = [finish(rows) for rows in runner.run_clips(frames)]
        if is_list:
            return results
        if results:
            return torch.stack(results) if clips[0].ndim == 2 else results[0]
        (nothing,) = runner.run_clips([torch.empty(0, self.frame_size).float()])
        return finish(nothing)[None][:0]

    def _runner(self, direction: Callable[[], Direction]) -> Runner:
        return self._kept(
            direction.__name__,
            lambda: backends.new_runner(direction(), self.backend, self._precision),
        )

    def _kept(self, name: str, make: Callable[[], Any]) -> Any:
        """What `make` gives, made again only once the weights have changed."""
        if self._watch is None or self._watch.changed():
            self._derived, self._watch = {}, WeightsWatch(self)
        derived = self._derived
        if name not in derived:
            derived[name] = make()
        return derived[name]

    def _frames_of(self, wave: Tensor, sample_rate: int | None) -> Tensor:
        wave = wave.detach()
        if sample_rate is not None and sample_rate != self.sample_rate:
            stream = resampler(sample_rate, self.sample_rate)
            wave = torch.from_numpy(stream.resample_chunk(wave.cpu().contiguous().numpy(), True))
        return padded_frames(wave, self.frame_size)

    def _weights_hash(self) -> str:
        """Of the values alone, in sorted order, so that renaming a layer keeps shards valid."""

        def digest(tensor: Tensor) -> bytes:
            return hashlib.sha256(tensor.detach().float().cpu().contiguous().numpy().data).digest()

        tensors = [*self.parameters(), *self._codebook_tensors()]
        for side in (self.encoder, self.decoder):  # such as a wrapped batch norm's statistics
            stored = side.state_dict()
            tensors += [x for name, x in side.named_buffers() if name in stored]
        with ThreadPoolExecutor(4) as pool:
            digests = sorted(set(pool.map(digest, tensors)))
        return "sha256:" + hashlib.sha256(b"".join(digests)).hexdigest()
