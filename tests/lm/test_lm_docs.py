from pathlib import Path

import numpy as np
import pytest
import torch
from analysis.fake_corpus import write_tokens
from lm_corpora import POOLED, chapters
from manual import blocks
from transformers import AutoModelForCausalLM

import fasttok
from fasttok.analysis.models import loading, model_folder
from fasttok.lm.model import FILES, WEIGHTS
from fasttok.lm.sequences import Document, encode

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORTER = {"10_000": "1", "1024": "64", "max_seconds=10": "max_seconds=0.16"}


@pytest.mark.filterwarnings("ignore::fasttok.lm.generation.CutShortWarning")
def test_the_example_runs_on_a_pretrained_model(real_speech, tmp_path, monkeypatch):
    try:
        with loading(PRETRAINED):
            folder = model_folder(PRETRAINED, *FILES, *WEIGHTS)
    except fasttok.FasttokError as error:
        pytest.skip(str(error))
    text = torch.arange(1000, 1012)[None]
    before = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(text).logits.detach()

    monkeypatch.chdir(tmp_path)
    Path("LibriSpeech.tokens").symlink_to(real_speech.path)
    example, names = "".join(blocks("lm.md")), {}
    for old, new in SHORTER.items():
        example = example.replace(old, new)
    wrapping, training = example.split("\narguments = ")
    exec(wrapping, names)
    assert torch.equal(names["model"](text).logits, before)
    exec("arguments = " + training, names)
    assert not torch.equal(names["model"](text).logits, before)
    assert [len(x) for x in (names["audio"], *names["chunks"])] == [3840, 1920, 1920]
    assert isinstance(names["text"], str)
    assert (names["scores"] < 0).tolist() == [True, True]


@pytest.mark.parametrize("layout", ["delay", "flat"])
def test_the_pictures_of_the_layouts_are_true(pooled, layout):
    vocabulary = fasttok.Vocabulary.of(pooled, offset=1, layout=layout)
    names = {0: "hi"} | {id: name for name, id in vocabulary.markers._asdict().items()}
    for letter, offset in zip("abc", vocabulary.offsets, strict=True):
        names |= {offset + code: f"{letter}{code}" for code in range(4)}
    codes = np.array([[0, 0, 1, 1], range(4), range(4)])
    ids = encode([Document("tts", [np.array([0]), codes], 1)], vocabulary).ids
    drawn = blocks("lm.md", "")[layout == "flat"].replace(".", "pad").splitlines()
    drawn = [line.split()[-ids.shape[-1] :] for line in drawn]
    assert drawn == [[names[id] for id in row] for row in np.atleast_2d(ids)]


def test_the_example_reads_an_export_back(indexed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clip, names = chapters(POOLED)[0], {}
    corpus = fasttok.open_tokens(write_tokens(tmp_path / "tokens", [clip], POOLED))
    fasttok.export_tokens(corpus, "data/audio")
    exec(*blocks("export.md"), names)
    np.testing.assert_array_equal(names["codes"], corpus[clip["id"]].codes)
