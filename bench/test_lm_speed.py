"""Export and the dataset on one core, beside megatron-core's builder and webdataset's writer.

The corpora are the given speech's transcripts, word by word in random order, over random codes.
"""

import json
import os
import shutil
import subprocess
import sys
import time
import warnings
from itertools import count, islice

import numpy as np
import pyarrow.parquet as pq
import pytest
import webdataset
from harness import Contender

import fasttok
from fasttok.corpus.output.folder import Folder
from fasttok.corpus.output.index import Index
from fasttok.corpus.output.shards import Shard
from fasttok.corpus.output.tables import to_table
from fasttok.corpus.work import Row

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
USUAL = 36_000_000  # tokens: 100 hours of Mimi
WORDS_A_SECOND = 2.7
MIMI = [(2048, 12.5)] * 8
SHAPES = {  # the codebooks, and a clip's mean seconds
    "mimi": (MIMI, 12),
    "short clips": (MIMI, 4),
    "one codebook": ([(65_536, 50)], 12),
    "pooled": ([(1024, 6.25)] + [(1024, 12.5)] * 7, 12),
}
PEAK = """from fasttok.cli import main
try: main()
finally: print(next(x for x in open("/proc/self/status") if "VmHWM" in x).split()[1])"""


@pytest.fixture(autouse=True)
def one_core(monkeypatch, tmp_path):
    """Outputs are deleted only afterwards: that can take longer than writing them."""
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    yield
    os.sched_setaffinity(0, cores)
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="session")
def corpus_of(tmp_path_factory, audio_dir):
    lines = (x for file in audio_dir.rglob("*.trans.txt") for x in file.read_text().splitlines())
    words = [word for line in lines for word in line.lower().split()[1:]]
    if not words:
        pytest.skip("--audio must be laid out as LibriSpeech is")
    made = {}

    def corpus(shape, tokens=USUAL):
        if (shape, tokens) not in made:
            folder = tmp_path_factory.mktemp("tokens")
            made[shape, tokens] = write_corpus(folder, *SHAPES[shape], tokens, words)
        return made[shape, tokens]

    return corpus


def write_corpus(path, books, mean_seconds, tokens, words):
    """With fasttok's own shard writer, in chapters of 40 clips."""
    rng, folder, rate = np.random.default_rng(0), Folder(path), min(rate for _, rate in books)
    record = {"format": 1, "model": None, "input": "nowhere", "weights": "none"}
    record |= {"sample_rate": 24_000, "frame_size": round(24_000 / rate)}
    record["codebooks"] = [{"size": size, "rate": rate} for size, rate in books]
    width = round(sum(x for _, x in books) / rate)
    pool = rng.integers(books[0][0], size=(1 << 19, width), dtype=np.int32)
    words, shard = rng.choice(words, 1 << 20).tolist(), Shard(folder, record)
    for first in range(0, round(tokens / width / rate / mean_seconds), 100):
        rows, frames = [], []
        for number, share, at in zip(
            count(first), rng.uniform(0.5, 1.5, 100), rng.integers(1 << 18, size=100)
        ):
            chapter, seconds = number // 40, share * mean_seconds
            id = f"{chapter}/{chapter}-{number % 40:04d}.flac"
            text = " ".join(words[4 * at : 4 * at + round(seconds * WORDS_A_SECOND)])
            samples = round(seconds * 24_000)
            rows.append(Row(id, samples, text, str(chapter), id, 0.0, None, 16_000, None, number))
            frames.append(pool[at : at + round(seconds * rate)])
        shard.add(to_table(rows, frames, record))
    shard.publish("part-000000-000000000000-000000.parquet")
    Index.load(folder).save(folder)
    return path


def exporter(corpus, folder, format, vocabulary):
    """A contender whose amount is the millions of ids that it writes."""

    runs = count()

    def run():
        return fasttok.export_tokens(corpus, folder / str(next(runs)), format, vocabulary).tokens

    return Contender(run, run() / 1e6)


def peer_documents(corpus, vocabulary, tasks):
    """What a careful script does without fasttok: pyarrow, numpy and batches of text."""
    offsets, markers = np.array(vocabulary.offsets, np.int32), vocabulary.markers
    audio, text, end, asr = ([x] for x in (markers.audio, markers.text, markers.end, markers.asr))
    for shard in corpus.glob("*.parquet"):
        for batch in pq.ParquetFile(shard).iter_batches(
            1024, columns=["codes", "text"], use_threads=False
        ):
            books = batch["codes"].values
            values, edges = (
                books.values.to_numpy(),
                books.offsets.to_numpy()[:: len(offsets)].tolist(),
            )
            if tasks:
                encode = vocabulary.text.tokenizer.backend_tokenizer.encode_batch_fast
                texts = encode(batch["text"].to_pylist(), add_special_tokens=False)
            for n in range(len(batch)):
                ids = (
                    values[edges[n] : edges[n + 1]].reshape(len(offsets), -1).T + offsets
                ).ravel()
                parts = [asr, audio, ids, text, texts[n].ids, end] if tasks else [audio, ids, end]
                yield np.concatenate(parts, dtype=np.int32)


@pytest.mark.parametrize("task", ["audio", "asr"])
@pytest.mark.parametrize("format", ["megatron", "webdataset"])
def test_beside_peers(tmp_path, corpus_of, race, target, format, task):
    """Both write the same documents, and wait until they are on the disk."""
    with warnings.catch_warnings(action="ignore"):
        indexed = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    corpus, tokenizer = corpus_of("mimi"), TOKENIZER if task == "asr" else None
    vocabulary = fasttok.Vocabulary.of(corpus, tokenizer, layout="flat", offset=128_256)
    written, folders = {}, (tmp_path / str(number) for number in count())

    def ours():
        result = fasttok.export_tokens(
            corpus, next(folders) / "x", format, vocabulary, mix={task: 1}
        )
        written["fasttok"] = result.tokens

    def with_mask(ids):
        return (np.arange(len(ids)) > np.argmax(ids == vocabulary.markers.text)).view(np.uint8)

    def theirs():
        (folder := next(folders)).mkdir()
        documents, written["peer"] = peer_documents(corpus, vocabulary, task == "asr"), 0
        if format == "megatron":
            builder = indexed.IndexedDatasetBuilder(str(folder / "x.bin"))
            masks = indexed.IndexedDatasetBuilder(str(folder / "mask.bin"), np.uint8)
            for ids in documents:
                builder.add_document(ids, [len(ids)])
                if task == "asr":
                    masks.add_document(with_mask(ids), [len(ids)])
                written["peer"] += len(ids)
            builder.finalize(str(folder / "x.idx"))
            masks.finalize(str(folder / "mask.idx"))
        else:
            with webdataset.ShardWriter(str(folder / "%06d.tar"), verbose=0) as writer:
                for number, ids in enumerate(documents):
                    mask = {"mask.npy": with_mask(ids)} if task == "asr" else {}
                    writer.write(
                        {"__key__": str(number), "ids.npy": ids, "json": {"task": task}} | mask
                    )
                    written["peer"] += len(ids)
        for path in folder.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())

    ours()
    millions = written["fasttok"] / 1e6
    result = race(
        {"fasttok": Contender(ours, millions), "peer": Contender(theirs, millions)}, "M tokens/s"
    )
    assert written["fasttok"] == written["peer"]
    target(f"M tokens/s, {task} to {format}", result.rate("fasttok"), at_least=20)
    target(f"times the peer, {task} to {format}", result.ratio("fasttok", "peer"), at_least=1)


@pytest.mark.parametrize("shape", SHAPES)
def test_export(tmp_path, corpus_of, race, target, shape):
    """Tokens are those written. Interleaving writes about half of those that it reads."""
    corpus = corpus_of(shape)
    audio = fasttok.Vocabulary.of(corpus, layout="flat")
    tasks = fasttok.Vocabulary.of(corpus, TOKENIZER, layout="flat")
    cases = {"audio": ("megatron", audio), "90:1:1": ("megatron", tasks)}
    if shape == "mimi":
        cases["90:1:1, delay"] = "megatron", fasttok.Vocabulary.of(corpus, TOKENIZER)
        cases["90:1:1, webdataset"] = "webdataset", tasks
    contenders = {name: exporter(corpus, tmp_path / name, *x) for name, x in cases.items()}
    result = race(contenders, "M tokens/s")
    for name in cases:
        target(f"M tokens/s, {shape}, {name}", result.rate(name), at_least=20)


@pytest.mark.parametrize("options", [(), ("--text-tokenizer", TOKENIZER)], ids=["audio", "90:1:1"])
def test_ten_times_the_size(tmp_path, corpus_of, target, options):
    """The whole command, with its start."""
    peaks = []
    for scale in (1, 10):
        corpus, out = corpus_of("mimi", scale * USUAL), tmp_path / f"x{scale}"
        command, start = (
            [sys.executable, "-c", PEAK, "export", corpus, "--out", out],
            time.perf_counter(),
        )
        output = subprocess.run([*command, *options], check=True, capture_output=True).stdout
        seconds = time.perf_counter() - start
        peaks.append(int(output.split()[-1]) / 1e3)
        target(f"peak MB at {scale} times 100 h, in {seconds:.1f} s", peaks[-1], at_most=800)
    tokens = json.loads(out.with_suffix(".json").read_text())["export"]["tokens"]
    out.with_suffix(".bin").unlink()
    target("MB more at ten times the size", peaks[1] - peaks[0], at_most=25)
    if not options:  # transformers takes seconds to import
        target("M tokens/s, the whole command", tokens / seconds / 1e6, at_least=20)


@pytest.mark.parametrize(("shape", "scale"), [*((shape, 1) for shape in SHAPES), ("mimi", 10)])
def test_dataset(tmp_path, corpus_of, race, target, shape, scale):
    """Only ids that are not padding count."""
    corpus, contenders = corpus_of(shape, scale * USUAL), {}
    for layout in ("delay", "flat"):
        vocabulary = fasttok.Vocabulary.of(corpus, TOKENIZER, layout=layout)
        start = time.perf_counter()
        dataset = fasttok.SpeechDataset(corpus, vocabulary, cache=tmp_path)
        if layout == "delay":
            prepared = scale * USUAL / (time.perf_counter() - start) / 1e6

        def rows(dataset=dataset):
            return [*islice(dataset, 512)]

        used = [row["input_ids"] != vocabulary.markers.pad for row in rows()]
        contenders[layout] = Contender(rows, sum(int(x.sum()) for x in used) / 1e6)
        if layout == "delay":
            filled = np.mean([x.any(0).float().mean() for x in used])
    result = race(contenders, "M tokens/s")
    for layout in contenders:
        target(f"M tokens/s, dataset, {shape} x {scale}, {layout}", result.rate(layout), at_least=2)
    target("M tokens/s, preparing it once", prepared, at_least=2)
    target("share of the steps that are filled", filled, at_least=0.9)
