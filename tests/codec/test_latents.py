"""Continuous codecs: the contract, the shards, and checkpoints in the SphereVAE authors' layout."""

import os
import random
import re
from pathlib import Path

import datasets
import duckdb
import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from contract import all_equal
from manual import ROOT, blocks
from oracle import babble, padded, snr

import fasttok
from fasttok import FasttokError
from fasttok.codecs import trained
from fasttok.corpus.restore import decode_to_files
from fasttok.corpus.verify import verify_tokens

DIM, HOP = 8, 960
SEANET = {
    "dimension": 32,
    "n_filters": 4,
    "n_residual_layers": 1,
    "ratios": [8, 6, 5, 4],
    "last_kernel_size": 3,
    "causal": True,
    "pad_mode": "constant",
}
TRANSFORMER = {"num_heads": 2, "num_layers": 2, "dim_feedforward": 48, "context": 9}
# As their trainer writes it: each table is tagged with a class of its own.
TAG = "!!python/object:utils.utils.HParams"
SETTINGS = f"model: {TAG}\n  seanet: {TAG} {SEANET}\n  transformer: {TAG} {TRANSFORMER}\n"


class Theirs(torch.nn.Module):
    """Kyutai's modules, which the authors build on, under the authors' names."""

    def __init__(self):
        os.environ["NO_TORCH_COMPILE"] = "1"
        from moshi.modules import SEANetDecoder, SEANetEncoder
        from moshi.modules.transformer import ProjectedTransformer

        super().__init__()
        fixed = {"causal": True, "layer_scale": 0.01, "positional_embedding": "rope"}
        self.encoder, self.decoder = SEANetEncoder(**SEANET), SEANetDecoder(**SEANET)
        self.encoder_transformer, self.decoder_transformer = (
            ProjectedTransformer(32, (32,), 32, conv_layout=True, **fixed, **TRANSFORMER)
            for _ in range(2)
        )
        self.quant_proj = torch.nn.Linear(32, DIM + 1)
        self.post_quant_proj = torch.nn.Linear(DIM, 32)
        for weight in self.requires_grad_(False).parameters():
            weight.normal_(0, weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.3)

    def encode(self, wave):
        head = self.quant_proj(self.encoder_transformer(self.encoder(wave[None, None]))[0][0].T)
        means = torch.nn.functional.normalize(head[:, :-1], dim=1) * DIM**0.5
        return means.T, torch.nn.functional.softplus(head[:, -1]) + 1

    def decode(self, latents):
        x = self.post_quant_proj(latents.T).T[None]
        return self.decoder(self.decoder_transformer(x)[0])[0, 0]

    def weights(self):
        return {
            k.replace("in_projs.0.", "in_proj_").replace("projs.0", "proj"): x
            for k, x in self.state_dict().items()
        }


@pytest.fixture(scope="module")
def theirs():
    torch.manual_seed(0)
    return Theirs().eval()


def save(folder, content, settings=SETTINGS):
    torch.save(content, folder / "G_5000.pth")
    (folder / "config.yaml").write_text(settings)
    return folder / "G_5000.pth"


@pytest.fixture(scope="module")
def model(theirs, tmp_path_factory):
    optimizer = {"state": {0: {"exp_avg": torch.zeros(3)}}, "param_groups": [{"lr": 2e-4}]}
    content = {"model": theirs.weights(), "step": 5000, "optimizer": optimizer}
    return save(tmp_path_factory.mktemp("spherevae"), content)


@pytest.fixture(scope="module")
def sphere(model):
    return fasttok.load(model)


@pytest.fixture(scope="module")
def audio(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audio")
    for samples in (0, 1, 1919, 1920, 1921, 24_000, 36_001, 700_000):
        soundfile.write(folder / f"{samples}.wav", babble(samples, samples), 24_000, "FLOAT")
    return folder


@pytest.fixture(scope="module")
def corpus(model, audio, tmp_path_factory):
    return fasttok.tokenize_dir(audio, model=model, out=tmp_path_factory.mktemp("latents"))


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_an_imported_model_gives_the_latents_and_audio_of_kyutais_modules(backend, model, theirs):
    codec, wave = fasttok.load(model, backend=backend), babble(30 * HOP - 7)
    means, kappa = theirs.encode(padded(wave, 2 * HOP))
    assert means.std(1).min() > 0.01
    ours = codec.encode_with_concentration(wave)
    torch.testing.assert_close(ours, (means, kappa), atol=2e-4, rtol=1e-4)
    assert torch.equal(codec.encode(wave), ours[0])
    assert snr(theirs.decode(means), codec.decode(means)) > 90
    torch.testing.assert_close(codec(wave).latents, means, atol=2e-4, rtol=1e-4)


def test_a_bare_state_dict_can_run_a_latent_a_frame(theirs, sphere, tmp_path):
    codec = fasttok.load(save(tmp_path, theirs.weights(), SETTINGS + "  frame_latents: 1\n"))
    wave = babble(3 * HOP)
    live = codec.encode_stream().push(wave)
    torch.testing.assert_close(live, sphere.encode(wave)[:, :3], atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "'num_layers': 2",
            "'num_layers': 1",
            r"G_5000.pth: .* no place for \w+.transformer.layers.1",
        ),
        ("'n_filters': 4", "'n_filters': 5", r"G_5000.pth: encoder.model.0.* has shape"),
        ("'constant'", "'reflect'", r"config.yaml: model.seanet.pad_mode is 'reflect'"),
        ("'context': 9", "'context': -1", r"config.yaml: model.transformer.context is -1"),
        ("seanet", "net", r"config.yaml must have model.seanet"),
        (f"seanet: {TAG}", "seanet: !!python/object/apply:os.getcwd", "not readable YAML"),
    ],
)
def test_settings_that_do_not_fit_are_named(old, new, message, theirs, tmp_path):
    with pytest.raises(FasttokError, match=message):
        fasttok.load(save(tmp_path, theirs.weights(), SETTINGS.replace(old, new)))


def test_pickled_code_does_not_run(theirs, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(FasttokError, match=r"G_5000\.pth"):
        fasttok.load(save(tmp_path, {"model": theirs.weights(), "scheduler": Payload()}))
    assert not (tmp_path / "ran").exists()


def test_batches_and_chunks_change_no_bit(load_native, model):
    codec, rng = load_native(model), random.Random(0)
    waves = [babble(samples, samples) for samples in (0, 1, 1921, 36_001, 150_000)]
    alone = [codec.encode_with_concentration(wave) for wave in waves]
    means, kappa = codec.encode_with_concentration(waves[::-1])
    assert all_equal(means[::-1], [x for x, _ in alone])
    assert all_equal(kappa[::-1], [x for _, x in alone])
    assert [x.shape[1] for x in means[::-1]] == [0, 2, 4, 38, 158]

    def streamed(stream, whole, most):
        pieces, at = [], 0
        while at < whole.shape[-1]:
            pieces.append(stream.push(whole[..., at : (at := at + rng.randrange(most))]))
        return torch.cat([*pieces, stream.flush()], dim=-1)

    assert torch.equal(streamed(codec.encode_stream(), waves[-1], 5000), means[0])
    odd = means[0][:, :41]
    assert codec.decode(odd).shape == (41 * HOP,)
    assert torch.equal(streamed(codec.decode_stream(), odd, 5), codec.decode(odd))


def test_shards_hold_the_means_and_concentrations(corpus, sphere, audio):
    assert len(corpus) == 8
    assert corpus.info["latents"] == {"kind": "sphere", "dim": DIM, "rate": 25}
    for record in corpus.values():
        means, kappa = sphere.encode_with_concentration(
            fasttok.load_audio(audio / record.id, 24_000)
        )
        np.testing.assert_array_equal(record.latents, means.half().numpy(), strict=True)
        np.testing.assert_array_equal(record.concentration, kappa.numpy(), strict=True)
        np.testing.assert_allclose(np.square(record.latents.astype(float)).sum(0), DIM, rtol=2e-3)
    with pytest.raises(FasttokError, match="continuous `latents`, not codes"):
        corpus["1.wav"].codes  # noqa: B018


def test_a_restart_at_another_batch_size_changes_no_bit(corpus, model, audio, tmp_path):
    fasttok.tokenize_dir(audio, 1, model=model, out=tmp_path, share=(0, 2))
    again = fasttok.tokenize_dir(audio, 7, model=model, out=tmp_path)
    assert sorted(again) == sorted(corpus)
    for id, record in corpus.items():
        np.testing.assert_array_equal(again[id].latents, record.latents)
        np.testing.assert_array_equal(again[id].concentration, record.concentration)


def test_other_readers_open_the_shards(corpus, tmp_path):
    expected, files = corpus["24000.wav"].latents.T, f"{corpus.path}/*.parquet"
    frame = pd.read_parquet(corpus.path).set_index("id")
    query = duckdb.execute("select latents from read_parquet(?) where id = '24000.wav'", [files])
    rows = datasets.Dataset.from_parquet(files, cache_dir=str(tmp_path))
    for found in (
        frame.latents["24000.wav"],
        query.fetchall()[0][0],
        rows[list(rows["id"]).index("24000.wav")]["latents"],
    ):
        np.testing.assert_array_equal(np.stack(found), expected)


def test_stored_latents_and_their_model_open_as_they_always_have():
    """format_2 is never made again: every release must read it."""
    folder = Path(__file__).with_name("format_2")
    codec, record = fasttok.load(folder / "model"), fasttok.open_tokens(folder / "latents")["a.wav"]
    assert record.latents[0].tolist() == [-1.685546875, -1.48828125, -1.453125, -1.2197265625]
    assert record.concentration.tolist() == pytest.approx([1.477132, 1.572146, 1.661556, 1.324733])
    latents = codec.encode(torch.arange(50).square() % 101 / 101 - 0.5)
    np.testing.assert_allclose(latents, record.latents, atol=1e-3)
    audio = codec.decode(record.latents)[::16].tolist()
    assert audio == pytest.approx([0.880889, 0.322915, 0.269987, 0.207215], abs=1e-4)


def test_shards_decode_and_verify(corpus, sphere, tiny_model, tmp_path):
    (file,) = decode_to_files(corpus, ["36001.wav"], tmp_path)
    expected = sphere.decode(corpus["36001.wav"].latents)[:36_001].clamp(-1, 1)
    np.testing.assert_allclose(soundfile.read(file)[0], expected, atol=1 / 32_768)
    report = verify_tokens(corpus, 8)
    assert (report.encoded, report.problems) == (8, [])
    with pytest.raises(FasttokError, match="latents sphere of 8 values there, None here"):
        next(decode_to_files(corpus, [], tmp_path, str(tiny_model)))


def test_gaussian_latents_have_no_concentration(audio, tmp_path):
    backbone = {"num_filters": 2, "hidden_size": 16, "num_hidden_layers": 1}
    config = trained.TrainedConfig(
        "spherevae", backbone, posterior=trained.PosteriorConfig("gaussian", 4)
    )
    codec = trained.build(config, None).eval()
    record = fasttok.tokenize_dir(audio / "24000.wav", model=codec, out=tmp_path)["24000.wav"]
    means = codec(fasttok.load_audio(audio / "24000.wav", 24_000)).latents.detach()
    np.testing.assert_allclose(record.latents, means, atol=1e-3)
    assert record.concentration is None
    assert codec.project(means) is means
    with pytest.raises(FasttokError, match="gaussian latents have no concentration"):
        codec.sample(means, torch.ones(26))


def test_projection_keeps_directions_and_zeros(sphere):
    x = torch.randn(2, DIM, 5, generator=torch.Generator().manual_seed(0))
    x[:, :, 0] = 0
    y = sphere.project(x.requires_grad_())
    torch.testing.assert_close(
        y[..., 1:], x[..., 1:] / x[..., 1:].norm(dim=1, keepdim=True) * DIM**0.5
    )
    assert not y[..., 0].any()
    assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()
    assert torch.equal(sphere.project(x.mT, dim=-1).mT, y)
    assert not sphere.project(torch.zeros(DIM, 3).half()).any()


def test_fresh_samples_lie_on_the_sphere_around_the_stored_mean(corpus, sphere):
    torch.manual_seed(0)
    record = corpus["700000.wav"]
    draws = sphere.sample(record.latents, record.concentration * 20)
    torch.testing.assert_close(draws.square().sum(0), torch.full((730,), float(DIM)))
    cosine = (draws * torch.tensor(record.latents)).sum(0).mean() / DIM
    kappa = record.concentration * 20
    assert cosine.item() == pytest.approx((kappa / (kappa + DIM - 1)).mean(), abs=0.01)


@pytest.mark.parametrize(
    ("latents", "message"),
    [
        (torch.zeros(5, DIM), "shape [5, 8]; they must be [batch, 8, frames] or [8, frames]"),
        (torch.zeros(DIM, 5).long(), "takes floats, not codes"),
        (torch.zeros(DIM, 5).index_fill(1, torch.tensor(3), torch.nan), "frame 3 holds nan"),
    ],
)
def test_bad_latents_are_refused(latents, message, sphere):
    for decode in (sphere.decode, sphere.decode_stream().push):
        with pytest.raises(FasttokError, match=re.escape(message)):
            decode(latents)


def test_empty_batches_keep_their_shape(sphere):
    assert sphere.encode(torch.zeros(0, 100)).shape == (0, DIM, 0)
    assert sphere.decode(torch.zeros(3, DIM, 0)).shape == (3, 0)
    assert sphere.decode_stream().flush().shape == (0,)


def test_the_manuals_example_runs(model, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("speech.tokens").symlink_to(corpus.path)
    Path("samples").symlink_to(ROOT / "samples")
    (example,) = blocks("spherevae.md")
    exec(example.replace("my-sphere", str(model)), names := {})
    assert len(names["audio"]) == HOP * names["latents"].shape[1] >= len(names["wave"])
    assert names["fresh"].shape == names["record"].latents.shape
