"""SphereVAE's targets of time and speed. sphere_comparison.py has those of the method."""

import time
from itertools import count

import pytest
import torch
from harness import Contender
from safetensors import safe_open
from speech import RATE, copy_some, write_clips

import fasttok
from fasttok.train.recipe_files import read_recipe
from fasttok.train.run import new_objective, train


def test_sphere_mimi_trains_in_minutes(audio_dir, tmp_path, target):
    start = time.perf_counter()
    train(read_recipe("sphere-mimi"), audio_dir, tmp_path)
    target("minutes, from audio files to a model", (time.perf_counter() - start) / 60, at_most=15)


@pytest.mark.parametrize("overlays", [[], ["semantic-vae"]], ids=["sphere", "semantic"])
def test_the_paper_size_recipe_takes_a_step(overlays, audio_dir, tmp_path):
    """On one short segment, with a smaller teacher."""
    (tmp_path / "audio").mkdir()
    copy_some(audio_dir, tmp_path / "audio", 30)
    small = ["run.steps=1", "data={batch=1, seconds=0.96, validation_batches=1}"]
    recipe = read_recipe(
        "spherevae", overlays, [*small, "teacher.model=facebook/wav2vec2-base-960h"]
    )
    (figures,) = train(recipe, tmp_path / "audio", tmp_path / "run")
    assert recipe.weights.used() >= {"mel", "adversarial", "features", "kl"}
    assert figures.keys() >= recipe.weights.used()
    with safe_open(path := tmp_path / "run/checkpoint.safetensors", "pt") as file:
        moments = [name for name in file.keys() if name.startswith("exp_avg.")]  # noqa: SIM118
        assert all(torch.any(file.get_tensor(name)) for name in moments)
    path.unlink()
    size = sum(x.numel() for x in fasttok.load(tmp_path / "run").parameters())
    assert round(size, -5) == 77_800_000


@pytest.mark.parametrize("clips", ["ordinary", "1 s"])
def test_tokenizing_is_no_slower_than_with_mimi(clips, audio_dir, tmp_path, race, target):
    """Untrained weights take the same time."""
    (folder := tmp_path / "ordinary").mkdir()
    wave = copy_some(audio_dir, folder, 150)
    seconds, runs = len(wave) / RATE, count()
    if clips == "1 s":
        seconds = write_clips(wave, [RATE] * 120, folder := tmp_path / clips)
    names = ("sphere-mimi", "spherevae")
    codecs = {x: new_objective(read_recipe(x), torch.device("cpu")).codec.eval() for x in names}

    def to_shards(codec):
        def run():
            fasttok.tokenize_dir(
                folder, model=codec, out=tmp_path / str(next(runs)), progress=False
            )

        return Contender(run, seconds)

    codecs["Mimi"] = fasttok.load("kyutai/mimi")
    result = race({name: to_shards(x) for name, x in codecs.items()}, unit="x real time")
    for name in names:
        target(f"{name} over Mimi, files to shards", result.ratio(name, "Mimi"), at_least=1)
