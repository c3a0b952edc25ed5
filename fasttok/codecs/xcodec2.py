"""XCodec-2 (Ye et al., 2025), in transformers' format: BigCodec's encoder beside a frozen
w2v-BERT, one FSQ, and a Transformer that decodes to a spectrogram."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import torch
from msgspec import Meta
from torch import nn

from fasttok.codecs import teachers
from fasttok.codecs.checkpoint import Checkpoint, ConfigError
from fasttok.codecs.codec import Backbone, Codec
from fasttok.codecs.family import (
    MAX_SIZE,
    Family,
    Layers,
    Positive,
    Size,
    Strides,
    assemble,
    chosen_codebooks,
    read_settings,
    require_values,
)
from fasttok.codecs.xcodec import encoder_names
from fasttok.nn import vocos
from fasttok.nn.conv import CentredConv, dac_stack
from fasttok.nn.fsq import FSQ
from fasttok.nn.fsq_bottleneck import Bound, FSQBottleneck
from fasttok.nn.snake import anti_aliased_snake
from fasttok.nn.speech_models import HOP, RATE
from fasttok.nn.streaming import Chain, Concat, Residual
from fasttok.nn.transformer import full_transformer

Levels = Annotated[tuple[Annotated[int, Meta(ge=3, le=64)], ...], Meta(min_length=1, max_length=16)]


@dataclass(frozen=True)
class Xcodec2Config:
    """Named as in config.json. The defaults are the published model's."""

    sampling_rate: Literal[16_000] = 16_000
    encoder_hidden_size: Size = 48
    downsampling_ratios: Strides = (2, 2, 4, 4, 5)
    semantic_model_config: teachers.FilterBankTeacher = field(
        default_factory=teachers.FilterBankTeacher
    )
    quantization_levels: Levels = (4,) * 8
    hidden_size: Annotated[int, Meta(ge=64, le=MAX_SIZE, multiple_of=vocos.GROUPS)] = 1024
    intermediate_size: Size = 4096
    num_hidden_layers: Layers = 12
    num_attention_heads: Size = 16
    head_dim: Size = 64
    rms_norm_eps: Positive = 1e-6

    @classmethod
    def of(cls, config: dict[str, Any], error: ConfigError) -> "Xcodec2Config":
        teachers.check_options(config, error)
        c = read_settings(cls, config, error)
        fixed = {"attention_bias": False, "hidden_act": "silu"}
        require_values(config, fixed | {"num_key_value_heads": c.num_attention_heads}, error)
        if isinstance(rope := config.get("rope_parameters"), dict):
            require_values(rope, {"rope_type": "default"}, error)
        if math.prod(c.downsampling_ratios) != HOP:
            remedy = f"they must multiply to the speech model's hop, {HOP}"
            raise error("downsampling_ratios", list(c.downsampling_ratios), remedy)
        if math.prod(c.quantization_levels) > MAX_SIZE:
            remedy = f"their product must be at most {MAX_SIZE}"
            raise error("quantization_levels", list(c.quantization_levels), remedy)
        return c


def backbone(config: Xcodec2Config) -> Backbone:
    """It holds the projections to and from the FSQ, since a first `Bound` follows one."""
    c, teacher, levels = config, config.semantic_model_config, config.quantization_levels
    dim, width = c.hidden_size, teacher.hidden_size

    def semantic_convs() -> list[nn.Module]:
        return [
            CentredConv(width, width, 3, bias=False),
            nn.ReLU(),
            Residual(CentredConv(width, width, 3), nn.ReLU(), CentredConv(width, width, 3)),
            CentredConv(width, width, 3, bias=False),
        ]

    down = dac_stack(dim, c.encoder_hidden_size, c.downsampling_ratios, anti_aliased_snake, 3)
    semantic = OrderedDict(teacher=teacher.build(), convs=Chain(*semantic_convs()))
    branches = OrderedDict[str, nn.Module](semantic=Chain(semantic), acoustic=down.encoder())
    encoder = OrderedDict(
        branches=Concat(branches),
        mix=nn.Linear(width + dim, width + dim),
        project=nn.Linear(width + dim, len(levels)),
        bound=Bound(levels),
    )
    # The published model's rotary angles go by head, not by time, so they cancel in every score.
    attention = full_transformer(
        dim,
        c.num_hidden_layers,
        c.num_attention_heads,
        c.intermediate_size,
        head_dim=c.head_dim,
        epsilon=c.rms_norm_eps,
    )
    synthesis = vocos.InverseSTFT(HOP)
    decoder = OrderedDict(
        project=nn.Linear(len(levels), width + dim),
        unmix=nn.Linear(width + dim, dim),
        before=Chain(CentredConv(dim, dim, 7), vocos.normed_unit(dim), vocos.normed_unit(dim)),
        transformer=attention,
        after=Chain(vocos.normed_unit(dim), vocos.normed_unit(dim)),
        norm=nn.LayerNorm(dim, vocos.EPSILON),
        spectra=nn.Linear(dim, synthesis.width),
        synthesis=synthesis,
    )
    return Backbone(
        Chain(encoder),
        Chain(decoder),
        len(levels),
        RATE,
        HOP,
        causal=False,
        semantic_decoder=lambda: Chain(nn.Linear(len(levels), width), *semantic_convs()),
        levels=levels,
    )


def load(checkpoint: Checkpoint, codebooks: int | None, **options: Any) -> Codec:
    c = Xcodec2Config.of(checkpoint.config, checkpoint.config_error)
    chosen_codebooks(codebooks, 1)
    with torch.device("meta"):
        b: Any = backbone(c)
    branches = b.encoder.branches
    teachers.fill(checkpoint, branches.semantic.teacher, "semantic_encoder")
    checkpoint.fill(branches.semantic.convs, (f"semantic_adapter.conv{i}" for i in range(1, 5)))
    checkpoint.fill(branches.acoustic, encoder_names(len(c.downsampling_ratios), ".act"))
    checkpoint.fill(b.encoder[1:], ["fc_encoder", "quantizer.project_in"])
    names = (f"acoustic_decoder.{name}" for name in _decoder_names(c.num_hidden_layers))
    checkpoint.fill(b.decoder, ["quantizer.project_out", *names])
    return assemble(b, FSQBottleneck(FSQ(b.levels)), **options)


def _decoder_names(layers: int) -> Iterator[str]:
    def units(name: str) -> Iterator[str]:
        parts = ("norm1", "conv1", "norm2", "conv2")
        return (f"{name}.{i}.{part}" for i in (0, 1) for part in parts)

    attention = ["input_layernorm", *(f"self_attn.{x}_proj" for x in "qkvo")]
    mlp = ["post_attention_layernorm", "mlp.fc1", "mlp.fc2"]
    yield from ("fc", "embed", *units("prior_net"))
    yield from (f"layers.{i}.{part}" for i in range(layers) for part in attention + mlp)
    yield from (*units("post_net"), "norm", "head.linear")


FAMILY = Family("xcodec2", load, Xcodec2Config.of, backbone)
