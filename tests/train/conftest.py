import json

import pytest
import soundfile
from accelerate.state import AcceleratorState
from oracle import babble
from transformers import Wav2Vec2Config, Wav2Vec2FeatureExtractor, Wav2Vec2Model

from fasttok.train.loop import Loop
from fasttok.train.run import train


@pytest.fixture(scope="session")
def manifest(tmp_path_factory):
    """Four speakers with two short clips each."""
    folder = tmp_path_factory.mktemp("corpus")
    rows = [{"audio": f"{n}.wav", "speaker": f"s{n // 2}"} for n in range(8)]
    for n, row in enumerate(rows):
        soundfile.write(folder / row["audio"], babble(16_000 + 1_111 * n, n), 16_000)
    (folder / "clips.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "clips.jsonl"


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    config = Wav2Vec2Config(
        hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=16
    )
    config.conv_dim = [8] * 7
    Wav2Vec2Model(config).save_pretrained(folder)
    Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return folder


@pytest.fixture
def interrupt(monkeypatch):
    """interrupt(step, ...) trains as `train(...)` does, until Ctrl-C before that step."""

    def run(at, *arguments):
        step = Loop._step

        def interrupted(self, batches):
            if self.progress.step == at:
                raise KeyboardInterrupt
            return step(self, batches)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(Loop, "_step", interrupted)
            train(*arguments)

    return run


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    """accelerate keeps its precision for the life of a process."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
