"""Tokens back to WAV files, a step at a time."""

import os
import wave
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from fasttok.codecs.codec import Codec
from fasttok.codecs.loading import load
from fasttok.corpus import storage
from fasttok.corpus.output import record as records
from fasttok.corpus.reader import Corpus, TokenRecord
from fasttok.corpus.work import AUDIO_EXTENSIONS
from fasttok.engine.runner import Runner
from fasttok.errors import FasttokError

MAX_WAV_SAMPLES = 2**31 - 64  # 16-bit samples under a 32-bit size
_Piece = tuple["_Output", torch.Tensor]


def model_of(corpus: Corpus, model: str | None) -> str:
    if not (model := model or corpus.info["model"]):
        raise FasttokError(f"{corpus.path} was made with a loaded Codec; name it with --model")
    return model


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def decode_to_files(
    corpus: Corpus,
    ids: Sequence[str],
    out: storage.PathLike,
    model: str | None = None,
    device: str | None = None,
) -> Iterator[Path]:
    """Write the clips `ids`, or all, below `out`; yield each file when it is whole."""
    if missing := next((id for id in ids if id not in corpus), None):
        hint = corpus.errors.get(missing) or f"its ids look like {next(iter(corpus), '')!r}"
        raise FasttokError(f"{corpus.path} has no clip {missing!r}: {hint}")
    if storage.is_url(os.fspath(out)):
        raise FasttokError(f"{out}: WAV files go to a local folder")
    device = device or default_device()
    codec = load(model_of(corpus, model), corpus.codebooks, device)
    records.require_equal(corpus.folder, corpus.info, codec.describe(), records.MODEL_KEYS)
    root, taken = Path(storage.absolute(out)).resolve(), set[Path]()
    clips = (corpus[id] for id in dict.fromkeys(ids)) if ids else corpus.values()
    outputs = (_Output(_free_path(root, clip.id, taken), clip, codec) for clip in clips)
    runner = codec.decode_runner()
    slots = [runner.new_slot()]  # the first goes on with the clip that the last step left open
    for step in _steps(outputs, runner):
        slots += [runner.new_slot() for _ in step[len(slots) :]]
        frames = [len(codes) for _, codes in step]
        audio = runner.step(slots[: len(step)], frames, torch.cat([codes for _, codes in step]))
        pieces = audio.mul(32768).round().clamp(-32768, 32767).short().cpu().split(frames)
        for (output, _), slot, piece in zip(step, slots, pieces, strict=False):
            if output.write(piece.flatten()):
                slot.reset()
                yield output.path
        slots.insert(0, slots.pop(len(step) - 1))


def _steps(outputs: Iterable["_Output"], runner: Runner) -> Iterator[list[_Piece]]:
    step: list[_Piece] = []
    room = runner.step_frames
    for output in outputs:
        codes = output.codes
        while len(codes) > room:
            if cut := room - room % runner.grain:
                step.append((output, codes[:cut]))
            yield step
            step, room, codes = [], runner.step_frames, codes[cut:]
        step.append((output, codes))
        room -= len(codes)
        if len(step) == runner.max_slots:
            yield step
            step, room = [], runner.step_frames
    if step:
        yield step


class _Output:
    """A WAV file that takes its name once it is whole."""

    def __init__(self, path: Path, clip: TokenRecord, codec: Codec) -> None:
        if clip.num_samples > MAX_WAV_SAMPLES:
            raise FasttokError(f"{clip.id} is too long for a WAV file")
        self.path, self._left = path, clip.num_samples
        try:
            self.codes = codec.rows_of(codec.columns_of(clip.values))
        except FasttokError as error:
            raise FasttokError(f"{clip.id}: {error}") from error
        if len(self.codes) != -(-clip.num_samples // codec.frame_size):
            raise FasttokError(f"{clip.id}: its codes do not fit its {clip.num_samples} samples")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._draft = path.with_name(f".{path.name[-40:]}.{hash(path):x}.part")
        self._file = self._draft.open("xb")
        self._wav = wave.open(self._file, "wb")  # noqa: SIM115
        self._wav.setparams((1, 2, codec.sample_rate, clip.num_samples, "NONE", ""))

    def write(self, samples: torch.Tensor) -> bool:
        """Whether that was the end."""
        samples = samples[: self._left]
        self._wav.writeframesraw(samples.numpy().tobytes())
        self._left -= len(samples)
        if not self._left:
            self._wav.close()
            self._file.close()
            self._draft.rename(self.path)
        return not self._left

    def __del__(self) -> None:
        with suppress(AttributeError, OSError):
            self._draft.unlink()


def _free_path(root: Path, id: str, taken: set[Path]) -> Path:
    """A path below `root` whatever the id holds, and one that no other clip has."""
    parts = [part for part in id.replace("\0", "_").split("/") if part not in ("", ".")] or ["_"]
    *folders, name = (
        "_" if part == ".." else part.encode()[:230].decode(errors="ignore") for part in parts
    )
    stem = name.rpartition(".")[0] if name.lower().endswith(AUDIO_EXTENSIONS) else name
    path, copy = root.joinpath(*folders, f"{stem}.wav"), 1
    while path in taken:
        copy += 1
        path = path.with_name(f"{stem} ({copy}).wav")
    taken.add(path)
    if not path.resolve().is_relative_to(root):
        raise FasttokError(f"{path} leads out of {root} through a link")
    if os.path.lexists(path):
        raise FasttokError(f"{path} exists and is not overwritten; choose another --out")
    return path
