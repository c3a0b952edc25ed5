"""The SphereVAE recipes and their baselines."""

import math

import pytest
import torch
from oracle import babble
from power_spherical import HypersphericalUniform, PowerSpherical
from safetensors.torch import load_file
from tiny_recipes import RUN
from torch.distributions import Normal, kl_divergence

import fasttok
from fasttok import FasttokError
from fasttok.nn.posterior import GaussianPosterior, SigmaPosterior, SpherePosterior
from fasttok.train.recipe_files import read_recipe
from fasttok.train.run import new_objective, train
from fasttok.train.sensitivity import audible_weighting

KINDS = {"": "sphere", "vae": "gaussian", "sigma-vae": "sigma", "semantic-vae": "gaussian"}
SMALL = [
    *RUN,
    "model.backbone={num_filters=2, hidden_size=16, intermediate_size=16, num_hidden_layers=1}",
    "latents.dim=8",
    "discriminators={windows=[206], window_channels=2}",
    "teacher.layer=1",
]


def on_mimi(model, overlay="", *overrides):
    settings = [*RUN, f"model.pretrained={model}", "latents.dim=8", *overrides]
    return read_recipe("sphere-mimi", [overlay] if overlay else [], settings)


def test_the_paper_model_has_its_size_and_rate():
    with torch.device("meta"):
        codec = new_objective(read_recipe("spherevae"), torch.device("meta")).codec
    assert round(sum(x.numel() for x in codec.parameters()), -5) == 77_800_000
    assert (codec.sample_rate, codec.frame_rate, codec.latent_dim) == (24_000, 25, 64)


def test_the_sphere_has_the_reference_kl_and_spread():
    torch.manual_seed(0)
    mean, logit = torch.randn(1, 1, 16).double(), torch.tensor([[[30.0]]]).double()
    theirs = PowerSpherical(mean[0, 0] / mean.norm(), torch.tensor(31.0).double())
    draws, kl = SpherePosterior(4, 16).draw(mean.expand(1, 20_000, 16), logit)
    torch.testing.assert_close(kl[0, 0], kl_divergence(theirs, HypersphericalUniform(16)))
    torch.testing.assert_close(draws.norm(dim=2), torch.full((1, 20_000), 4.0).double())
    torch.testing.assert_close(draws[0].mean(0) / 4, theirs.mean, atol=0.01, rtol=0)


def test_the_gaussian_has_the_reference_kl_and_spread():
    torch.manual_seed(0)
    mean, log_variance = torch.randn(2, 1, 1, 5).expand(2, 1, 20_000, 5)
    theirs = Normal(mean[0, 0], (log_variance[0, 0] / 2).exp())
    draws, kl = GaussianPosterior(4, 5).draw(mean, log_variance)
    torch.testing.assert_close(kl[0, 0], kl_divergence(theirs, Normal(0, 1)).sum())
    torch.testing.assert_close(draws[0].std(0), theirs.stddev, atol=0, rtol=0.03)


def test_the_sigma_vae_draws_one_noise_scale_an_example():
    torch.manual_seed(0)
    draws, penalty = SigmaPosterior(4, 50).draw(torch.full((2000, 8, 50), 3.0), None)
    first, second = (half.std((1, 2)) for half in draws.chunk(2, dim=1))
    assert torch.corrcoef(torch.stack([first, second]))[0, 1] > 0.98
    assert first.square().mean().sqrt() == pytest.approx(0.625, rel=0.05)
    assert penalty.mean() == 9


@pytest.mark.parametrize("kind", [SpherePosterior, GaussianPosterior])
def test_a_head_starts_at_the_noise_asked_for(kind):
    torch.manual_seed(0)
    posterior, x = kind(64, 64), torch.randn(4, 500, 64)
    posterior.set_noise(0.1)
    noise = posterior(x)[1] - posterior.eval()(x)[1]
    assert noise.std().item() == pytest.approx(0.1, rel=0.05)


def test_the_weighting_finds_what_a_decoder_lets_through():
    torch.manual_seed(0)
    heard = torch.linalg.qr(torch.randn(12, 3))[0]
    waves = torch.randn(3, 512)
    weighting = audible_weighting(
        lambda x: (x @ heard @ waves).flatten(1)[..., None], torch.randn(4, 10, 12), 24_000
    )
    energy, axes = torch.linalg.eigh(weighting)
    torch.testing.assert_close(axes[:, 9:] @ axes[:, 9:].T, heard @ heard.T, atol=1e-3, rtol=0)
    assert energy[9] > 4 * energy[8]


@pytest.mark.parametrize("overlay", KINDS)
def test_each_bottleneck_trains_from_scratch(overlay, manifest, teacher, tmp_path):
    overrides = [*SMALL, f"teacher.model={teacher}", "run.steps=1"]
    recipe = read_recipe("spherevae", [overlay] if overlay else [], overrides)
    (figures,) = train(recipe, manifest, tmp_path)
    assert figures.keys() == recipe.weights.used() | {"step", "discriminator"}
    assert ("distillation" in figures) == (overlay == "semantic-vae")
    moments = load_file(tmp_path / "checkpoint.safetensors")
    still = [name for name, x in moments.items() if name.startswith("exp_avg.") and not x.any()]
    assert not still
    assert fasttok.load(tmp_path).describe()["latents"]["kind"] == KINDS[overlay]


@pytest.mark.parametrize("overlay", KINDS)
def test_the_saved_model_is_what_was_trained_inside_mimi(overlay, manifest, tiny_model, tmp_path):
    recipe = on_mimi(tiny_model, overlay)
    train(recipe, manifest, tmp_path)
    objective = new_objective(recipe, torch.device("cpu")).eval()
    state = load_file(tmp_path / "checkpoint.safetensors")
    objective.load_state_dict({name: state[f"objective.{name}"] for name in objective.state_dict()})
    wave = babble(9 * 1920)
    batch = {name: x[None] for name, x in objective.features.compute(wave).items()}

    codec = fasttok.load(tmp_path)
    latents, heard = codec.encode(wave), objective.listen(batch)[1][0]
    assert (latents.shape, codec.frame_rate) == ((8, 18), 25)
    assert (codec.decode(latents) - heard).norm() < 0.01 * heard.norm()  # the cache is float16


def test_training_inside_mimi_lowers_the_error_and_resumes(
    manifest, tiny_model, tmp_path, interrupt
):
    recipe = on_mimi(tiny_model, "", "run={steps=40, validate_every=4, checkpoint_every=20}")
    first, *_, last = train(recipe, manifest, tmp_path / "whole")
    assert 20 * last["latent"] + 0.01 * last["kl"] < 20 * first["latent"] + 0.01 * first["kl"]
    assert not math.isclose(last["kl"], first["kl"], rel_tol=1e-3)
    interrupt(30, recipe, manifest, tmp_path / "cut")
    train(recipe, manifest, tmp_path / "cut")
    cut, whole = (load_file(tmp_path / name / "model.safetensors") for name in ("cut", "whole"))
    torch.testing.assert_close(cut, whole, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("regularizer.dim=8", "unknown key `regularizer`"),
        ("latents.kind=cube", "'cube' - at `latents.kind`"),
        ("latents.taps=[1, 1]", "needs at least 2"),
        ("latents.dim=64", "latents.dim is 64"),
        ("weights.mel=1", "weights.mel must be 0"),
        ("model.kept_codebooks=2", "kept_codebooks is 2"),
    ],
)
def test_a_wrong_setting_is_named(override, message, tiny_model):
    with pytest.raises(FasttokError, match=message):
        new_objective(on_mimi(tiny_model, "", override), torch.device("cpu"))


def test_an_overlay_of_the_other_method_is_refused():
    with pytest.raises(FasttokError, match=r"ardds-mimi, vae.*unknown key"):
        read_recipe("ardds-mimi", ["vae"])
