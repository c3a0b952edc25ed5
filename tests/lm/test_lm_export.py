import json
import sys
import tarfile
import warnings

import numpy as np
import pytest
import webdataset
from analysis.fake_corpus import write_tokens
from lm_corpora import MIMI, POOLED, SINGLE, chapters, write_chapters

from fasttok import FasttokError, Vocabulary, cli, export_tokens, open_tokens
from fasttok.lm import export, megatron
from fasttok.lm.drafts import draft_for
from fasttok.lm.sequences import decode, encode


@pytest.fixture
def run(monkeypatch, capsys):
    def main(*arguments):
        monkeypatch.setattr(sys, "argv", ["fasttok", "export", *map(str, arguments)])
        monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
        with warnings.catch_warnings(), pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code, "".join(capsys.readouterr())

    return main


@pytest.fixture(autouse=True)
def several_batches(monkeypatch):
    monkeypatch.setattr(export, "BATCH_TOKENS", 200)
    monkeypatch.setattr(megatron, "CHUNK", 7)


def notes(prefix):
    return [json.loads(line) for line in prefix.with_suffix(".jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("books", "offset", "dtype"),
    [
        (MIMI, 0, np.uint16),
        (MIMI, 49_108, np.uint16),  # 65,499 ids
        (MIMI, 49_152, np.int32),  # only the markers pass 16 bits
        (MIMI, 128_256, np.int32),
        (SINGLE, 0, np.int32),
    ],
)
def test_megatron_reads_the_exact_ids(tmp_path, run, indexed, books, offset, dtype):
    clips = {clip["id"]: clip for clip in chapters(books)}
    next(iter(clips.values()))["codes"][-1][0] = books[-1][0] - 1
    tokens, out = write_tokens(tmp_path / "tokens", clips.values(), books), tmp_path / "new/train"
    assert run(tokens, "--format", "megatron", "--out", out, "--offset", offset)[0] == 0
    assert sorted(x.suffix for x in out.parent.iterdir()) == [".bin", ".idx", ".json", ".jsonl"]
    dataset, layout = (
        indexed.IndexedDataset(str(out)),
        json.loads(out.with_suffix(".json").read_text()),
    )
    assert dataset.index.dtype == dtype == indexed.DType.optimal_dtype(layout["size"])
    assert [book["offset"] for book in layout["codebooks"]] == [
        offset + 2048 * k for k in range(len(books))
    ]
    builder = indexed.IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), dtype)
    for number, note in enumerate(notes(out)):
        frames = zip(*clips.pop(*note["clips"])["codes"], strict=True)
        audio = [offset + 2048 * k + int(code) for frame in frames for k, code in enumerate(frame)]
        ids = [layout["markers"]["audio"], *audio, layout["markers"]["end"]]
        assert dataset[number].tolist() == ids
        builder.add_document(ids, [len(ids)])
    assert not clips
    builder.finalize(str(tmp_path / "theirs.idx"))
    for suffix in (".bin", ".idx"):
        assert out.with_suffix(suffix).read_bytes() == (tmp_path / f"theirs{suffix}").read_bytes()


@pytest.mark.parametrize("layout", [["--layout", "flat"], ["--layout", "delay", "--lead", "2"]])
def test_both_formats_hold_the_same_tasks(tmp_path, run, indexed, pooled, tokenizer, layout):
    options = [pooled.path, "--text-tokenizer", tokenizer, "--mix", "1:1:1", "--offset", 128_256]
    prefix = tmp_path / "m"
    assert run(*options, *layout, "--out", prefix)[0] == 0
    vocabulary = Vocabulary.load(prefix)
    mix = dict.fromkeys(("interleaved", "asr", "tts"), 1)
    result = export_tokens(
        pooled, tmp_path / "w", "webdataset", vocabulary, mix=mix, shard_bytes=9000
    )
    assert Vocabulary.load(tmp_path / "w") == vocabulary
    shards = sorted(map(str, (tmp_path / "w").glob("*.tar")))
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode())
    ids, masks = (indexed.IndexedDataset(f"{prefix}{name}") for name in ("", ".mask"))
    assert len(shards) > 2
    assert len({x["__key__"] for x in samples}) == len(ids) == sum(result.documents.values())
    assert [x["json"] for x in samples] == notes(prefix)
    assert sorted(id for x in samples for id in x["json"]["clips"]) == sorted(pooled)
    assert {x["json"]["task"] for x in samples} == set(mix)
    for number, sample in enumerate(samples):
        assert sample["ids.npy"].T.ravel().tolist() == ids[number].tolist()
        assert sample["mask.npy"].T.ravel().tolist() == masks[number].tolist()
        (document,) = decode(ids[number], vocabulary)
        np.testing.assert_array_equal(sample["mask.npy"], encode([document], vocabulary).loss_mask)
        clips = sample["json"]["clips"] * (1 + document.given)
        for block, record in zip(document.blocks, map(pooled.get, clips), strict=True):
            if block.ndim == 1:
                assert block.tolist() == vocabulary.text.tokenizer(record.text)["input_ids"]
            else:
                np.testing.assert_array_equal(block, record.codes)
    with tarfile.open(shards[0]) as tar:
        assert tar.getnames()[:3] == [f"{'0' * 12}.{x}" for x in ("ids.npy", "mask.npy", "json")]


def test_tasks_do_not_depend_on_the_order_of_rows(tmp_path, vocabulary):
    for name, step, seed in [("a", 1, 0), ("b", -1, 0), ("c", 1, 1)]:
        tokens = write_tokens(tmp_path / f"{name}.tokens", chapters(POOLED)[::step], POOLED)
        export_tokens(tokens, tmp_path / name, vocabulary=vocabulary, seed=seed)
    a, b, c = ((tmp_path / f"{name}.bin").read_bytes() for name in "abc")
    assert a == b != c


@pytest.mark.parametrize("format", ["megatron", "webdataset"])
def test_an_export_appears_whole_or_not_at_all(tmp_path, pooled, format):
    out, calls = tmp_path / "out", []

    def interrupt(stage):
        calls.append([path for path in tmp_path.iterdir() if not path.name.startswith(".")])
        if len(calls) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export_tokens(pooled, out, format, progress=interrupt)
    assert calls == [[], []]
    assert not list(tmp_path.iterdir())
    with draft_for(out, wait=False), pytest.raises(FasttokError, match="another process"):
        export_tokens(pooled, out, format)
    (tmp_path / ".out.draft/export").mkdir(parents=True)  # as kill -9 leaves it
    export_tokens(pooled, out, format)
    assert not list(tmp_path.glob(".*"))
    with pytest.raises(FasttokError, match="exists and is not overwritten"):
        export_tokens(pooled, out, format)


def test_several_corpora_and_a_length(tmp_path, pooled):
    other = open_tokens(write_chapters(tmp_path / "other", POOLED, count=1, seed=1))
    export_tokens([pooled, other], tmp_path / "out.bin", length=17)
    vocabulary = Vocabulary.load(tmp_path / "out")
    documents = decode(np.fromfile(tmp_path / "out.bin", np.uint16), vocabulary)
    assert max(x.blocks[0].shape[1] for x in documents) == 6
    whole = np.hstack([record.codes for corpus in (pooled, other) for record in corpus.values()])
    np.testing.assert_array_equal(np.hstack([x.blocks[0] for x in documents]), whole)


def test_the_command_names_what_is_wrong(tmp_path, run, pooled, tokenizer):
    def changed(name, **fields):
        clips = chapters(POOLED)
        return write_tokens(tmp_path / name, [*clips, clips[0] | {"id": "bad"} | fields], POOLED)

    silent = write_tokens(tmp_path / "a", [x | {"text": None} for x in chapters(POOLED)], POOLED)
    single, text = write_chapters(tmp_path / "b", SINGLE), ["--text-tokenizer", tokenizer]
    first = tmp_path / "first"
    assert run(pooled.path, "--out", first)[0] == 0
    for arguments, message in [
        ([silent, *text], "a has no transcripts"),
        ([pooled.path, single], "b holds the tokens of another codec"),
        ([single, "--vocabulary", first], "b holds the tokens of another codec"),
        ([single, "--vocabulary", first, "--offset", 1], "--vocabulary settles"),
        (
            [changed("c", codes=[[70_000], [1, 1], [1, 1]])],
            "c: bad is damaged: a code is out of range",
        ),
        ([changed("d", codes=[[1], [1, 1], [1]])], "d: bad is damaged: its codebooks' lengths"),
        ([changed("e", codes=[[1], [1, 1]])], "e: bad is damaged: it does not have 3"),
        ([pooled.path, *text, "--offset", 5], "audio ids start at"),
        ([pooled.path, "--offset", 2**31], "32 bits"),
        ([pooled.path, "--mix", "asr"], "needs a text tokenizer"),
        ([pooled.path, "--mix", "asr=x"], "write it as"),
        ([pooled.path, "--lead", 2], "needs the delay layout"),
        ([pooled.path, "--format", "csv"], "megatron or webdataset"),
        ([tmp_path / "missing"], "does not exist"),
    ]:
        status, output = run(*arguments, "--out", tmp_path / "out")
        assert status == 1
        assert message in output
    assert not list(tmp_path.glob("*out*"))
