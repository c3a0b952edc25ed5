import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lm_corpora import WORDS, small_tokenizer
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

from fasttok import FasttokError, Vocabulary
from fasttok.lm.layout import delay, flatten, repeat, undelay, unflatten, unrepeat
from fasttok.lm.sequences import Document, decode, encode, most_steps
from fasttok.lm.text import TextTokenizer

quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)
repeat_lists = st.lists(st.sampled_from([1, 1, 2, 4, 8]), max_size=4).flatmap(
    lambda others: st.permutations([1, *others])
)
rngs = st.integers(0, 2**32).map(np.random.default_rng)


def random_codes(rng, repeats, frames, size=50):
    return repeat([rng.integers(size, size=frames * max(repeats) // n) for n in repeats], repeats)


def plain_vocabulary(repeats, layout, lead=None, offset=100):
    books = [{"size": 50, "rate": 8 / n} for n in repeats]
    codec = {"weights": "none", "sample_rate": 8, "frame_size": max(repeats), "codebooks": books}
    return Vocabulary(codec, None, offset, layout, lead)


def test_the_layouts_by_example():
    codes = repeat([[7, 8], [1, 2, 3, 4]], [2, 1])
    assert codes.tolist() == [[7, 7, 8, 8], [1, 2, 3, 4]]
    assert flatten(codes, [100, 200], [2, 1]).tolist() == [107, 201, 202, 108, 203, 204]
    assert delay(codes, -1).tolist() == [[7, 7, 8, 8, -1], [-1, 1, 2, 3, 4]]
    assert delay([[5, 6], [1, 2], [3, 4]], 0, lead=2).tolist() == [
        [5, 6, 0, 0, 0],
        [0, 0, 1, 2, 0],
        [0, 0, 0, 3, 4],
    ]


def test_the_delay_is_musicgens():
    import torch
    from transformers import MusicgenDecoderConfig, MusicgenForCausalLM

    config = MusicgenDecoderConfig(num_codebooks=4, hidden_size=16, num_hidden_layers=0)
    codes = torch.arange(40).view(4, 10)
    started = torch.nn.functional.pad(codes, (1, 0), value=99)
    _, theirs = MusicgenForCausalLM(config).build_delay_pattern_mask(started, 99, 14)
    assert delay(codes, 99).tolist() == theirs[:, 1:].tolist()


@quick
@given(rngs, repeat_lists, st.integers(0, 5), st.sampled_from([0, 65_500, 128_256, 2**31]))
def test_repeating_and_flattening_invert(rng, repeats, frames, offset):
    codes = random_codes(rng, repeats, frames).astype(np.uint16)
    streams = unrepeat(codes, repeats)
    np.testing.assert_array_equal(repeat(streams, repeats), codes)
    offsets = [offset + 50 * book for book in range(len(repeats))]
    ids = flatten(codes, offsets, repeats)
    expected = [int(code) + at for xs, at in zip(streams, offsets, strict=True) for code in xs]
    assert sorted(ids.tolist()) == sorted(expected)
    np.testing.assert_array_equal(unflatten(ids, offsets, repeats), codes)


@quick
@given(rngs, st.integers(2, 9), st.integers(0, 6), st.none() | st.integers(0, 9))
def test_the_delay_inverts(rng, streams, steps, lead):
    codes = rng.integers(256, size=(2, streams, steps), dtype=np.uint8)
    grid = delay(codes, 128_256, lead)
    assert (grid != 128_256).sum() == codes.size
    np.testing.assert_array_equal(undelay(grid, lead), codes)


@quick
@given(rngs, repeat_lists, st.sampled_from([("flat",), ("delay",), ("delay", 0), ("delay", 3)]))
def test_documents_invert(rng, repeats, layout):
    vocabulary = plain_vocabulary(repeats, *layout)

    def block(kind):
        if kind == "t":
            return rng.integers(100, size=rng.integers(12))
        return random_codes(rng, repeats, rng.integers(3))

    kinds = {"asr": "at", "tts": "ta", "interleaved": rng.choice(["a", "t"], rng.integers(1, 5))}
    documents = [
        Document(task, [*map(block, kinds[task])], int(task != "interleaved"))
        for task in rng.choice([*kinds], 3).tolist()
    ]
    ids, mask, ends = encode(documents, vocabulary)
    assert (np.diff([0, *ends]) <= [most_steps(x, vocabulary) for x in documents]).all()
    for ours, back in zip(documents, decode(ids, vocabulary), strict=True):
        assert (ours.task, ours.given) == (back.task, back.given)
        assert [x.tolist() for x in ours.blocks] == [x.tolist() for x in back.blocks]
    # Every token after the prompt is a target exactly once, and no other token is.
    targets = [x for document in documents for x in document.blocks[document.given :]]
    tokens = [x if x.ndim == 1 else flatten(x, vocabulary.offsets, repeats) for x in targets]
    assert sorted(ids[mask & (ids < vocabulary.markers.pad)]) == sorted(np.concatenate(tokens))
    assert not mask[..., [0, *ends[:-1]]].any()
    assert not mask[ids == vocabulary.markers.pad].any()
    assert mask[ids == vocabulary.markers.end].all()


def test_a_lead_starts_speech_under_its_text():
    vocabulary = plain_vocabulary([1, 1], "delay", lead=2)
    _, end, text, audio, stop, _, tts = vocabulary.markers
    _ = vocabulary.markers.pad
    document = Document("tts", [np.array([7, 8, 9]), np.array([[1, 2, 3], [4, 5, 6]])], 1)
    assert encode([document], vocabulary).ids.tolist() == [
        [tts, text, 7, 8, 9, audio, _, _, end],
        [_, _, _, _, 101, 102, 103, stop, _],
        [_, _, _, _, _, 154, 155, 156, _],
    ]


@pytest.mark.parametrize("layout", ["flat", "delay"])
def test_what_would_not_invert_is_refused(layout):
    vocabulary = plain_vocabulary([2, 1], layout)
    for codes, message in [
        ([[1, 2], [3, 4]], "2 times in a row"),
        ([[1], [3]], "2 times in a row"),
        ([[1, 1], [3, 50]], "codebook 1 has codes from 3 to 50"),
        ([[1, 1]], "2 codebooks"),
        ([100], "text ids"),
    ]:
        with pytest.raises(FasttokError, match=message):
            encode([Document("audio", [np.array(codes)])], vocabulary)
    ids = encode([Document("audio", [np.array([[1, 1], [2, 3]])])], vocabulary).ids
    for broken in (ids[..., :-1], ids[..., 1:], np.where(ids == 152, 102, ids)):
        with pytest.raises(FasttokError, match="not whole documents"):
            decode(broken, vocabulary)


def test_a_vocabulary_saves_and_loads(vocabulary, tmp_path):
    vocabulary = replace(vocabulary, offset=128_256, lead=2)
    vocabulary.save(path := tmp_path / "vocabulary.json")
    loaded = Vocabulary.load(tmp_path)
    assert loaded == vocabulary
    assert loaded.text.decode(vocabulary.text.encode("the cat")) == "the cat"
    with pytest.raises(FasttokError, match="is not the vocabulary's"):
        Vocabulary.load(path, small_tokenizer(texts=["other words"]))
    good = path.read_text()
    for text, message in [
        (good[:-9], "vocabulary.json"),
        (good.replace("128276", "128277"), "'codebooks' does not follow"),
        (good.replace('"delay"', '"other"'), "layout"),
        (good.replace('vocabulary": 1', 'vocabulary": 2'), "update fasttok"),
        (good.replace("6.25", "0.001"), "rates"),
        (json.dumps([1]), "object"),
    ]:
        path.write_text(text)
        with pytest.raises(FasttokError, match=message):
            Vocabulary.load(path)


def awkward_texts():
    rng = np.random.default_rng(0)
    parts = [*WORDS[:6], "it", "'s", "12", "3456", "!?", "e\u0301", "\u0301", "语音", "<|end|>"]
    parts += [" "] * 8 + ["\n", "\u00a0"]
    return ["".join(rng.choice(parts, 12)) for _ in range(300)]


@pytest.mark.parametrize("kind", ["gpt2", "llama3", "unsplit", "prefix", "added", "normalized"])
def test_text_gets_the_tokenizers_own_ids(kind):
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    unsplit = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(
        Regex(PRETOKENIZE_REGEX.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), "isolated"
    )
    splitters = {"llama3": pre_tokenizers.Sequence([split, unsplit]), "unsplit": unsplit}
    splitters["prefix"] = pre_tokenizers.ByteLevel(add_prefix_space=True)
    theirs = small_tokenizer(splitters.get(kind), texts := awkward_texts())
    if kind == "added":
        theirs.add_tokens([AddedToken("cat", rstrip=True)])
    if kind == "normalized":
        theirs.normalizer = normalizers.Prepend("_")
    theirs.enable_truncation(2)
    ours = TextTokenizer.of(theirs)
    theirs.no_truncation()
    theirs.encode_special_tokens = True
    for text in texts:
        assert ours.encode(text).tolist() == theirs.encode(" ".join(text.split())).ids


def test_a_special_tokens_name_stays_text(vocabulary):
    assert vocabulary.text.tokenizer("a <|end|>")["input_ids"][-1] == 0
    ids = vocabulary.text.encode("a <|end|>")
    assert 0 not in ids
    assert vocabulary.text.decode(ids) == "a <|end|>"


def test_a_tokenizer_in_python_serves_too():
    from transformers import ByT5Tokenizer

    text = TextTokenizer.of(ByT5Tokenizer(), lowercase=True)
    assert text.encode("A </s>").tolist() == [3 + byte for byte in b"a </s>"]


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(FasttokError, match=str(tmp_path)):
        TextTokenizer.of(tmp_path)
