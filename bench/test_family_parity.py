"""XCodec, XCodec-2, SpeechTokenizer and BigCodec at full size, against their oracles.

The weights are seeded random ones, kept under FASTTOK_BENCH_MODELS if that is set.
"""

import os

import numpy as np
import pytest
import soundfile
import torch
from family_oracles import ORACLES, RATE, full_size_folder
from oracle import padded, snr
from speech import copy_some

import fasttok

SECONDS = 60  # of speech for the tokens
DECODED_FRAMES = 250


@pytest.fixture(scope="module", params=ORACLES)
def model(request, tmp_path_factory):
    root = os.environ.get("FASTTOK_BENCH_MODELS") or tmp_path_factory.mktemp("models")
    return full_size_folder(request.param, root)


@pytest.fixture(scope="module")
def waves(audio_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    copy_some(audio_dir, folder, SECONDS)
    return [fasttok.load_audio(file, RATE) for file in sorted(folder.iterdir())]


def test_tokens_and_audio_are_the_oracles(model, waves, target):
    oracle, codec = ORACLES[model.name](model), fasttok.load(model)
    clips = [oracle.encode(padded(wave, oracle.hop)[None])[0] for wave in waves]
    theirs, ours = torch.cat(clips, dim=1), torch.cat(codec.encode(waves), dim=1)
    what = f"{model.name}, {theirs.numel():,} tokens"
    target(f"{what}: % equal", 100 * (ours == theirs).double().mean().item(), at_least=99.9)
    fewest = min(len(row.unique()) for row in theirs)
    target(f"{what}: codes in use in the least used codebook", fewest, at_least=200)
    codes = clips[0][:, :DECODED_FRAMES]
    decibels = snr(oracle.decode(codes[None])[0], codec.decode(codes))
    target(f"{model.name}: decoded audio, dB", decibels, at_least=60)


def test_tokens_are_the_same_at_batch_1_and_512(model, waves, tmp_path, target):
    (folder := tmp_path / "clips").mkdir()
    lengths = [1, 199, 320, 321, 1_000, 2_345, 4_000, 7_777, 12_800, 16_001, 30_000, 48_123]
    for n, clip in enumerate(torch.cat(waves)[RATE : RATE + sum(lengths)].split(lengths)):
        soundfile.write(folder / f"{n}.wav", clip.numpy(), RATE, "FLOAT")
    codec = fasttok.load(model)
    alone, together = (
        fasttok.tokenize_dir(folder, batch, out=tmp_path / str(batch), model=codec, progress=False)
        for batch in (1, 512)
    )
    equal = sum(np.array_equal(alone[id].codes, together[id].codes) for id in alone)
    target(f"{model.name}: clips equal at batch 1 and 512", equal, at_least=len(lengths))
