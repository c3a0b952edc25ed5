"""The cost of latent drift, and of the report on corpora of latents."""

import json
import time
from itertools import cycle

import numpy as np
import pytest
import torch
from analysis.fake_corpus import spoken_latents, write_latents
from test_footprint import peak_megabytes

from fasttok.analysis.latent_drift import latent_drift
from fasttok.analysis.latent_sample import Latents

CLIP_FRAMES, HOUR_CLIPS = 250, 360  # 10 s at 25 Hz


@pytest.fixture(scope="module")
def hour():
    clips = spoken_latents(HOUR_CLIPS, 40, CLIP_FRAMES, 64, sphere=True)
    return [clip | {"latents": np.asfortranarray(clip["latents"], np.float16)} for clip in clips]


def test_drift_of_an_hour_on_one_core(hour, target):
    latents = Latents([(clip["speaker"], clip["latents"]) for clip in hour], 25, sphere=True)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        start = time.perf_counter()
        drift = latent_drift(latents)
        seconds = time.perf_counter() - start
    finally:
        torch.set_num_threads(threads)
    assert drift.explained > 0.5
    target("seconds, drift of an hour of latents", seconds, at_most=20)


@pytest.mark.parametrize("hours", [10, 100])
def test_the_report_on_latents(tmp_path, hour, target, hours):
    """The whole command with its defaults: start-up, geometry, drift and page."""
    clips = (
        clip | {"id": str(number), "speaker": str(number % HOUR_CLIPS)}
        for number, clip in zip(range(hours * HOUR_CLIPS), cycle(hour))
    )
    folder = write_latents(tmp_path / "a", clips, "sphere", 64)
    start = time.perf_counter()
    peak = peak_megabytes("report", folder, "--out", tmp_path / "report.html")
    seconds = time.perf_counter() - start
    (corpus,) = json.loads((tmp_path / "report.json").read_text())["corpora"]
    assert corpus["statistics"]["seconds"] == hours * 3600
    assert corpus["latents"]["drift"]
    target(f"seconds, {hours} hours of latents", seconds, at_most=60)
    target(f"peak MB, {hours} hours of latents", peak, at_most=1500)
