"""What speeds up the layers that stay in PyTorch, against those layers as they are."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from transformers import HubertConfig, HubertModel, Wav2Vec2BertConfig
from transformers.models.hubert.modeling_hubert import HubertFeatureEncoder
from transformers.models.wav2vec2_bert.modeling_wav2vec2_bert import Wav2Vec2BertSelfAttention

from fasttok.engine import native, products
from fasttok.engine.long_conv import LongConv
from fasttok.engine.products import AssistedStage, PackedWeights
from fasttok.nn.conv import CentredConv
from fasttok.nn.relative_attention import RelativeAttention
from fasttok.nn.speech_models import LayerMean
from fasttok.nn.streaming import Chain
from fasttok.nn.wave_convs import BLOCK, WaveConvs


def hubert():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "conv_dim": [32] * 7}
    config = HubertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    return LayerMean(HubertModel(config))


def centred():
    convs = CentredConv(32, 32, 7), CentredConv(32, 64, 10, 5), CentredConv(64, 32, 3, dilation=2)
    return Chain(nn.Linear(1, 32), *convs, nn.Linear(32, 512), nn.Linear(512, 515, bias=False))


class Reshaping(nn.Conv1d):
    def forward(self, x):
        return super().forward(x.view(1, 32, -1)).view(1, -1, 1)


@pytest.fixture(autouse=True)
def small_weights_count(monkeypatch):
    monkeypatch.setattr(products, "FEWEST_WEIGHTS", 1000)


@pytest.mark.parametrize("isa", native.instruction_sets())
@pytest.mark.parametrize(
    ("make", "on_engine"), [(hubert, 13), (centred, 4), (lambda: Reshaping(32, 32, 3), 0)]
)
def test_products_on_the_engine_give_pytorchs_values(
    make, on_engine, isa, monkeypatch, use_threads
):
    monkeypatch.setenv("FASTTOK_ISA", isa)
    torch.manual_seed(0)
    layers = make()
    pieces = [torch.randn(1, 320 * frames, 1) for frames in (1, 2, 7, 4)]
    stage = AssistedStage(layers, PackedWeights(layers))
    use_threads(1)
    together = stage(pieces)
    assert len(stage.weights) == on_engine

    reference = deepcopy(layers).double()
    use_threads(3)
    for x, y in zip(pieces, together, strict=True):
        assert torch.equal(stage([x])[0], y)
        expected = reference(x.double())
        assert (y - expected).abs().max() < 3e-5 * expected.abs().max()


@pytest.mark.parametrize("rows", [1, 62, 63, 64, 127, 128, 129, 700])
@pytest.mark.parametrize(("taps", "bias"), [(64, True), (65, False), (128, True)])
@torch.no_grad()
def test_a_long_conv_equals_pytorchs(rows, taps, bias):
    torch.manual_seed(rows)
    conv, x = nn.Conv1d(6, 9, taps, 1, taps // 2, groups=3, bias=bias), torch.randn(1, 6, rows)
    expected = deepcopy(conv).double()(x.double())
    torch.testing.assert_close(LongConv(conv)(x).double(), expected, atol=2e-6, rtol=0)


def test_huberts_positions_come_by_fft():
    layers = hubert()
    stage = AssistedStage(layers, PackedWeights(layers))
    stage([torch.ones(1, 320, 1)])
    (conv,) = stage.weights.long_convs.values()
    assert "_spectrum" in vars(conv)


@pytest.mark.parametrize("rows", [1, 2, 9, 70, 600])
@pytest.mark.parametrize(("back", "ahead"), [(64, 8), (1, 3), (0, 0)])
@torch.no_grad()
def test_relative_attention_equals_transformers(rows, back, ahead):
    torch.manual_seed(0)
    reach = {"left_max_position_embeddings": back, "right_max_position_embeddings": ahead}
    config = Wav2Vec2BertConfig(hidden_size=24, num_attention_heads=3, **reach)
    config._attn_implementation = "eager"
    original, x = Wav2Vec2BertSelfAttention(config).eval(), torch.randn(2, rows, 24)
    ours = RelativeAttention(original)
    assert list(ours.state_dict()) == list(original.state_dict())
    torch.testing.assert_close(ours(x)[0], original(x)[0], atol=2e-6, rtol=0)


@pytest.mark.parametrize("samples", [400, 719, 80 + 320 * BLOCK, 400 + 320 * BLOCK, 70_003])
@pytest.mark.parametrize("norm", ["group", "layer"])
@torch.no_grad()
def test_wave_convs_equal_transformers(samples, norm):
    torch.manual_seed(0)
    config = HubertConfig(conv_dim=[6] * 7, conv_bias=True, feat_extract_norm=norm)
    original = HubertFeatureEncoder(config)
    for weight in original.parameters():
        weight.normal_(0, 0.5)
    waves = torch.randn(3, samples) * torch.tensor([[1], [0.01], [0]]) + torch.eye(3)[:, 1:2] / 10
    ours = WaveConvs(original, 400, 320)
    assert list(ours.state_dict()) == list(original.state_dict())
    expected = deepcopy(original).double()(waves.double())
    assert (ours(waves) - expected).abs().max() < 1e-4 * expected.abs().max()
