"""Each family against its oracle, at a small size. bench/test_family_parity.py has the full one."""

import pytest
import torch
from bigvgan.activations import SnakeBeta as TheirSnakeBeta
from bigvgan.alias_free_activation.torch.act import Activation1d
from family_oracles import ORACLES, TINY_HUBERT
from oracle import padded, snr

import fasttok
from fasttok.nn.snake import anti_aliased_snake


def compare(oracle, codec, wave):
    theirs = oracle.encode(padded(wave, oracle.hop)[None])
    assert torch.equal(codec.encode(wave), theirs[0])
    assert snr(oracle.decode(theirs)[0], codec.decode(theirs[0])) > 60
    return theirs[0]


def test_tokens_and_audio_are_the_oracles(family, tiny_folder, wave):
    oracle = ORACLES[family](tiny_folder(family))
    for backend in ("native", "torch"):
        codec = fasttok.load(tiny_folder(family), backend=backend)
        assert min(len(row.unique()) for row in compare(oracle, codec, wave)) > 20
        for length in (1, 700):  # shorter than some paddings
            compare(oracle, codec, wave[9000 : 9000 + length])


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("xcodec", {"semantic_model_config": TINY_HUBERT | {"model_type": "wavlm"}}),
        ("xcodec", {"strides": [1], "channel_ratios": [1], "block_dilations": [1, 2, 3]}),
        ("xcodec2", {"quantization_levels": [8, 5, 3], "downsampling_ratios": [8, 40]}),
        ("speechtokenizer", {"activation": "Snake", "n_residual_layers": 2, "strides": [5, 3]}),
        ("speechtokenizer", {"bidirectional": False, "lstm_layers": 1}),
        ("bigcodec", {"lstm": False}),
    ],
)
def test_other_settings_of_a_format(family, changes, wave, tmp_path):
    folder = ORACLES[family].save(tmp_path, **changes)
    oracle, codec = ORACLES[family](folder), fasttok.load(folder)
    oracle.hop = codec.frame_size
    compare(oracle, codec, wave[8000:12000])


@pytest.mark.parametrize("family", ["xcodec", "speechtokenizer"])
def test_fewer_codebooks_are_the_first_ones(family, tiny_folder, wave):
    oracle = ORACLES[family](tiny_folder(family))
    theirs = oracle.encode(wave[None, :6400])[:, :2]
    assert torch.equal(fasttok.load(tiny_folder(family), 2).encode(wave[None, :6400]), theirs)
    assert snr(oracle.decode(theirs), fasttok.load(tiny_folder(family)).decode(theirs)) > 60


def test_calling_a_codec_gives_the_same_tokens_and_trains_all_but_its_teacher(
    family, tiny_folder, wave
):
    codec, waves = fasttok.load(tiny_folder(family)), wave[6400:12800].view(2, -1)
    codes = codec.encode(waves)
    result = codec.train()(waves)
    assert torch.equal(result.codes, codes)
    result.audio.square().mean().backward()
    for name, weight in codec.named_parameters():
        assert (weight.grad is None) == ("teacher" in name), name


@pytest.mark.parametrize("rows", [1, 2, 37])
def test_the_anti_aliased_snake_is_bigvgans(rows):
    ours, theirs = anti_aliased_snake(3), Activation1d(TheirSnakeBeta(3, alpha_logscale=True))
    generator = torch.Generator().manual_seed(rows)
    weights = {name: torch.randn(3, generator=generator) for name in ("alpha", "beta")}
    ours.activation.load_state_dict(weights)
    theirs.act.load_state_dict(weights)
    x = torch.randn(2, rows, 3, generator=generator)
    torch.testing.assert_close(ours(x), theirs(x.mT).mT)
