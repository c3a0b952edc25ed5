"""The codecs that are not causal, at full size with random weights, beside their oracles on a CPU.

An oracle gets clips in memory, at the length, batch and threading that a first trial finds fastest.
"""

import os
import time
from collections import Counter
from itertools import count

import pytest
import speech
import torch
from family_oracles import ORACLES, RATE, full_size_folder
from harness import Contender, Race

import fasttok
from fasttok.engine import backends, native
from fasttok.engine.one_thread import map_on_one_thread_each
from fasttok.engine.products import AssistedStage
from fasttok.engine.runner import Direction

FILES, STACK = "fasttok, files to shards", "fasttok, conv stack"
# Of files, for each thread: rounds of about ten seconds.
SECONDS = {"speechtokenizer": 75, "bigcodec": 25, "xcodec": 35, "xcodec2": 18}
SHAPES = [(1, 2), (1, 4), (4, 1)]  # batch, seconds; longer clips leave the cache and run slower


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return os.environ.get("FASTTOK_BENCH_MODELS") or tmp_path_factory.mktemp("models")


@pytest.fixture
def report(capsys):
    def write(line):
        with capsys.disabled():
            print(f"\n{line}")

    return write


def settings_of(run, wave, shapes):
    """`run` on each shape: with all threads on one batch, and with a batch on each thread."""
    threads, run = native.engine_threads(), torch.no_grad()(run)
    for batch, seconds in shapes:
        x = wave[: batch * seconds * RATE].view(batch, -1)
        name = f"{batch} x {seconds} s"
        yield f"{name} on all threads", Contender(lambda x=x: run(x), batch * seconds)
        yield (
            f"{name} on each thread",
            Contender(
                lambda x=x: map_on_one_thread_each(run, [x] * threads, threads),
                threads * batch * seconds,
            ),
        )


def fastest(title, run, wave, shapes, report):
    contenders, trial = dict(settings_of(run, wave, shapes)), Race(title, "x real time")
    for _, warm_up in settings_of(run, wave, [(1, 1)]):
        warm_up.run()
    for name, contender in contenders.items():
        trial.time(name, contender)
    report(f"{title}: " + ", ".join(f"{x}: {trial.rate(x):.2f}" for x in contenders))
    best = max(contenders, key=trial.rate)
    return f"{title}, {best}", contenders[best]


def stack_alone(codec, waves):
    layers, hop = codec.encoder.branches.acoustic, codec.frame_size
    width = layers[-1].out_channels
    direction = Direction(layers, hop, 1, torch.float32, width, torch.float32, codec.piece_frames)
    runner = backends.new_runner(direction, "native", "exact")
    clips = [x[: len(x) // hop * hop].view(-1, hop) for x in waves]
    return Contender(lambda: runner.run_clips(clips), sum(x.numel() for x in clips) / RATE)


@pytest.mark.parametrize("family", SECONDS)
def test_encode(family, models, audio_dir, tmp_path, race, target, monkeypatch, report):
    model = full_size_folder(family, models)
    codec, oracle = fasttok.load(model, device="cpu"), ORACLES[family](model)
    (folder := tmp_path / "speech").mkdir()
    speech.copy_some(audio_dir, folder, SECONDS[family] * native.engine_threads())
    waves = [fasttok.load_audio(file, RATE) for file in sorted(folder.iterdir())]
    wave, runs, spent = torch.cat(waves), count(), Counter()

    # Only that both do the same job; test_family_parity.py measures their agreement.
    clip = wave[None, : 2 * RATE]
    assert (codec.encode(clip) == oracle.encode(clip)).float().mean() > 0.98

    def timed(name, function):
        def call(*args, **options):
            start = time.perf_counter()
            result = function(*args, **options)
            spent[name] += time.perf_counter() - start
            return result

        return call

    def to_shards():
        out = tmp_path / f"{next(runs)}.tokens"
        assert len(fasttok.tokenize_dir(folder, model=codec, out=out, progress=False)) == len(waves)

    monkeypatch.setattr(AssistedStage, "__call__", timed("teacher", AssistedStage.__call__))
    shapes = SHAPES + [(16, 1)] * (family == "speechtokenizer")  # mostly an LSTM
    best, peer = fastest("oracle", oracle.encode, wave, shapes, report)
    contenders = {FILES: Contender(timed("all", to_shards), len(wave) / RATE), best: peer}
    if has_teacher := hasattr(codec.encoder, "branches"):
        best_stack, peer = fastest(
            "its conv stack", lambda x: oracle.conv_stack(x[:, None]), wave, SHAPES[:2], report
        )
        contenders |= {STACK: stack_alone(codec, waves[:2]), best_stack: peer}

    result = race(contenders, unit="x real time")
    ratio = result.ratio(FILES, best)
    if has_teacher:
        share = spent["teacher"] / spent["all"]
        report(f"{family}: the teacher takes {share:.0%}; alone it would give {ratio / share:.2f}x")
        target(f"{family}: conv stack over its oracle's", result.ratio(STACK, best_stack), 3)
    target(f"{family}: files to shards over its oracle", ratio, at_least=2)
