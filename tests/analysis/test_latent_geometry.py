"""Samples of a corpus of latents, and the geometry that is measured on them."""

import io

import numpy as np
import pytest
from fake_corpus import spoken_latents, write_latents, write_tokens
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA

import fasttok
from fasttok import FasttokError
from fasttok.analysis import latent_plots, latent_sample
from fasttok.analysis.geometry import cumulative_variance, latent_geometry, speaker_map
from fasttok.analysis.latent_sample import Catalog, Latents


@pytest.fixture(scope="module")
def clips():
    made = spoken_latents(40, 4, 100, sphere=True)
    return [clip | {"latents": clip["latents"].astype(np.float16)} for clip in made]


@pytest.fixture(scope="module")
def corpus(clips, tmp_path_factory):
    return fasttok.open_tokens(
        write_latents(tmp_path_factory.mktemp("x") / "a", clips, "sphere", 6)
    )


@pytest.fixture(scope="module")
def geometry(corpus):
    return latent_geometry(corpus)


def test_variances_are_scikit_learns(clips, geometry):
    frames = np.concatenate([clip["latents"].T for clip in clips], dtype=float)
    for found, points in [
        (geometry.frame_variance, frames),
        (geometry.utterance_variance, frames.reshape(40, 100, 6).mean(1)),
    ]:
        expected = PCA().fit(points).explained_variance_ratio_.cumsum()
        assert found.cumulative == pytest.approx(expected)
        assert found.components(0.9) == PCA(0.9).fit(points).n_components_


def test_the_silhouette_is_of_the_pooled_clips_and_the_map_keeps_speakers_together(clips, geometry):
    means = np.array([clip["latents"].mean(1, dtype=float) for clip in clips])
    sums = cdist(means, means).reshape(40, 10, 4).sum(1)  # to each speaker's clips
    own = np.arange(40)[:, None] % 4 == np.arange(4)
    within, nearest = sums[own] / 9, np.where(own, np.inf, sums).min(1) / 10
    expected = ((nearest - within) / np.maximum(nearest, within)).mean()
    assert geometry.map.silhouette == pytest.approx(expected)
    points, speakers = geometry.map.points, np.array(geometry.map.speakers)
    assert (speakers[cdist(points, points).argsort(1)[:, 1]] == speakers).mean() > 0.8


def test_norms_and_concentrations(clips, geometry):
    kappa = np.concatenate([clip["concentration"] for clip in clips])
    assert geometry.concentrations.percentiles[::50] == pytest.approx(
        [kappa.min(), np.median(kappa), kappa.max()]
    )
    assert geometry.norms.percentiles == pytest.approx([6**0.5] * 101, abs=2e-3)


def test_clips_in_memory_give_what_their_corpus_gives(clips, geometry):
    rows = [(clip["speaker"], clip["latents"], clip["concentration"]) for clip in clips]
    assert latent_geometry(Latents(rows, 25, sphere=True)) == geometry


def test_a_sample_is_bounded_and_reads_only_its_clips(tmp_path, monkeypatch):
    monkeypatch.setattr(latent_sample, "MAX_SECONDS", 1)
    clips = [*spoken_latents(1600, 50, 5), {"id": "empty", "latents": np.zeros((6, 0))}]
    first, second = (
        fasttok.open_tokens(write_latents(tmp_path / name, order, "gaussian", 6))
        for name, order in (("a", clips), ("b", clips[::-1]))
    )
    read, records = [], first.records
    monkeypatch.setattr(first, "records", lambda *group: read.append(group) or records(*group))
    sample = Catalog(first, 0).sample()
    assert len(read) <= len(sample) == 5
    assert all(np.array_equal(clip.latents.T, first[clip.id].latents) for clip in sample)
    ids = [clip.id for clip in sample]
    assert ids == [x.id for x in Catalog(second, 0).sample()]
    assert ids != [x.id for x in Catalog(first, 1).sample()]
    speakers = [clip.speaker for clip in Catalog(first, 0).by_speaker()]
    assert (len(speakers), len(set(speakers))) == (600, 20)
    assert {clip.speaker for clip in Catalog(first, 0).sample(["s7"])} == {"s7"}


def test_what_is_not_defined_is_none():
    points = np.random.default_rng(0).normal(size=(4, 3))
    for speakers in ([None] * 4, ["a"] * 4, list("abcd")):
        assert speaker_map(points[:3], speakers[:3]).silhouette is None
    assert speaker_map(np.ones((4, 3)), list("aabb")).points == []
    assert cumulative_variance(points[:1]) is None


def test_bad_input_is_named(corpus, tmp_path):
    tokens = write_tokens(tmp_path / "tokens", [{"id": "a", "codes": [[1]]}], [(4, 12.5)])
    for latents, speakers, message in [
        (fasttok.open_tokens(tokens), None, "holds tokens, not latents"),
        (corpus.path, None, "open_tokens"),
        (corpus, [7], "no speaker 7; its speakers look like 's0'"),
        (corpus, "s0", "list of speakers"),
        (corpus, [], "holds no latents of"),
        (Latents([("a", np.full((2, 3), np.nan))], 25), None, "clip 0 holds NaN"),
        (Latents([("a", np.ones((9, 2))), ("a", np.ones((8, 2)))], 25), None, r"\[dim, frames\]"),
    ]:
        with pytest.raises(FasttokError, match=message):
            latent_geometry(latents, speakers)


def test_figures_for_scripts(geometry):
    figure = latent_plots.geometry_figure({"a": geometry})
    assert list(figure.axes[1].lines[0].get_ydata()[1:]) == geometry.frame_variance.cumulative
    assert figure.axes[2].get_xlim()[0] == 0
    figure = latent_plots.speakers_figure({"a": geometry})
    assert [len(dots.get_offsets()) for dots in figure.axes[0].collections] == [10] * 4
    figure.savefig(io.BytesIO())
