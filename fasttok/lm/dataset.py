"""Packed training sequences, straight from token shards."""

import hashlib
import os
from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping, Sequence
from heapq import heappop, heappush
from itertools import accumulate, chain, count, islice
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from fasttok.corpus import storage
from fasttok.corpus.dataset import _training_share as training_share
from fasttok.corpus.share import Share
from fasttok.errors import FasttokError
from fasttok.lm.batches import IGNORED
from fasttok.lm.sequences import Document, block_steps, encode, most_steps
from fasttok.lm.store import Cutting, Piece, Store
from fasttok.lm.tasks import Tasks
from fasttok.lm.vocabulary import Tokens, Vocabulary

WINDOW_ROWS = 256  # packed and shuffled together
MAX_LENGTH = 1 << 24

Row = dict[str, Tensor]
Documents = list[Document]


class SpeechDataset(IterableDataset[Row]):
    """Rows of `input_ids`, `labels` and `position_ids`, without end, so that no rank runs dry.

    In an epoch, every clip is used once, by one rank and worker. Ranks then pass their shares on,
    so one rank alone covers the corpus too: under `Trainer`, rank 0 reads for all the others.
    """

    def __init__(
        self,
        tokens: Tokens,
        vocabulary: Vocabulary,
        length: int = 2048,
        *,
        mix: Mapping[str, float] | None = None,
        seed: int = 0,
        share: tuple[int, int] | None = None,
        block_seconds: float = Cutting.block_seconds,
        word_times: str = Cutting.word_times,
        cache: storage.PathLike | None = None,
    ) -> None:
        if not isinstance(vocabulary, Vocabulary):
            raise FasttokError(
                "give a Vocabulary: a SpeechLM's, or Vocabulary.of(tokens, tokenizer)"
            )
        if length > MAX_LENGTH:
            raise FasttokError(f"the length is {length:,}; the most is {MAX_LENGTH:,}")
        corpora, cutting = vocabulary.corpora(tokens), Cutting(block_seconds, word_times)
        self.vocabulary, self.length, self.seed = vocabulary, length, seed
        self.share = Share.checked(*share) if share else training_share()
        self._tasks = Tasks(vocabulary, mix, length)
        self._tasks.require(corpora)
        self._store = Store.cached(_cache_folder(cache), corpora, vocabulary, cutting)
        if not any(any(self._tasks.documents(x, Random(0))) for x in self._store):
            raise FasttokError(f"no clip of {corpora[0].path} fits a task in {length:,} steps")
        self._start: dict[str, Any] | None = None
        self._position = 0, 0, 0  # the epoch, the passages before this window, and its rows so far
        self._read_by_workers = torch.zeros((), dtype=torch.bool, device="cpu").share_memory_()

    def __iter__(self) -> Iterator[Row]:
        self._read_by_workers.fill_(get_worker_info() is not None)
        if self._start and self._start["settings"] != self._settings():
            raise FasttokError(
                "the dataset's state was saved with another corpus, vocabulary, length, mix, "
                "seed, rank or number of workers"
            )
        self._position = tuple(self._start["position"]) if self._start else (0, 0, 0)
        return self._rows(*self._position)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last row that was taken."""
        if self._read_by_workers and get_worker_info() is None:
            raise FasttokError(
                "the DataLoader's workers hold this dataset's state; "
                "save that of torchdata's StatefulDataLoader instead"
            )
        return {"settings": self._settings(), "position": list(self._position)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Iteration then starts there, without reading what came before."""
        self._start, self._position = dict(state), tuple(state["position"])

    def one_pass(self) -> list[Row]:
        """Every clip once, the same on all ranks and in memory: a set to evaluate on."""
        dice, passages, rows = Random(f"{self.seed}"), iter(self._store), list[Row]()
        while (window := self._window(passages, dice))[1]:
            rows += map(self._row, window[0])
        return rows

    def _settings(self) -> str:
        layout = self.vocabulary.offset, self.vocabulary.layout, self.vocabulary.lead
        facts = self._store.fingerprint, layout, self.length, self._tasks.mix, self.seed
        return hashlib.sha256(repr((facts, tuple(self.share), _worker())).encode()).hexdigest()[:24]

    def _rows(self, first_epoch: int, done: int, skipped: int) -> Iterator[Row]:
        reader = f"{self.seed} {self.share.rank} {_worker()}"
        for epoch in count(first_epoch):
            order = self._order(epoch)
            while done < len(order):
                passages = chain.from_iterable(self._store.read(int(n)) for n in order[done:])
                rows, used = self._window(passages, Random(f"{reader} {epoch} {done}"))
                for number, documents in islice(enumerate(rows, 1), skipped, None):
                    self._position = epoch, done, number
                    yield self._row(documents)
                done, skipped = done + used, 0
            done = 0

    def _order(self, epoch: int) -> Any:
        """This rank's and worker's passages. In `world` epochs, a rank has had every share."""
        (rank, world), (worker, workers) = self.share, _worker()
        cycle = epoch // world
        dice = np.random.default_rng(Random(f"{self.seed} {cycle}").getrandbits(64))
        share = dice.permutation(len(self._store))[(rank + epoch) % world :: world]
        return share[(worker + cycle) % workers :: workers].copy()

    def _window(self, passages: Iterator[list[Piece]], dice: Random) -> tuple[list[Documents], int]:
        """The documents of some rows, and how many passages went into them."""
        documents, steps, used = Documents(), 0, 0
        while steps < WINDOW_ROWS * self.length and (passage := next(passages, None)):
            for document in self._tasks.documents(passage, dice):
                documents.append(document)
                steps += most_steps(document, self.vocabulary)
            used += 1
        rows = pack(documents, self.length, self.vocabulary)
        dice.shuffle(rows)
        return rows, used

    def _row(self, documents: Sequence[Document]) -> Row:
        sequences, pad = encode(documents, self.vocabulary), self.vocabulary.markers.pad
        filled, shape = sequences.ends[-1], (*sequences.ids.shape[:-1], self.length)
        ids, labels = np.full(shape, pad, np.int64), np.full(shape, IGNORED, np.int64)
        ids[..., :filled] = sequences.ids
        np.copyto(labels[..., :filled], sequences.ids, where=sequences.loss_mask)
        # Positions that start again are how transformers knows to keep documents apart.
        starts = np.array([0, *sequences.ends])
        positions = np.arange(self.length) - starts.repeat(np.diff(starts, append=self.length))
        arrays = {"input_ids": ids, "labels": labels, "position_ids": positions}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


def pack(documents: Sequence[Document], length: int, vocabulary: Vocabulary) -> list[Documents]:
    """Into rows: the longest first, each into the fullest row that has room.

    Once there are rows enough for all, an interleaved one that fits none is cut between blocks.
    """
    rows, rooms, numbers = list[Documents](), list[tuple[int, int]](), count()
    queue = sorted((-most_steps(x, vocabulary), next(numbers), x) for x in documents)
    enough = -sum(steps for steps, *_ in queue) / length
    while queue:
        minus_steps, _, document = heappop(queue)
        if (at := bisect_left(rooms, (-minus_steps, 0))) < len(rooms):
            room, row = rooms.pop(at)
        elif len(rows) >= enough and (parts := _cut(document, rooms[-1][0], vocabulary)):
            for part in parts:
                heappush(queue, (-most_steps(part, vocabulary), next(numbers), part))
            continue
        else:
            room, row = length, len(rows)
            rows.append([])
        rows[row].append(document)
        insort(rooms, (room + minus_steps, row))
    return rows


def _cut(document: Document, room: int, vocabulary: Vocabulary) -> Documents | None:
    """Its first blocks, which fit in `room` with their <end>, and the others."""
    ends = [*accumulate(block_steps(block, vocabulary) for block in document.blocks)]
    if document.task != "interleaved" or not (cut := bisect_left(ends, room)):
        return None
    return [Document(document.task, x) for x in (document.blocks[:cut], document.blocks[cut:])]


def _worker() -> tuple[int, int]:
    worker = get_worker_info()
    return (worker.id, worker.num_workers) if worker else (0, 1)


def _cache_folder(cache: storage.PathLike | None) -> Path:
    if cache is None:
        cache = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fasttok", "lm")
    if storage.is_url(location := storage.absolute(cache)):
        raise FasttokError(f"the cache is {cache}; it must be a local folder")
    return Path(location)
