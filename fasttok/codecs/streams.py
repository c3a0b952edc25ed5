"""Live streams: audio or codes go in as they arrive, and whole frames come out."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fasttok.codecs.inputs import Array, checked_audio, padded_frames
from fasttok.codecs.waveform import check_rate, resampler
from fasttok.engine.runner import Runner, Slot
from fasttok.errors import FasttokError

if TYPE_CHECKING:
    from fasttok.codecs.codec import Codec


class Stream(ABC):
    """One stream, or several rows in lockstep: the first chunk decides, until the next reset."""

    def __init__(self, codec: "Codec") -> None:
        if codec.piece_frames:
            raise FasttokError(
                "this codec is not causal, so it cannot stream; encode and decode whole clips"
            )
        self.codec = codec
        self.reset()

    def push(self, chunk: Array) -> Tensor:
        """Add a chunk of any length, and get the frames that are now complete."""
        return push(self.codec, {self: chunk})[self]

    def flush(self) -> Tensor:
        """End the stream and get what is left of it. The next push starts a new one."""
        (result,) = _advance({self: self._rest()}).values()
        self.reset()
        return result

    def reset(self) -> None:
        """Forget the past, and any unfinished frame."""
        self._batch: torch.Size | None = None  # empty for a stream without a batch axis
        self._slots: list[Slot] = []

    @abstractmethod
    def _runner(self) -> Runner: ...

    @abstractmethod
    def _checked(self, chunk: Array) -> tuple[torch.Size, Tensor]:
        """The chunk's batch shape, and the chunk as `_frames` takes it. Changes nothing."""

    @abstractmethod
    def _frames(self, chunk: Tensor) -> Tensor:
        """Take a chunk, and give the whole frames that are ready: [rows, frames, width]."""

    @abstractmethod
    def _rest(self) -> Tensor: ...

    @abstractmethod
    def _result(self, frames: Tensor) -> Tensor:
        """[..., frames, width] as users get it."""

    def _start(self, batch: torch.Size) -> None:
        self._batch, self._device = batch, self.codec.device
        self._slots = [self._runner().new_slot() for _ in range(batch.numel())]


class EncodeStream(Stream):
    """[samples] or [batch, samples] -> [codebooks, frames] or [batch, codebooks, frames]."""

    def __init__(self, codec: "Codec", sample_rate: int | None) -> None:
        self._rate = codec.sample_rate if sample_rate is None else sample_rate
        check_rate(self._rate)
        super().__init__(codec)

    def reset(self) -> None:
        super().reset()
        self._pending: Tensor | None = None  # [rows, fewer samples than a frame]
        self._resamplers: list[Any] = []

    def _start(self, batch: torch.Size) -> None:
        super()._start(batch)
        if self._rate != self.codec.sample_rate:
            self._resamplers = [resampler(self._rate, self.codec.sample_rate) for _ in self._slots]

    def _runner(self) -> Runner:
        return self.codec.encode_runner()

    def _checked(self, chunk: Array) -> tuple[torch.Size, Tensor]:
        wave = checked_audio(chunk).detach()
        return wave.shape[:-1], torch.atleast_2d(wave)

    def _gathered(self, wave: Tensor, last: bool) -> Tensor:
        if self._resamplers:
            rows = zip(self._resamplers, wave.cpu().contiguous().numpy(), strict=True)
            wave = torch.stack([torch.from_numpy(r.resample_chunk(x, last)) for r, x in rows])
        if self._pending is None or self._pending.numel() == 0:
            return wave
        return torch.cat([self._pending.to(wave.device), wave], dim=1)

    def _frames(self, chunk: Tensor) -> Tensor:
        wave, size = self._gathered(chunk, last=False), self.codec.frame_size
        whole = wave.shape[1] // size * size
        self._pending = wave[:, whole:].clone()  # callers reuse their buffers
        return padded_frames(wave[:, :whole], size)

    def _rest(self) -> Tensor:
        nothing = torch.empty(len(self._slots), 0, dtype=torch.float32, device="cpu")
        return padded_frames(self._gathered(nothing, last=True), self.codec.frame_size)

    def _result(self, frames: Tensor) -> Tensor:
        return self.codec.codes_of(frames)


class DecodeStream(Stream):
    """[codebooks, frames] or [batch, codebooks, frames] -> [samples] or [batch, samples]."""

    def reset(self) -> None:
        super().reset()
        self._pending: Tensor | None = None  # [rows, fewer columns than a frame, codebooks]

    def flush(self) -> Tensor:
        columns = 0 if self._pending is None else self._pending.shape[1]
        return self.codec.audio_of(super().flush()[..., None, :], columns)

    def _runner(self) -> Runner:
        return self.codec.decode_runner()

    def _checked(self, chunk: Array) -> tuple[torch.Size, Tensor]:
        columns = self.codec.columns_of(chunk)
        batch, columns = columns.shape[:-2], columns if columns.ndim == 3 else columns[None]
        if self._pending is not None and batch == self._batch:
            columns = torch.cat([self._pending.to(columns.device), columns], dim=1)
        self.codec.rows_of(columns)  # refuses them before any stream moves
        return batch, columns

    def _frames(self, chunk: Tensor) -> Tensor:
        extra = chunk.shape[1] % max(self.codec.frame_tokens)
        self._pending = chunk[:, -extra:] if extra else None
        return self.codec.rows_of(chunk[:, :-extra] if extra else chunk)

    def _rest(self) -> Tensor:
        if self._pending is not None:
            return self.codec.rows_of(self._pending)
        d = self.codec.decode_direction()
        return torch.empty(len(self._slots), 0, d.input_rows * d.input_width, dtype=d.input_dtype)

    def _result(self, frames: Tensor) -> Tensor:
        return frames.flatten(-2)


def push(codec: "Codec", chunks: Mapping[Stream, Array]) -> dict[Stream, Tensor]:
    """Advance streams together. If any chunk is refused, no stream moves."""
    checked = {}
    for stream, chunk in chunks.items():
        if not isinstance(stream, Stream) or stream.codec is not codec:
            raise FasttokError("push takes this codec's own streams as keys")
        batch, _ = checked[stream] = stream._checked(chunk)
        if stream._batch is None:
            continue
        if batch != stream._batch:
            raise FasttokError(
                f"the stream began with batch shape {list(stream._batch)} and this chunk has "
                f"{list(batch)}; flush or reset it first"
            )
        if stream._device != codec.device:
            raise FasttokError("the codec moved to another device; reset the stream")
    for stream, (batch, _) in checked.items():
        if stream._batch is None:
            stream._start(batch)
    return _advance({stream: stream._frames(chunk) for stream, (_, chunk) in checked.items()})


def _advance(frames: Mapping[Stream, Tensor]) -> dict[Stream, Tensor]:
    """One step for each direction."""
    results = {}
    for kind in {type(stream) for stream in frames}:
        streams = [stream for stream in frames if type(stream) is kind]
        runner = streams[0]._runner()
        inputs = [frames[stream].flatten(0, 1).to(runner.device) for stream in streams]
        output = runner.step(
            [slot for stream in streams for slot in stream._slots],
            [frames[stream].shape[1] for stream in streams for _ in stream._slots],
            torch.cat(inputs),
        )
        for stream, part in zip(streams, output.split([len(x) for x in inputs]), strict=True):
            shape = (*(stream._batch or ()), frames[stream].shape[1], output.shape[1])
            results[stream] = stream._result(part.view(shape))
    return {stream: results[stream] for stream in frames}
