"""Passages become documents, each of a task that is drawn at random."""

import math
import warnings
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from random import Random

import numpy as np

from fasttok.corpus.reader import Corpus
from fasttok.errors import FasttokError
from fasttok.lm.clips import require_transcripts
from fasttok.lm.layout import Ids
from fasttok.lm.sequences import PROMPTED, Document, block_steps
from fasttok.lm.store import Piece
from fasttok.lm.vocabulary import Vocabulary

TASKS = ("interleaved", "asr", "tts", "audio")
DEFAULT_MIX = {"interleaved": 90.0, "asr": 1.0, "tts": 1.0}
AUDIO_SHARE = 0.5  # of interleaved blocks

# The pieces of a passage that are still to come, the next one last, and whether each is spoken.
_Pending = list[tuple[Piece, bool]]


class UnusedClipWarning(UserWarning):
    """A clip could not serve for the task that it drew."""


class Tasks:
    """Each piece of a passage goes into one document of at most `length` steps."""

    def __init__(
        self, vocabulary: Vocabulary, mix: Mapping[str, float] | None, length: int | None
    ) -> None:
        if mix is None:
            mix = DEFAULT_MIX if vocabulary.text else {"audio": 1.0}
        if unknown := [task for task in mix if task not in TASKS]:
            raise FasttokError(f"there is no task {unknown[0]!r}; mix {', '.join(TASKS)}")
        if not all(0 <= weight < math.inf for weight in mix.values()) or not any(mix.values()):
            raise FasttokError(f"the mix is {dict(mix)}; weights are 0 or more, and not all 0")
        self.mix = {task: float(mix[task]) for task in TASKS if mix.get(task)}
        self.vocabulary, self.length = vocabulary, math.inf if length is None else length
        self.left_out = 0  # pieces that no task could take
        if self.needs_text:
            vocabulary.require_text(f"the task {next(iter(self.mix))}")
        silence = np.zeros((len(vocabulary.sizes), vocabulary.frame_columns), np.int32)
        self._audio_overhead = block_steps(silence[:, :0], vocabulary)
        self._frame_steps = block_steps(silence, vocabulary) - self._audio_overhead
        if self.length < (least := block_steps(silence, vocabulary) + 1):
            raise FasttokError(f"the length is {length}; one frame of audio takes {least} steps")
        self._names, self._bounds = [*self.mix], [*accumulate(self.mix.values())]
        self._has_warned = False

    @property
    def needs_text(self) -> bool:
        return set(self.mix) != {"audio"}

    def require(self, corpora: Sequence[Corpus]) -> None:
        for corpus in corpora:
            if not len(corpus):
                raise FasttokError(f"{corpus.path} holds no clips")
            if self.needs_text:
                require_transcripts(corpus)

    def documents(self, passage: Sequence[Piece], dice: Random) -> Iterator[Document]:
        # Drawn beforehand: drawing again for a block that did not fit would favour text.
        pending = [(piece, dice.random() < AUDIO_SHARE) for piece in reversed(passage)]
        while pending:
            task = self._names[bisect_right(self._bounds, dice.random() * self._bounds[-1])]
            if document := self._take(task, pending) or self._take_another(task, pending):
                yield document

    def _take(self, task: str, pending: _Pending) -> Document | None:
        return self._pair(task, pending) if task in PROMPTED else self._blocks(task, pending)

    def _take_another(self, drawn: str, pending: _Pending) -> Document | None:
        clip, text, codes = pending[-1][0]
        for task in sorted(self.mix, key=self.mix.__getitem__, reverse=True):
            if document := self._take(task, pending):
                break
        else:
            pending.pop()
            self.left_out += 1
        is_whole = text is not None and codes is not None
        if (is_whole or not document) and not self._has_warned:
            cause = f"needs over {self.length} steps" if is_whole else "has no transcript"
            fate = f"serve for {document.task} instead" if document else "are left out"
            message = f"{clip} {cause} for {drawn}; it and clips like it {fate}"
            warnings.warn(message, UnusedClipWarning, stacklevel=1)
            self._has_warned = True
        return document

    def _pair(self, task: str, pending: _Pending) -> Document | None:
        """As much of the next clip as fits. Text and audio are parted only where word times say."""
        clip, texts, audio = pending[-1][0][0], [], []
        room = self.length - 3 - self._audio_overhead  # <asr> or <tts>, <text> and <end>
        while pending:
            id, text, codes = pending[-1][0]
            if id != clip or text is None or codes is None:
                break
            room -= len(text) + block_steps(codes, self.vocabulary) - self._audio_overhead
            if room < 0:
                break
            pending.pop()
            texts.append(text)
            audio.append(codes)
        if not texts:
            return None
        blocks = [_joined(texts), _joined(audio)]
        return Document(task, blocks if task == "tts" else blocks[::-1], 1, [clip])

    def _blocks(self, task: str, pending: _Pending) -> Document | None:
        """Interleaved blocks, or one clip's audio, until the next block would not fit."""
        blocks, clips, room = list[list[Ids]](), list[str](), self.length - 1
        while pending:
            (clip, text, codes), spoken = pending[-1]
            goes_on = bool(clips) and clip == clips[-1]
            if task == "audio" or text is None or (spoken and codes is not None):
                block, overhead = codes, self._audio_overhead
            else:
                block, overhead = text, 1
            if block is None or (task == "audio" and clips and not goes_on):
                break
            joins = goes_on and blocks[-1][0].ndim == block.ndim
            room -= block_steps(block, self.vocabulary) - joins * overhead
            if room < 0:
                if blocks:
                    break
                head, rest = self._split(clip, block)
                pending[-1] = rest, spoken
                return Document(task, [head], 0, [clip])
            pending.pop()
            if joins:
                blocks[-1].append(block)
            else:
                blocks.append([block])
            if not goes_on:
                clips.append(clip)
        return Document(task, [*map(_joined, blocks)], 0, clips) if blocks else None

    def _split(self, clip: str, block: Ids) -> tuple[Ids, Piece]:
        """What fills a document, and the rest, which no longer matches the clip's other form."""
        if block.ndim == 1:
            cut = int(self.length) - 2
            return block[:cut], (clip, block[cut:], None)
        frames = (int(self.length) - 1 - self._audio_overhead) // self._frame_steps
        cut = frames * self.vocabulary.frame_columns
        return block[:, :cut], (clip, None, block[:, cut:])


def _joined(parts: list[Ids]) -> Ids:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)
