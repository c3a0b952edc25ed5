"""The predictor of latents, and the scale on which its drift is measured."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from fake_corpus import spoken_latents
from scipy.linalg import sqrtm

from fasttok import FasttokError
from fasttok.analysis.latent_drift import Curve, Scale, latent_drift
from fasttok.analysis.latent_plots import drift_figure
from fasttok.analysis.latent_predictor import train_predictor
from fasttok.analysis.latent_sample import Latents

RATE = 8
TRAIN, TEST = [f"s{n}" for n in range(16)], [f"s{n}" for n in range(16, 20)]


def space(scale=1, sphere=False):
    clips = spoken_latents(80, 20, 240, sphere=sphere)
    return Latents([(x["speaker"], scale * x["latents"]) for x in clips], RATE, sphere)


@pytest.fixture(scope="module")
def segments():
    clips = np.array([clip["latents"].T for clip in spoken_latents(400, 4, 75)])
    return torch.from_numpy(clips).float().split([64, 64, 272])


@pytest.fixture(scope="module")
def sphere():
    return latent_drift(space(sphere=True), TRAIN, TEST, steps=5)


def test_the_distance_is_frechets(segments):
    prompts, other, reference = segments
    x, y = (np.dstack([z[:, :-1], z[:, 1:]]).reshape(-1, 12) for z in (2 * other + 1, reference))
    a, b = np.cov(x.T), np.cov(y.T)
    expected = np.square(x.mean(0) - y.mean(0)).sum() + np.trace(a + b - 2 * sqrtm(a @ b))
    assert Scale(prompts, reference).frechet(2 * other + 1) == pytest.approx(expected, rel=1e-4)


def test_real_latents_score_0_and_no_failure_does(segments):
    prompts, other, reference = segments
    centre, rng = reference.mean((0, 1)), np.random.default_rng(0)
    collapsed, shuffled = centre.expand_as(other), other[:, rng.permutation(75)]
    runs = torch.cat([other, collapsed, 2 * other, shuffled, other[:, :1].expand_as(other)], 1)
    curve = Scale(prompts, reference).curve(runs)
    assert curve.distance[:2] == pytest.approx([0, 1], abs=0.01)
    assert min(curve.distance[2:]) > 0.05
    assert curve.norm[:3:2] == pytest.approx([1, 2], rel=0.03)
    turn = 37 * torch.linalg.qr(torch.from_numpy(rng.normal(size=(6, 6))).float())[0]
    turned = Scale(prompts @ turn, reference @ turn).curve(runs @ turn)
    assert turned.distance + turned.norm == pytest.approx(curve.distance + curve.norm, abs=1e-3)


def test_the_predictor_learns_to_sample_what_is_not_gaussian():
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (40, 100, 1), generator=generator) * 2.0 - 1
    clips = signs + 0.1 * torch.randn(40, 100, 2, generator=generator)
    model = train_predictor(list(clips[4:]), clips[:4], RATE, steps=60, seed=0)
    drawn = model.run(clips[:4], 200, seed=0)
    assert (drawn.abs() - 1).abs().median() < 0.2  # a Gaussian gives 0.5, and the mean gives 1
    assert 0.35 < (drawn > 0).float().mean() < 0.65


def test_a_run_stays_near_a_process_that_it_can_model_at_any_scale():
    small, large = (latent_drift(space(scale), TRAIN, TEST, steps=5) for scale in (1, 64))
    assert small == large
    assert small.projected is None
    assert small.seconds == list(range(3, 28, 3))
    assert (small.runs, small.held_out_seconds, small.held_out_speakers) == (64, 480, (*TEST,))
    assert small.free.norm == pytest.approx([1] * 9, abs=0.15)
    assert small.free.distance[0] < 0.05 < small.other_voices
    assert 0.6 < small.explained < 0.8  # the process's own share is about 0.72


def test_a_sphere_runs_with_and_without_projection(sphere):
    assert sphere.projected.norm == pytest.approx([1] * 9, abs=1e-5)
    assert sphere.free.norm != pytest.approx([1] * 9, abs=1e-3)


def test_the_seed_alone_decides(sphere):
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert latent_drift(space(sphere=True), TRAIN, TEST, steps=5) == sphere
    assert torch.equal(state, torch.get_rng_state())
    assert latent_drift(space(sphere=True), TRAIN, TEST, steps=5, seed=1).free != sphere.free


def test_without_speakers_clips_are_held_out():
    unnamed = Latents([(None, latents) for _, latents in space().clips], RATE)
    drift = latent_drift(unnamed, steps=1)
    assert (drift.held_out_speakers, drift.held_out_seconds) == ((), 12 * 30)


def test_bad_requests_are_refused():
    real = space()
    flat = Latents([(name, 0 * x) for name, x in real.clips], RATE)
    for latents, arguments, message in [
        (real, (TRAIN, None), "or neither"),
        (real, (TRAIN, ["s0"]), "'s0' is both"),
        (real, (TRAIN, TEST, 0), "at least 1 step"),
        (Latents(real.clips[:17], RATE), (TRAIN, ["s16"]), "not 160 and 10"),
        (flat, (), "vary too little"),
        (Latents(flat.clips[:16] + real.clips[16:20], RATE), (TRAIN, TEST), "do not vary"),
    ]:
        with pytest.raises(FasttokError, match=message):
            latent_drift(latents, *arguments)


def test_the_figure_gives_the_mean_and_range_of_seeds(sphere):
    seeds = [replace(sphere, free=Curve([x] * 9, [x] * 9)) for x in (1.0, 2.0, 6.0)]
    axes = drift_figure({"a": seeds, "b": replace(sphere, projected=None)}).axes[1]
    labels = ["a", "a, re-projected", "b", "real latents"]
    assert [line.get_label() for line in axes.lines] == labels
    assert list(axes.lines[0].get_ydata()) == [3] * 9
    assert set(axes.collections[0].get_paths()[0].vertices[:, 1]) == {1, 6}
