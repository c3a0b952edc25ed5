"""Users' own modules as a codec."""

from pathlib import Path

import numpy as np
import pytest
import torch
import vector_quantize_pytorch
from manual import ROOT, blocks
from oracle import padded
from torch import nn

import fasttok
from fasttok import FSQ, FasttokError


def modules(dim=8):
    torch.manual_seed(0)
    layers = nn.Conv1d(1, dim, 40, 20, 10, bias=False), nn.GroupNorm(1, dim), nn.BatchNorm1d(dim)
    return nn.Sequential(*layers), nn.ConvTranspose1d(dim, 1, 40, 20, 10)


def test_the_manuals_example_gives_its_modules_own_tokens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("samples").symlink_to(ROOT / "samples")
    *_, example = blocks("models.md")
    torch.manual_seed(0)
    exec(example, names := {})
    wave = padded(fasttok.load_audio("samples/first.flac", 16_000), 320)
    quantized, codes, _ = names["quantizer"](names["encoder"](wave[None, None]).mT)
    np.testing.assert_array_equal(names["corpus"]["first.flac"].codes, codes[0].T)
    torch.testing.assert_close(names["audio"], names["decoder"](quantized.mT)[0, 0])


def test_a_clip_does_not_notice_its_batch_even_under_a_norm_over_time(wave):
    (encoder, decoder), quantizer = modules(), FSQ([5, 4, 3], dim=8)
    codec = fasttok.wrap(encoder, quantizer, decoder, 16_000, 20)
    clips = [wave[8000:9000], wave[:30_000]]
    for clip, codes in zip(clips, codec.encode(clips), strict=True):
        assert torch.equal(codes, quantizer(encoder(clip[None, None]).mT)[1].long())
        assert len(codes.unique()) > 5


def test_a_norms_statistics_count_as_weights():
    encoder, decoder = modules()
    codec = fasttok.wrap(encoder, FSQ([5, 4, 3], dim=8), decoder, 16_000, 20)
    before = codec.describe()["weights"]
    encoder[2].running_mean.add_(0.5)
    assert codec.describe()["weights"] != before


def test_what_cannot_be_wrapped_is_named(wave):
    encoder, decoder = modules()
    with pytest.raises(FasttokError, match="load its weights into a SoftRVQ or an FSQ"):
        fasttok.wrap(encoder, vector_quantize_pytorch.FSQ([5, 4, 3]), decoder, 16_000, 20)
    with pytest.raises(FasttokError, match="strides do not add up"):
        fasttok.wrap(encoder, FSQ([5, 4, 3], dim=8), decoder, 16_000, 40).encode(wave)
