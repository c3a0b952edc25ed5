"""Whole runs: what they write, and that nothing can lose or spoil it."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_recipes import SCRATCH, adapted, scratch

import fasttok
from fasttok import FasttokError
from fasttok.train import folder
from fasttok.train.audio_objective import AudioObjective
from fasttok.train.recipe_files import read_recipe
from fasttok.train.run import train

SCHEDULED = [
    "weights.ar=[[0.2, 0], [0.6, 1]]",
    "weights.adversarial=[[0.2, 0], [0.6, 1]]",
    "weights.features=[[0.2, 0], [0.6, 2]]",
    "regularizer.temperature=[[0, 1], [1, 0.1]]",
    "codebooks.dead_ratio=0.9",  # so that chance plays a part
    "run={steps=6, checkpoint_every=2, accumulate=2, log_every=1}",
]
# The command line, killed when it has written the second checkpoint but not yet put it in place.
DIES = """
import os, signal
from fasttok import cli
from fasttok.train import folder
write = folder.save_file
def write_and_die(tensors, path, metadata):
    write(tensors, path, metadata)
    if '"step":4' in metadata["progress"]:
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)
folder.save_file = write_and_die
cli.main()
"""
# The command line, after which each rank saves what it holds.
RANKS = """
import os, sys
from safetensors.torch import save_file
from fasttok import cli
from fasttok.train.loop import Loop
run = Loop.run
def run_and_save(self, display):
    run(self, display)
    save_file(self.objective.state_dict(), f"{self.folder.path}.{os.environ['RANK']}")
Loop.run = run_and_save
cli.main()
"""


def arguments(manifest, out):
    sets = [f"--set={override}" for override in SCRATCH + SCHEDULED]
    return ["train", "ardds-small", str(manifest), "--out", str(out), *sets]


def assert_same(a, b, name="checkpoint.safetensors"):
    torch.testing.assert_close(load_file(a / name), load_file(b / name), rtol=0, atol=0)


@pytest.fixture(scope="module")
def undisturbed(manifest, tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed")
    train(scratch(*SCHEDULED), manifest, out)
    return out


def test_a_killed_run_resumes_to_the_same_weights(manifest, undisturbed, tmp_path):
    env = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    died = subprocess.run([sys.executable, "-c", DIES, *arguments(manifest, tmp_path)], env=env)
    assert died.returncode == -signal.SIGKILL
    assert fasttok.load(tmp_path).codebooks == 2
    with pytest.raises(AssertionError):
        assert_same(tmp_path, undisturbed)

    shutil.rmtree(tmp_path / "cache")
    train(scratch(*SCHEDULED), manifest, tmp_path)
    assert_same(tmp_path, undisturbed)
    assert_same(tmp_path, undisturbed, "model.safetensors")
    assert sorted(os.listdir(tmp_path)) == sorted(os.listdir(undisturbed))


def test_an_interrupted_adaptation_resumes_to_the_same_weights(
    manifest, tiny_model, tmp_path, interrupt
):
    recipe = adapted(tiny_model, "run.checkpoint_every=2")
    train(recipe, manifest, tmp_path / "whole")
    interrupt(3, recipe, manifest, tmp_path / "cut")
    train(read_recipe(tmp_path / "cut/recipe.json"), manifest, tmp_path / "cut")
    assert_same(tmp_path / "cut", tmp_path / "whole", "model.safetensors")


def test_an_anchor_holds_the_projections_at_their_gain(manifest, tiny_model, tmp_path):
    def projection(*overrides):
        out = tmp_path / str(len(os.listdir(tmp_path)))
        train(adapted(tiny_model, *overrides), manifest, out)
        return load_file(out / "model.safetensors")["bottleneck.0.project_out.weight"]

    plain = projection("model.gain=1")
    torch.testing.assert_close(projection("model.gain=2"), 2 * plain)
    assert not torch.allclose(projection("model.gain=1", "weights.anchor=0"), plain)


def test_two_processes_train_one_model(manifest, undisturbed, tmp_path):
    (tmp_path / "ranks.py").write_text(RANKS)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    command = [*launcher, "--local-addr=127.0.0.1", tmp_path / "ranks.py"]
    subprocess.run([sys.executable, *command, *arguments(manifest, tmp_path / "out")], check=True)
    first, second = (load_file(tmp_path / f"out.{rank}") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    name = "encoder.convs.0.weight"
    saved, alone = (load_file(x / "model.safetensors") for x in (tmp_path / "out", undisturbed))
    assert torch.equal(saved[name], first[f"codec.{name}"])
    assert not torch.equal(saved[name], alone[name])


def test_tensorboard_gets_curves_and_audio(undisturbed):
    events = EventAccumulator(str(undisturbed / "logs")).Reload()
    assert [event.step for event in events.Scalars("training/mel")] == [1, 2, 3, 4, 5, 6]
    assert [event.step for event in events.Scalars("training/discriminator")] == [2, 3, 4, 5, 6]
    assert events.Scalars("schedule/temperature")[-1].value == pytest.approx(0.175)
    (figures,) = json.loads((undisturbed / "validation.json").read_text())
    assert events.Scalars("validation/mel")[0].value == pytest.approx(figures["mel"])
    assert events.Audio("clip 0/reconstruction")[0].length_frames == 5120


def test_an_adapted_mimi_keeps_its_acoustic_codes_and_tokenizes(manifest, tiny_model, tmp_path):
    train(adapted(tiny_model), manifest, tmp_path / "model")
    corpus = fasttok.tokenize_dir(
        manifest, model=tmp_path / "model", out=tmp_path / "tokens", progress=False
    )
    assert corpus.info["backend"] == "native"
    assert [book["rate"] for book in corpus.info["codebooks"]] == [6.25, 12.5, 12.5, 12.5, 12.5]
    wave = fasttok.load_audio(manifest.parent / "5.wav", 24_000)
    codes = fasttok.load(tmp_path / "model").encode(wave)
    assert corpus["5.wav"].codes.tolist() == codes.tolist()
    stock = fasttok.load(tiny_model, codebooks=4).encode(wave)
    assert torch.equal(codes[2:, : stock.shape[1]], stock[1:])


@pytest.mark.parametrize(
    ("loss", "weights"), [("ar", "{}"), ("latent", "{anchor=0, codebook=0.2, ar=0}")]
)
def test_training_lowers_the_held_out_loss_in_mixed_precision(
    loss, weights, manifest, tiny_model, tmp_path
):
    run = "run={steps=30, validate_every=3, precision='bf16'}"
    first, *_, last = train(adapted(tiny_model, run, f"weights={weights}"), manifest, tmp_path)
    assert last[loss] < 0.9 * first[loss]


def test_the_whole_objective_runs_in_mixed_precision_with_loader_processes(manifest, tmp_path):
    recipe = scratch("run={steps=2, validate_every=1, precision='bf16'}", "data.workers=1")
    first, last = train(recipe, manifest, tmp_path)
    assert last["mel"] < first["mel"]


def spoil(monkeypatch, calls):
    """Makes the audio of these training steps, counted from 1, NaN."""
    listen, count = AudioObjective.listen, iter(range(1, 1000))

    def spoiled(self, batch):
        wave, audio = listen(self, batch)
        return wave, audio * (torch.nan if self.training and next(count) in calls else 1)

    monkeypatch.setattr(AudioObjective, "listen", spoiled)


def test_a_step_that_is_not_finite_is_skipped(manifest, tmp_path, monkeypatch, capsys):
    spoil(monkeypatch, {2})
    train(scratch(), manifest, tmp_path)
    saved = load_file(tmp_path / "checkpoint.safetensors")
    assert saved["step.codec.encoder.convs.0.weight"] == 3
    assert all(tensor.isfinite().all() for tensor in saved.values())
    assert "step 2 was skipped" in capsys.readouterr().err


def test_a_run_that_is_never_finite_saves_nothing(manifest, tmp_path, monkeypatch):
    spoil(monkeypatch, range(1000))
    with pytest.raises(FasttokError, match="not finite for 4 steps"):
        train(scratch(), manifest, tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


def test_a_run_that_diverges_keeps_its_last_good_checkpoint(manifest, tmp_path):
    recipe = scratch("optimizer.rate=[[0.4, 1e-3], [0.5, 1e9]]", "run.checkpoint_every=1")
    with pytest.raises(FasttokError, match="at step 3 is not finite"):
        train(recipe, manifest, tmp_path)
    assert fasttok.load(tmp_path)(torch.zeros(2560)).audio.isfinite().all()


def test_a_finished_run_can_go_on_but_not_change(manifest, undisturbed, tmp_path):
    out = shutil.copytree(undisturbed, tmp_path / "out")
    with pytest.raises(FasttokError, match=r"weights\.mel was 15\.0 and is now 1\.0"):
        train(scratch(*SCHEDULED, "weights.mel=1"), manifest, out)
    with pytest.raises(FasttokError, match="the corpus was"):
        train(scratch(*SCHEDULED), manifest.parent, out)
    with FileLock(out / folder.LOCK), pytest.raises(FasttokError, match="another run"):
        train(scratch(*SCHEDULED), manifest, out)
    assert_same(out, undisturbed)
    figures = train(scratch(*SCHEDULED, "run.steps=7"), manifest, out)
    assert [row["step"] for row in figures] == [6, 7]


def test_a_model_or_a_damaged_checkpoint_is_never_overwritten(manifest, undisturbed, tmp_path):
    out = shutil.copytree(undisturbed, tmp_path / "out")
    os.truncate(out / "checkpoint.safetensors", 50)
    with pytest.raises(FasttokError, match="cannot resume from"):
        train(scratch(*SCHEDULED), manifest, out)
    (out / "checkpoint.safetensors").unlink()
    with pytest.raises(FasttokError, match="not empty"):
        train(scratch(*SCHEDULED), manifest, out)
    assert_same(out, undisturbed, "model.safetensors")


def test_bad_clips_are_named_and_left_out(manifest, tmp_path):
    data = shutil.copytree(manifest.parent, tmp_path / "data")
    (data / "3.wav").write_text("<html>")
    with pytest.warns(UserWarning, match=r"1 unreadable clip\(s\): 3\.wav"):
        train(scratch("run.steps=1"), data / manifest.name, tmp_path / "out")
    assert len(json.loads((tmp_path / "out" / "clips.json").read_text())) == 7
