"""Splits a corpus by speaker, and cuts it into batches that depend on nothing but the step."""

import hashlib
import warnings
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch.utils.data import Dataset

from fasttok.errors import FasttokError
from fasttok.train.recipe import BaseRecipe, Data
from fasttok.train.store import Batch, Store, StoredClip


class Tape:
    """Clips end to end, in a loop. Segments run across clips, so none holds padding."""

    def __init__(self, store: Store, spans: Sequence[tuple[StoredClip, int, int]]) -> None:
        self.store, self.spans = store, spans  # a clip, its first row here, and the end
        self._ends = np.cumsum([end - start for _, start, end in spans])
        self.rows = int(self._ends[-1])

    def batch(self, positions: Sequence[int], rows: int) -> Batch:
        pieces = [piece for at in positions for piece in self._pieces(at, rows)]
        return {
            name: torch.cat([piece[name] for piece in pieces]).unflatten(0, (-1, rows))
            for name in pieces[0]
        }

    def _pieces(self, position: int, rows: int) -> list[Batch]:
        pieces = []
        while rows:
            position %= self.rows
            index = int(self._ends.searchsorted(position, "right"))
            clip, _, end = self.spans[index]
            left = int(self._ends[index]) - position
            count = min(rows, left)
            pieces.append(self.store.read(clip, end - left, end - left + count))
            position, rows = position + count, rows - count
        return pieces


def split(store: Store, clips: Sequence[StoredClip], data: Data) -> tuple[Tape, Tape]:
    """For training, and for validation."""
    held, excluded = set(map(str, data.validation_speakers)), set(map(str, data.excluded_speakers))
    if unknown := sorted((held | excluded) - {clip.speaker for clip in clips}):
        raise FasttokError(f"the recipe names the speaker {unknown[0]!r}, who is not in the corpus")
    if both := sorted(held & excluded):
        raise FasttokError(f"the speaker {both[0]!r} is both excluded and used for validation")
    clips = [clip for clip in clips if clip.speaker not in excluded]
    if held := held or _some_speakers(clips, data.validation_share):
        spans = [[(c, 0, c.rows) for c in clips if (c.speaker in held) == side] for side in (0, 1)]
    else:
        spans = _cut_off_end(clips, data.validation_share)
    if not all(spans):
        raise FasttokError("the corpus has too little audio for both training and validation")
    return Tape(store, spans[0]), Tape(store, spans[1])


def _some_speakers(clips: Sequence[StoredClip], share: float) -> set[str]:
    """In an order that no seed changes, until they have their share. None has over half."""
    rows: Counter[str] = Counter()
    for clip in clips:
        if clip.speaker is not None:
            rows[clip.speaker] += clip.rows
    total, held, taken = sum(clip.rows for clip in clips), set(), 0
    for speaker in sorted(rows, key=lambda name: hashlib.sha256(name.encode()).digest()):
        if taken < share * total and taken + rows[speaker] <= total / 2:
            held.add(speaker)
            taken += rows[speaker]
    return held


def _cut_off_end(
    clips: Sequence[StoredClip], share: float
) -> list[list[tuple[StoredClip, int, int]]]:
    warnings.warn(
        "the corpus does not name two speakers, so validation uses the end of its audio",
        stacklevel=1,
    )
    left = int((1 - share) * sum(clip.rows for clip in clips))
    spans = []
    for clip in clips:
        cut = min(max(left, 0), clip.rows)
        spans.append([(clip, 0, cut), (clip, cut, clip.rows)])
        left -= clip.rows
    return [[both[side] for both in spans if both[side][1] < both[side][2]] for side in (0, 1)]


def segment_rows(store: Store, data: Data) -> int:
    """Whole frames, and at least two, so that there is a next token to predict."""
    features = store.features
    frames = round(data.seconds * features.rows_per_second / features.frame_rows)
    return max(frames, 2) * features.frame_rows


class TrainingBatches(Dataset[list[Batch]]):
    """Item n is one rank's batches for step n. Ranks and accumulation share out one draw."""

    def __init__(self, tape: Tape, recipe: BaseRecipe, rank: int, ranks: int) -> None:
        self._tape, self._rank, self._seed = tape, rank, recipe.run.seed
        self._shape = (ranks, recipe.run.accumulate, recipe.data.batch)
        self._rows = segment_rows(tape.store, recipe.data)

    def __getitem__(self, step: int) -> list[Batch]:
        positions = np.random.default_rng([self._seed, step]).integers(
            0, self._tape.rows, self._shape
        )
        return [self._tape.batch(row, self._rows) for row in positions[self._rank].tolist()]


def starting_batch(tape: Tape, data: Data) -> Batch:
    wanted = tape.store.features.start_rows // (segment_rows(tape.store, data) * data.batch)
    batches = even_batches(tape, data, max(wanted, 1))
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def even_batches(tape: Tape, data: Data, most: int) -> list[Batch]:
    """Up to `most` batches of segments that are spread over the tape."""
    rows = segment_rows(tape.store, data)
    count = min(max(tape.rows // (rows * data.batch), 1), most)
    positions = np.linspace(0, tape.rows, count * data.batch, endpoint=False).astype(np.int64)
    return [tape.batch(row, rows) for row in positions.reshape(count, -1).tolist()]
