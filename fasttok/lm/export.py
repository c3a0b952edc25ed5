"""Token shards -> the files that Megatron and WebDataset pipelines train on."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from itertools import chain, pairwise
from pathlib import Path
from random import Random

import msgspec
import numpy as np

from fasttok.corpus import storage
from fasttok.corpus.reader import Corpus
from fasttok.corpus.work import STATE
from fasttok.errors import FasttokError
from fasttok.lm.clips import read_clips
from fasttok.lm.drafts import draft_for, sync
from fasttok.lm.megatron import SUFFIXES, MegatronWriter
from fasttok.lm.sequences import PROMPTED, Document, encode
from fasttok.lm.store import Cutting, Piece, Store
from fasttok.lm.tar_shards import TarWriter
from fasttok.lm.tasks import Tasks
from fasttok.lm.vocabulary import FILE, Tokens, Vocabulary

FORMATS = ("megatron", "webdataset")
BATCH_TOKENS = 1 << 17  # so that a batch stays in the cache
SHARD_BYTES = 256 << 20


@dataclass
class Export:
    """What was written. It is also in the vocabulary's file, under `export`."""

    format: str
    dtype: str
    mix: dict[str, float]
    seed: int
    has_mask: bool
    documents: dict[str, int] = field(default_factory=dict)  # by task
    tokens: int = 0  # ids, with the markers and any padding
    left_out: int = 0  # clips, or their parts, that no task could take


def export_tokens(
    tokens: Tokens,
    out: storage.PathLike,
    format: str = "megatron",
    vocabulary: Vocabulary | None = None,
    *,
    mix: Mapping[str, float] | None = None,
    length: int | None = None,
    seed: int = 0,
    block_seconds: float = Cutting.block_seconds,
    word_times: str = Cutting.word_times,
    shard_bytes: int = SHARD_BYTES,
    progress: Callable[[str], None] = lambda stage: None,
) -> Export:
    """`out` is Megatron's prefix, or a new folder for WebDataset. It appears whole or not at all.

    The default vocabulary is flat and has no text, so that each clip's audio is one document.
    """
    if format not in FORMATS:
        raise FasttokError(f"the format is {format!r}; choose {' or '.join(FORMATS)}")
    target, cutting = _target(out, format), Cutting(block_seconds, word_times)
    vocabulary = vocabulary or Vocabulary.of(tokens, layout="flat")
    corpora, tasks = vocabulary.corpora(tokens), Tasks(vocabulary, mix, length)
    tasks.require(corpora)
    # Megatron's own rule. It leaves room for the ids that Megatron adds to pad a vocabulary.
    dtype = np.dtype("<u2" if vocabulary.size < 65_500 else "<i4")
    has_mask = vocabulary.layout == "delay" or any(task in tasks.mix for task in PROMPTED)
    result = Export(format, dtype.name, tasks.mix, seed, has_mask)
    with draft_for(target, wait=False) as draft:
        _require_free(target, format)
        (written := draft / "export").mkdir()
        with ExitStack() as files:
            writer = (
                MegatronWriter(written / "x", dtype, has_mask, files)
                if format == "megatron"
                else TarWriter(written, shard_bytes, has_mask, files)
            )
            if tasks.needs_text:
                progress("Tokenizing transcripts and ordering clips")
                store = files.enter_context(
                    closing(Store.build(draft, corpora, vocabulary, cutting))
                )
                documents = _drawn(store, tasks, seed)
            else:  # which needs no order, so one pass does
                documents = _whole_clips(corpora, vocabulary)
                if length is not None:
                    clips = ([(x.clips[0], None, x.blocks[0])] for x in documents)
                    documents = _drawn(clips, tasks, seed)
            _write(documents, vocabulary, writer, result, progress)
        result.left_out = tasks.left_out
        description = json.dumps(vocabulary.to_dict() | {"export": asdict(result)}, indent=2)
        (written / ("x.json" if format == "megatron" else FILE)).write_text(description + "\n")
        sync(written)
        _publish(written, target, format)
    return result


def _write(
    documents: Iterable[Document],
    vocabulary: Vocabulary,
    writer: MegatronWriter | TarWriter,
    result: Export,
    progress: Callable[[str], None],
) -> None:
    counts, to_json = Counter[str](), msgspec.json.Encoder().encode
    for batch in _batches(documents):
        ids, mask, ends = encode(batch, vocabulary)
        by_step = np.ascontiguousarray(ids.T, result.dtype), np.ascontiguousarray(mask.T)
        writer.add(*by_step, ends, [to_json({"task": x.task, "clips": x.clips}) for x in batch])
        counts.update([document.task for document in batch])
        result.tokens += ids.size
        progress(f"Wrote {result.tokens:,} tokens")
    if not counts:
        raise FasttokError(f"no clip fits a task of the mix {result.mix}; nothing was written")
    writer.finish()
    result.documents = dict(counts)


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        for block in document.blocks:
            size += block.size
        if size >= BATCH_TOKENS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _drawn(passages: Iterable[Sequence[Piece]], tasks: Tasks, seed: int) -> Iterator[Document]:
    dice = Random(seed)
    return chain.from_iterable(tasks.documents(passage, dice) for passage in passages)


def _whole_clips(corpora: Sequence[Corpus], vocabulary: Vocabulary) -> Iterator[Document]:
    books = len(vocabulary.sizes)
    for clips in chain.from_iterable(read_clips(corpus, vocabulary, []) for corpus in corpora):
        for id, (a, b) in zip(clips.fields["id"].to_pylist(), pairwise(clips.edges), strict=True):
            yield Document("audio", (clips.codes[a:b].reshape(books, -1),), 0, (id,))


def _target(out: storage.PathLike, format: str) -> Path:
    if storage.is_url(location := storage.absolute(out)):
        raise FasttokError(f"{out}: an export goes to a local path")
    target = Path(location).resolve()
    if format == "megatron":
        if os.fspath(out).endswith("/") or not target.name:
            raise FasttokError(
                f"{out} is a folder; Megatron's files need a prefix, as in data/train"
            )
        target = Path(location)
        target = target.with_suffix("") if target.suffix in (".bin", ".idx") else target
    if tokens := next((folder for folder in target.parents if (folder / STATE).exists()), None):
        raise FasttokError(f"{tokens} holds tokens, and must hold nothing else; change --out")
    _require_free(target, format)
    return target


def _require_free(target: Path, format: str) -> None:
    if format == "megatron":
        taken = [path for end in SUFFIXES if os.path.lexists(path := f"{target}{end}")]
    else:
        is_free = not os.path.lexists(target) or (target.is_dir() and not any(target.iterdir()))
        taken = [] if is_free else [str(target)]
    if taken:
        raise FasttokError(f"{taken[-1]} exists and is not overwritten; choose another --out")


def _publish(written: Path, target: Path, format: str) -> None:
    _require_free(target, format)
    if format == "webdataset":
        written.rename(target)
        return
    with ExitStack() as undo:
        for suffix in SUFFIXES:
            if (file := written / f"x{suffix}").exists():
                undo.callback(file.rename(f"{target}{suffix}").unlink)
        undo.pop_all()
