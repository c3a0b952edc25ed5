import json
import pickle
from collections import Counter
from itertools import chain, count, islice, pairwise
from random import Random

import numpy as np
import pytest
import torch
from analysis.fake_corpus import spoken_latents, write_latents, write_tokens
from lm_corpora import MIXED, POOLED, SINGLE, chapters, random_clip, write_chapters
from torchdata.stateful_dataloader import StatefulDataLoader

from fasttok import FasttokError, SpeechDataset, Vocabulary, open_tokens
from fasttok.lm import dataset as dataset_module
from fasttok.lm import passages
from fasttok.lm.sequences import Document, decode, most_steps
from fasttok.lm.store import Cutting, Store
from fasttok.lm.tasks import Tasks, UnusedClipWarning

ONE = [(100, 12.5)]
SENTENCE = 'The cat sat. "It was 42, and very old!"'
SPOKEN = ["the", "cat", "sat", "it", "was", "forty", "two", "and", "very", "old"]


def store_of(tmp_path, clips, books, tokenizer=None, **cutting):
    corpus = open_tokens(write_tokens(tmp_path / "tokens", clips, books))
    vocabulary = Vocabulary.of(corpus, tokenizer)
    return Store.build(tmp_path, [corpus], vocabulary, Cutting(**cutting)), vocabulary


def same(rows, others):
    pairs = list(zip(rows, others, strict=True))
    return all(torch.equal(a[name], b[name]) for a, b in pairs for name in a)


def spoken_in(rows, vocabulary):
    """The audio blocks' codes."""
    documents = (x for row in rows for x in decode(row["input_ids"], vocabulary))
    return [str(x.tolist()) for document in documents for x in document.blocks if x.ndim == 2]


def test_consecutive_utterances_are_found_in_any_order(tmp_path, monkeypatch):
    monkeypatch.setattr(passages, "BUCKET_ROWS", 4)
    rng = np.random.default_rng(0)
    expected = [
        [{"id": f"a/ch-{n}.mp3", "speaker": "a"} for n in (8, 9, 10)],
        [{"id": "a/ch-12.mp3", "speaker": "a"}],  # one is missing
        [{"id": "a/ch-13.mp3", "speaker": "b"}],
        [{"id": f"take {n} (clean).WAV"} for n in (1, 2)],
        [{"id": "b1/x.wav"}],
        [{"id": "b2/x.wav"}],
        [{"id": id, "recording": "talk", "offset": at} for id, at in [("z", 0.0), ("y", 3.0)]],
        [{"id": "late", "recording": "talk", "offset": 60.0}],
        [{"id": "left", "recording": "talk", "offset": 1.0, "channel": 0}],
        [{"id": f"s{n}", "recording": "long", "offset": float(n)} for n in range(32)],
        [{"id": "s32", "recording": "long", "offset": 32.0}],
    ]
    clips = [random_clip(rng, books=ONE, frames=10, **x) for group in expected for x in group]
    store, _ = store_of(tmp_path, [clips[i] for i in rng.permutation(len(clips))], ONE)
    found = [[clip for clip, _, _ in passage] for passage in store]
    assert sorted(found) == sorted([x["id"] for x in group] for group in expected)


def test_tasks_are_mixed_90_to_1_to_1_and_use_each_clip_once(tmp_path, tokenizer):
    store, vocabulary = store_of(tmp_path, chapters(POOLED), POOLED, tokenizer)
    corpus, found = dict(open_tokens(tmp_path / "tokens").items()), list(store)
    tasks, dice, counts, kinds = Tasks(vocabulary, None, 64), Random(0), Counter(), Counter()
    for epoch in range(1000):
        documents = [x for passage in found for x in tasks.documents(passage, dice)]
        assert sorted(id for x in documents for id in x.clips) == sorted(corpus)
        counts.update(x.task for x in documents)
        kinds.update(b.ndim for x in documents if x.task == "interleaved" for b in x.blocks)
        for task, blocks, _, clips in documents if epoch < 50 else ():
            assert clips == sorted(clips)
            for block, id in zip(blocks, clips * (1 + (task != "interleaved")), strict=True):
                whole = (
                    corpus[id].codes if block.ndim == 2 else vocabulary.text.encode(corpus[id].text)
                )
                np.testing.assert_array_equal(block, whole)
    for task in ("asr", "tts"):
        assert counts[task] / counts.total() == pytest.approx(1 / 92, rel=0.3)
    assert kinds[2] / kinds.total() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("layout", ["flat", "delay"])
def test_a_long_clip_is_split_and_never_cut_short(tmp_path, tokenizer, layout):
    clip = random_clip(np.random.default_rng(0), "long", MIXED, 30, words=100)
    store, _ = store_of(tmp_path, [clip], MIXED, tokenizer)
    vocabulary = Vocabulary.of(tmp_path / "tokens", tokenizer, layout=layout)
    ((piece,),), seen = store, set()
    for seed in range(6):
        tasks = Tasks(vocabulary, {"interleaved": 1e-9, "asr": 1}, 40)
        with pytest.warns(UnusedClipWarning, match="long needs over 40 steps for asr"):
            documents = list(tasks.documents([piece], Random(seed)))
        assert max(most_steps(x, vocabulary) for x in documents) <= 40
        whole = np.concatenate([block for x in documents for block in x.blocks], axis=-1)
        np.testing.assert_array_equal(whole, piece[whole.ndim])
        seen.add(whole.ndim)
    assert seen == {1, 2}
    with pytest.warns(UnusedClipWarning), pytest.raises(FasttokError, match="fits a task in 40"):
        SpeechDataset(tmp_path / "tokens", vocabulary, 40, mix={"tts": 1})


def timed_clip(words, text=SENTENCE, **fields):
    clip = {"id": "a", "codes": [np.arange(100)], "text": text, "extra": json.dumps(words)}
    return [clip | fields]


TIMED = [(word, 0.8 * n) for n, word in enumerate(SPOKEN)]


@pytest.mark.parametrize(
    ("extra", "origin"),
    [
        ({"words": [{"word": w, "start": t, "end": t + 0.5} for w, t in TIMED]}, "clip"),
        (
            {"words": [{"Word": f" {w.upper()}", "Start Time": f"{t:.1f}"} for w, t in TIMED]},
            "clip",
        ),
        ({"words": json.dumps([[w, t, t + 0.5] for w, t in TIMED])}, "clip"),
        ({"words": 10, "word_times": [[t, t + 0.5, w] for w, t in TIMED]}, "clip"),
        ({"chunks": [{"text": w, "timestamp": [t, None]} for w, t in TIMED]}, "clip"),
        ({"words": [{"word": w} | ({} if w == "two" else {"start": t}) for w, t in TIMED]}, "clip"),
        ({"alignment": {"word": [[w, 100 + t, 0.5, None] for w, t in TIMED]}}, "recording"),
    ],
)
def test_word_times_cut_text_and_audio_at_one_word(tmp_path, tokenizer, extra, origin):
    clips = timed_clip(extra, offset=100.0)
    store, vocabulary = store_of(
        tmp_path, clips, ONE, tokenizer, block_seconds=2.7, word_times=origin
    )
    (pieces,) = store
    # "42" is not how it was aligned, so no cut touches it.
    assert [vocabulary.text.decode(text) for _, text, _ in pieces] == [
        "The cat sat.",
        '"It was 42, and',
        'very old!"',
    ]
    assert [int(codes[0, 0]) for _, _, codes in pieces] == [0, 30, 80]
    (document,) = Tasks(vocabulary, {"asr": 1}, None).documents(pieces, Random(0))
    assert document.blocks[0].tolist() == [list(range(100))]
    assert document.blocks[1].tolist() == vocabulary.text.encode(SENTENCE).tolist()
    tasks, dice = Tasks(vocabulary, {"interleaved": 1}, None), Random(0)
    shapes = {tuple(b.ndim for b in next(tasks.documents(pieces, dice)).blocks) for _ in range(80)}
    assert shapes == {(1,), (2,), (1, 2), (2, 1), (1, 2, 1), (2, 1, 2)}


def test_word_times_in_a_script_without_spaces(tmp_path, tokenizer):
    words = {"words": [["今天", 0.0], ["天气", 2.0], ["很好", 4.0]]}
    clips = timed_clip(words, "今天天气。很好")
    store, vocabulary = store_of(tmp_path, clips, ONE, tokenizer, block_seconds=4)
    assert [vocabulary.text.decode(x[1]) for x in next(iter(store))] == ["今天天气。", "很好"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            [["the", 0], ["cat", 800]],
            "a: its words start from 0 to 800, outside the clip's 0 to 8 s",
        ),
        ([{"word": "the", "start": "soon"}], "the start is 'soon'"),
        ([{"start": 1}], "no word"),
        ("[{'word': 'the'}]", "not valid JSON"),
    ],
)
def test_bad_word_times_are_named(tmp_path, tokenizer, words, message):
    with pytest.raises(FasttokError, match=message):
        store_of(tmp_path, timed_clip({"words": words}), ONE, tokenizer)
    store, _ = store_of(
        tmp_path / "b", timed_clip({"words": words}), ONE, tokenizer, word_times="ignore"
    )
    assert [len(pieces) for pieces in store] == [1]


@pytest.mark.parametrize(
    ("books", "layout"), [(SINGLE, "delay"), (MIXED, "flat"), (MIXED, "delay")]
)
def test_rows_hold_whole_documents(tmp_path, tokenizer, books, layout):
    corpus = open_tokens(write_chapters(tmp_path / "tokens", books))
    vocabulary = Vocabulary.of(corpus, tokenizer, layout=layout, offset=128_256)
    rows = SpeechDataset(corpus, vocabulary, 250, mix={"asr": 1, "tts": 1}).one_pass()
    assert sorted(spoken_in(rows, vocabulary)) == sorted(
        str(x.codes.tolist()) for x in corpus.values()
    )
    for row in rows:
        ids, labels, positions = row.values()
        assert ids.shape == labels.shape == (*ids.shape[:-1], 250)
        assert torch.equal(ids[labels >= 0], labels[labels >= 0])
        ends = (torch.atleast_2d(ids)[0] == vocabulary.markers.end).nonzero()[:, 0] + 1
        edges = pairwise([0, *ends.tolist(), 250])
        assert positions.tolist() == [n for a, b in edges for n in range(b - a)]


@pytest.mark.parametrize(
    ("task", "blocks", "fill"), [("audio", (1, 15), 0.98), ("interleaved", (13, 17), 0.93)]
)
def test_packing_fills_rows_and_keeps_every_block(vocabulary, task, blocks, fill):
    """No two of the interleaved documents fit one row."""
    rng, numbers = np.random.default_rng(0), count()
    documents = [
        Document(task, [np.full(rng.integers(19, 25), next(numbers)) for _ in range(size)])
        for size in rng.integers(*blocks, 500)
    ]
    rows = dataset_module.pack(documents, 512, vocabulary)
    steps = [sum(most_steps(x, vocabulary) for x in row) for row in rows]
    assert max(steps) <= 512
    assert np.mean(steps) / 512 > fill
    packed = sorted([block[0] for block in x.blocks] for row in rows for x in row)
    assert list(chain(*packed)) == list(range(next(numbers)))
    assert (len(packed) == 500) == (task == "audio")


def test_ranks_divide_an_epoch_and_one_rank_covers_all_in_time(tmp_path):
    corpus = open_tokens(write_chapters(tmp_path / "tokens", POOLED, frames=(6, 7)))
    vocabulary, everything = (
        Vocabulary.of(corpus),
        sorted(str(x.codes.tolist()) for x in corpus.values()),
    )

    def heard(rank, rows):  # a row holds one clip
        dataset = SpeechDataset(corpus, vocabulary, 20, share=(rank, 3))
        return spoken_in(islice(dataset, rows), vocabulary)

    assert sorted(heard(0, 10) + heard(1, 10) + heard(2, 10)) == everything
    assert sorted(heard(0, 30)) == everything
    assert (
        len(spoken_in(islice(SpeechDataset(corpus, vocabulary, 20, share=(49, 50)), 3), vocabulary))
        == 3
    )


def test_the_dataset_is_seeded_and_resumes_anywhere(pooled, vocabulary, monkeypatch):
    monkeypatch.setattr(dataset_module, "WINDOW_ROWS", 3)

    def new(seed=0):
        return SpeechDataset(pooled, vocabulary, 48, seed=seed)

    dataset, rows, states = new(), [], []
    for row in islice(dataset, 40):
        rows.append(row)
        states.append(json.loads(json.dumps(dataset.state_dict())))
    assert states[-1]["position"][0] > 1
    assert same(islice(pickle.loads(pickle.dumps(new())), 40), rows)
    assert not same(islice(new(seed=1), 40), rows)
    for taken, state in enumerate(states[:30], 1):
        dataset.load_state_dict(state)
        assert same(islice(dataset, 10), rows[taken : taken + 10])
    (other := new(seed=1)).load_state_dict(states[3])
    with pytest.raises(FasttokError, match="saved with another"):
        iter(other)


@pytest.mark.filterwarnings("ignore:.*(fork|set_vital|worker processes)")
def test_workers_divide_a_rank_and_resume(tmp_path):
    corpus = open_tokens(write_chapters(tmp_path / "tokens", POOLED, frames=(6, 7)))
    dataset = SpeechDataset(corpus, vocabulary := Vocabulary.of(corpus), 20)
    loader, resumed = (StatefulDataLoader(dataset, None, num_workers=2) for _ in range(2))
    rows = iter(loader)
    first, state, rest = [*islice(rows, 7)], loader.state_dict(), [*islice(rows, 23)]
    assert len(set(spoken_in(first + rest, vocabulary))) == 30
    resumed.load_state_dict(state)
    assert same(islice(resumed, 23), rest)
    with pytest.raises(FasttokError, match="StatefulDataLoader"):
        dataset.state_dict()


def test_the_cache_follows_the_corpus(tmp_path):
    def clips_seen():
        vocabulary = Vocabulary.of(tmp_path / "tokens")
        dataset = SpeechDataset(tmp_path / "tokens", vocabulary, 64, cache=tmp_path / "cache")
        return len(spoken_in(dataset.one_pass(), vocabulary)), len(
            [*(tmp_path / "cache").iterdir()]
        )

    write_chapters(tmp_path / "tokens", POOLED, count=1)
    assert clips_seen() == clips_seen() == (5, 1)
    (shard,) = write_chapters(tmp_path / "more", POOLED, count=2).iterdir()
    shard.rename(tmp_path / "tokens" / shard.name.replace("01-", "02-"))  # it replaces five rows
    assert clips_seen() == (10, 2)


def test_clips_without_text_are_spoken_or_counted(tmp_path, tokenizer):
    clips = chapters(POOLED, count=1)
    clips[0]["text"], clips[1]["text"], clips[2]["codes"] = None, " ", [[], [], []]
    store, vocabulary = store_of(tmp_path, clips, POOLED, tokenizer)
    tasks = Tasks(vocabulary, {"interleaved": 1}, None)
    assert sum(len(x.blocks) for p in store for x in tasks.documents(p, Random(0))) == 4
    tasks = Tasks(vocabulary, {"asr": 1}, None)
    with pytest.warns(UnusedClipWarning, match="has no transcript"):
        assert sum(1 for p in store for _ in tasks.documents(p, Random(0))) == 2
    assert tasks.left_out == 2


def test_unsuitable_corpora_get_clear_errors(tmp_path, pooled, vocabulary):
    silent = write_tokens(tmp_path / "a", [x | {"text": None} for x in chapters(POOLED)], POOLED)
    retrained = open_tokens(pooled.path)
    retrained.info["weights"] = "other"
    latents = write_latents(tmp_path / "c", spoken_latents(2, 1, 5), "gaussian", 6)
    for tokens, options, message in [
        (silent, {}, "a has no transcripts"),
        (write_chapters(tmp_path / "b", SINGLE), {}, "b holds the tokens of another codec.*65536"),
        ([pooled, retrained], {}, "another codec.*differ in weights"),
        (latents, {}, "continuous latents"),
        (pooled, {"mix": {"chat": 1}}, "no task 'chat'"),
        (pooled, {"mix": {"asr": 0}}, "not all 0"),
        (pooled, {"length": 5}, "one frame of audio takes 6"),
    ]:
        with pytest.raises(FasttokError, match=message):
            SpeechDataset(tokens, vocabulary, **options)
    with pytest.raises(FasttokError, match="asr needs a text tokenizer"):
        SpeechDataset(pooled, Vocabulary.of(pooled), mix={"asr": 1})
    assert SpeechDataset(silent, vocabulary, mix={"audio": 1}).one_pass()
