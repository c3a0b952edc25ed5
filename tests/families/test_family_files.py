"""Where the families' files are found, and what is said of bad ones."""

import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import fasttok
from fasttok import FasttokError, errors

TEACHER = "semantic_model_config"
ENTRIES = "quantizer.layers.0._codebook.weight"


@pytest.fixture
def copy(tiny_folder, tmp_path):
    return lambda family: shutil.copytree(tiny_folder(family), tmp_path / family)


def weights_hash(model):
    return fasttok.load(model, backend="torch").describe()["weights"]


def change_config(folder, changes):
    config = json.loads((folder / "config.json").read_text())
    for key, value in changes.items():
        config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("family", "name", "published"),
    [
        ("speechtokenizer", "SpeechTokenizer.pt", "speechtokenizer_hubert_avg/SpeechTokenizer.pt"),
        ("speechtokenizer", "SpeechTokenizer.pt", "speechtokenizer/ckpt.dev"),
        ("bigcodec", "bigcodec.pt", "bigcodec.pt"),
    ],
)
def test_a_repository_loads_by_id_as_a_folder_and_by_its_file(
    family, name, published, tiny_folder, tmp_path, monkeypatch
):
    source, repository = tiny_folder(family), tmp_path / "repository"
    (file := repository / published).parent.mkdir(parents=True)
    shutil.copy(source / name, file)
    if family == "speechtokenizer":
        shutil.copy(source / "config.json", file.parent)

    class Missing(huggingface_hub.errors.RemoteEntryNotFoundError):
        def __init__(self): ...

    def download(model, name):
        if not (repository / name).exists():
            raise Missing
        return str(repository / name)

    expected = weights_hash(source)
    assert weights_hash(repository) == weights_hash(file) == expected
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda url: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert weights_hash("someone/codec") == expected

    def cached(model, name):
        return str(repository / name) if (repository / name).exists() else None

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", pytest.fail)
    assert weights_hash("someone/codec") == expected
    assert weights_hash(file.rename(file.with_name("best.ckpt"))) == expected
    with pytest.raises(FasttokError, match="give the path of their file"):
        fasttok.load(repository)


def test_both_spellings_of_a_weight_norm_give_the_same_weights(copy):
    folder = copy("xcodec")
    expected, weights = weights_hash(folder), load_file(folder / "model.safetensors")
    for new, old in (("original0", "weight_g"), ("original1", "weight_v")):
        (name,) = (name for name in weights if name.endswith(new))
        weights[name.replace(f"parametrizations.weight.{new}", old)] = weights.pop(name)
    save_file(weights, folder / "old.safetensors")
    assert weights_hash(folder / "old.safetensors") == expected


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pickled_code_is_refused_and_not_run(tmp_path):
    torch.save({"generator": Touch(tmp_path / "ran")}, tmp_path / "bigcodec.pt")
    with pytest.raises(FasttokError, match=r"bigcodec\.pt holds pickled code"):
        fasttok.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_keys_that_make_transformers_fetch_code_never_reach_it(copy):
    folder = copy("xcodec")
    keys = {"attn_implementation": "someone/kernel", "auto_map": {"AutoModel": "mine.Model"}}
    change_config(folder, {TEACHER: keys})
    config = fasttok.load(folder).encoder.branches.semantic.teacher.model.config
    assert (config._attn_implementation, hasattr(config, "auto_map")) == ("sdpa", False)


@pytest.mark.parametrize("content", [None, b"", b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_damaged_torch_file_is_named(copy, content):
    file = copy("bigcodec") / "bigcodec.pt"
    if content is None:
        os.truncate(file, file.stat().st_size // 2)
    else:
        file.write_bytes(content)
    with pytest.raises(FasttokError, match=r"bigcodec\.pt: it is cut short"):
        fasttok.load(file)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.pop("model.2.block.0.act.beta"), "has no tensor generator.model.2"),
        (lambda x: x["model.0.bias"].fill_(torch.nan), "model.0.bias holds NaN"),
        (lambda x: x.update({"model.0.weight_g": torch.ones(3)}), "norms of generator.model.0"),
        (lambda x: x.update({ENTRIES: torch.ones(3)}), "not 2 axes"),
        (lambda x: x.update({ENTRIES: torch.ones(0, 8)}), "its codebook's shape"),
        (lambda x: x.update({ENTRIES.replace("0", "1"): x[ENTRIES]}), "number of codebooks is 2"),
        (lambda x: x.pop(ENTRIES), "does not hold the tensors of"),
    ],
)
def test_tensors_that_do_not_fit_are_named(copy, change, message):
    states = torch.load(file := copy("bigcodec") / "bigcodec.pt")
    change(states["generator"])
    torch.save(states, file)
    with pytest.raises(FasttokError, match=rf"bigcodec\.pt.*{message}"):
        fasttok.load(file)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("xcodec", {"strides": [2, 1]}, r"strides is \[2, 1\]"),
        ("xcodec", {"sample_rate": 24000}, "sample_rate is 24000"),
        ("xcodec", {"kernel_size": 4}, "must be odd"),
        ("xcodec", {"target_bandwidths": [0.1]}, "must pay for"),
        ("xcodec", {"acoustic_model_config": {"upsampling_ratios": [4, 4]}}, "multiply to"),
        ("xcodec", {TEACHER: {"model_type": "bert"}}, "model_type is 'bert'"),
        ("xcodec", {TEACHER: {"num_hidden_layers": 10**9}}, "<= 256"),
        ("xcodec", {TEACHER: {"num_attention_heads": 5}}, "multiple of num_attention_heads"),
        ("xcodec", {TEACHER: {"conv_stride": [2] * 7}}, "every 320"),
        ("xcodec2", {TEACHER: {"add_adapter": True}}, "add_adapter is True"),
        ("xcodec2", {"num_key_value_heads": 2}, "runs only 4"),
        ("xcodec2", {"quantization_levels": [64] * 8}, "product"),
        ("xcodec2", {"hidden_size": "64"}, "hidden_size is '64'"),
        ("speechtokenizer", {"activation": "Tanh"}, "activation is 'Tanh'"),
        ("speechtokenizer", {"n_residual_layers": 40}, "dilations stop"),
    ],
)
def test_a_config_that_cannot_run_is_named(copy, family, changes, message):
    change_config(folder := copy(family), changes)
    with pytest.raises(FasttokError, match=rf"config\.json: .*{message}"):
        fasttok.load(folder)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("speechtokenizer", {"n_filters": 8}, r"SpeechTokenizer\.pt: encoder.* has shape"),
        (
            "speechtokenizer",
            {"lstm_layers": 1},
            r"SpeechTokenizer\.pt: encoder.*_l1.* has no place",
        ),
        ("xcodec", {TEACHER: {"num_hidden_layers": 3}}, r"safetensors has no tensor .*layers\.2"),
    ],
)
def test_a_config_of_other_weights_is_named(copy, family, changes, message):
    change_config(folder := copy(family), changes)
    with pytest.raises(FasttokError, match=message):
        fasttok.load(folder)


def test_speechtokenizer_guesses_no_setting(copy):
    (folder := copy("speechtokenizer")).joinpath("config.json").write_text("{}")
    with pytest.raises(FasttokError, match=r"config\.json: sample_rate is None"):
        fasttok.load(folder)
    (folder / "config.json").unlink()
    with pytest.raises(FasttokError, match=r"has no config\.json"):
        fasttok.load(folder)


def test_too_many_codebooks_are_refused(family, tiny_folder):
    with pytest.raises(FasttokError, match="codebooks is 8; this model has"):
        fasttok.load(tiny_folder(family), codebooks=8)


def test_a_teacher_names_its_extra(tiny_folder, monkeypatch):
    folder = tiny_folder("xcodec")
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    with pytest.raises(FasttokError, match=r"needs transformers.*\[teachers\]"):
        fasttok.load(folder)
