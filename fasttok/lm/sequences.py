"""Documents of text and audio blocks <-> ids, in a vocabulary's layout.

A document is [<asr> | <tts>], then blocks that start with <text> or <audio>, then <end>. The flat
layout is one stream. The delay layout has text and markers in stream 0, and codebook k, k steps
late, in stream k + 1.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fasttok.errors import FasttokError
from fasttok.lm.layout import Ids, delay, flatten, undelay, unflatten
from fasttok.lm.vocabulary import Vocabulary

PROMPTED = ("asr", "tts")  # the tasks that have a marker, and whose first block is given


class Document(NamedTuple):
    task: str
    blocks: Sequence[Ids]  # text ids [tokens], or codes [codebooks, columns]
    given: int = 0  # blocks that are a prompt, and carry no loss
    clips: Sequence[str] = ()  # the ids of those that it was made from


class Sequences(NamedTuple):
    """Documents, one after another."""

    ids: NDArray[np.int32]  # [steps] if flat, else [1 + codebooks, steps]
    loss_mask: NDArray[np.bool_]  # the same shape: whether the id is a target
    ends: list[int]  # the step after each document


def block_steps(block: Ids, vocabulary: Vocabulary) -> int:
    """With its marker."""
    if block.ndim == 1:
        return 1 + len(block)
    if vocabulary.layout == "flat":
        return 1 + block.shape[1] // vocabulary.frame_columns * vocabulary.frame_width
    return 1 + block.shape[1] + max(len(block) - 1, 1)  # the delay, or at least <stop>


def most_steps(document: Document, vocabulary: Vocabulary) -> int:
    """Its length, or more where a lead makes blocks overlap."""
    blocks = sum(block_steps(block, vocabulary) for block in document.blocks)
    return (document.task in PROMPTED) + blocks + 1


def encode(documents: Sequence[Document], vocabulary: Vocabulary) -> Sequences:
    blocks = [block for document in documents for block in document.blocks]
    text = np.concatenate([np.zeros(0, np.int32), *(x for x in blocks if x.ndim == 1)])
    if len(text) and not 0 <= text.min() <= text.max() < vocabulary.offset:
        raise FasttokError(f"text ids must lie below the first audio id, {vocabulary.offset:,}")
    audio = [block for block in blocks if block.ndim != 1]
    books, frame = len(vocabulary.sizes), vocabulary.frame_columns
    for block in audio:
        if block.ndim != 2 or len(block) != books or block.shape[1] % frame:
            vocabulary.checked_codes(block)  # which says what is wrong
    codes = np.concatenate(audio, axis=1) if audio else np.zeros((books, 0), np.int32)
    arrange = _flat if vocabulary.layout == "flat" else _delayed
    return arrange(documents, vocabulary.checked_codes(np.ascontiguousarray(codes)), vocabulary)


def decode(ids: ArrayLike, vocabulary: Vocabulary) -> list[Document]:
    """The inverse of `encode`, for whole documents that padding may follow.

    The delay layout may also come as Megatron stores it: in one dimension, step after step.
    """
    ids, streams = np.asarray(ids).astype(np.int64), 1 + len(vocabulary.sizes)
    if vocabulary.layout == "delay" and ids.ndim == 1 and not len(ids) % streams:
        ids = ids.reshape(-1, streams).T
    try:
        documents = _parsed(ids, vocabulary)
        again = encode(documents, vocabulary).ids
        rest = ids[..., again.shape[-1] :]
        if (
            np.array_equal(ids[..., : again.shape[-1]], again)
            and (rest == vocabulary.markers.pad).all()
        ):
            return documents
    except (ValueError, IndexError):
        pass
    raise FasttokError(f"these ids are not whole documents in this {vocabulary.layout} vocabulary")


def _flat(documents: Sequence[Document], codes: Ids, vocabulary: Vocabulary) -> Sequences:
    audio = flatten(codes, vocabulary.offsets, vocabulary.repeats)
    markers = {name: np.array([id], np.int32) for name, id in vocabulary.markers._asdict().items()}
    frame, width = vocabulary.frame_columns, vocabulary.frame_width
    parts, edges, at, taken = [audio[:0]], [0], 0, 0
    for task, blocks, given, _ in documents:
        if task in PROMPTED:
            parts.append(markers[task])
            at += 1
        first_target = None
        for number, block in enumerate(blocks):
            if number == given:
                first_target = at + 1
            if block.ndim == 1:
                parts += markers["text"], block
            else:
                start, taken = taken, taken + block.shape[1] // frame * width
                parts += markers["audio"], audio[start:taken]
            at += 1 + len(parts[-1])
        parts.append(markers["end"])
        at += 1
        edges += first_target or at, at
    loss_mask = np.tile([False, True], len(documents)).repeat(np.diff(edges))
    return Sequences(np.concatenate(parts, dtype=np.int32), loss_mask, edges[2::2])


def _delayed(documents: Sequence[Document], codes: Ids, vocabulary: Vocabulary) -> Sequences:
    """Codebooks are first laid side by side, with room after each block, then delayed at once."""
    markers, lead = vocabulary.markers, vocabulary.lead
    audio = np.add(codes, np.array(vocabulary.offsets)[:, None], dtype=np.int32, casting="unsafe")
    is_new = np.ones(audio.shape, bool)  # a repeat is no target: it is known
    for book, times in enumerate(vocabulary.repeats):
        for copy in range(1, times):
            is_new[book, copy::times] = False
    shape = 1 + len(audio), sum(most_steps(document, vocabulary) for document in documents)
    ids, targets = np.full(shape, markers.pad, np.int32), np.zeros(shape, bool)
    ends, at, taken = [], 0, 0
    for task, blocks, given, _ in documents:
        if task in PROMPTED:
            ids[0, at] = getattr(markers, task)
            at += 1
        earliest = None  # at which speech may start
        for number, block in enumerate(blocks):
            ids[0, at] = markers.text if block.ndim == 1 else markers.audio
            targets[0, at] = number > given
            start = at + 1
            if block.ndim == 1:
                at = start + len(block)
                ids[0, start:at], targets[0, start:at] = block, number >= given
                earliest = start + lead if task == "tts" and lead is not None else None
                continue
            start, earliest = min(start, earliest or start), None
            stop, own = start + block.shape[1], slice(taken, taken := taken + block.shape[1])
            ids[1:, start:stop], ids[1, stop] = audio[:, own], markers.stop
            if number >= given:
                targets[1:, start:stop], targets[1, stop] = is_new[:, own], True
            at = max(at + 1, start + block_steps(block, vocabulary) - 1)
        ids[0, at], targets[0, at] = markers.end, len(blocks) > given
        ends.append(at := at + 1)
    return Sequences(delay(ids, markers.pad, 0)[:, :at], delay(targets, 0, 0)[:, :at], ends)


def _parsed(ids: Ids, vocabulary: Vocabulary) -> list[Document]:
    markers, spoken = vocabulary.markers, []
    if vocabulary.layout == "delay":
        room = (0, 0), (0, len(vocabulary.sizes) - 1)
        grid = undelay(np.pad(ids, room, constant_values=markers.pad), 0)
        ids, audio = grid[0], grid[1:, grid[1] != markers.pad]
        stops = np.flatnonzero(audio[0] == markers.stop).tolist()
        offsets = np.array(vocabulary.offsets)[:, None]
        spoken = [audio[:, a + 1 : b] - offsets for a, b in pairwise([-1, *stops])][::-1]
    ids = ids[ids != markers.pad]
    documents, blocks, task = [], list[Ids](), "interleaved"
    for at, following in pairwise([*np.flatnonzero(ids > markers.pad).tolist(), len(ids)]):
        name, body = markers._fields[ids[at] - markers.pad], ids[at + 1 : following]
        if name == "end":
            documents.append(Document(task, blocks, int(task in PROMPTED)))
            blocks, task = [], "interleaved"
        elif name in PROMPTED:
            task = name
        elif name == "text":
            blocks.append(body)
        elif vocabulary.layout == "flat":
            blocks.append(unflatten(body, vocabulary.offsets, vocabulary.repeats))
        else:
            blocks.append(spoken.pop())
    return documents
