from functools import cache
from pathlib import Path

import pytest
import soundfile
from family_oracles import ORACLES, RATE

import fasttok


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """tiny_folder(family) is a small random checkpoint in its publisher's format."""
    return cache(lambda family: ORACLES[family].save(tmp_path_factory.mktemp(family)))


@pytest.fixture(params=ORACLES)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def wave():
    """2.5 s of real speech that ends inside a frame. The checkpoints were fitted to another."""
    return fasttok.load_audio(Path(__file__).parents[2] / "samples/second.wav", RATE)[:40_001]


@pytest.fixture(scope="session")
def clips(wave, tmp_path_factory):
    """A folder of clips of mixed lengths."""
    folder = tmp_path_factory.mktemp("clips")
    for n, length in enumerate([40_001, 1, 319, 16_000, 321, 7_777, 16_001, 1_600]):
        soundfile.write(folder / f"{n}.wav", wave[-length:].numpy(), RATE, "FLOAT")
    return folder
