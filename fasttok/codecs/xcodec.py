"""XCodec (Ye et al., 2024), in transformers' format: DAC's stacks beside a frozen HuBERT."""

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
    MAX_LAYERS,
    Family,
    Positive,
    Size,
    Strides,
    Taps,
    assemble,
    chosen_codebooks,
    read_settings,
    residual_quantizer,
)
from fasttok.nn.conv import CentredConv, dac_stack
from fasttok.nn.snake import Snake
from fasttok.nn.speech_models import HOP, RATE
from fasttok.nn.streaming import Chain, Concat, Residual

Ones = Annotated[tuple[Annotated[float, Meta(ge=1, le=1)], ...], Meta(max_length=16)]


@dataclass(frozen=True)
class DacConfig:
    hidden_size: Size = 256
    encoder_hidden_size: Size = 64
    decoder_hidden_size: Size = 1024
    downsampling_ratios: Strides = (8, 5, 4, 2)
    upsampling_ratios: Strides = (8, 5, 4, 2)

    def __post_init__(self) -> None:
        if not math.prod(self.downsampling_ratios) == math.prod(self.upsampling_ratios) == HOP:
            raise ValueError(f"each list of ratios must multiply to the speech model's hop, {HOP}")
        if self.decoder_hidden_size % (1 << len(self.upsampling_ratios)):
            raise ValueError("decoder_hidden_size must halve once for each of upsampling_ratios")


@dataclass(frozen=True)
class XcodecConfig:
    """Named as in config.json. The defaults are the published model's."""

    sample_rate: Literal[16_000] = 16_000
    acoustic_model_config: DacConfig = DacConfig()
    semantic_model_config: teachers.WaveTeacher = field(default_factory=teachers.WaveTeacher)
    strides: Ones = (1, 1)
    channel_ratios: Ones = (1, 1)
    block_dilations: Annotated[tuple[Taps, ...], Meta(max_length=16)] = (1, 1)
    kernel_size: Taps = 3
    unit_kernel_size: Taps = 3
    codebook_size: Annotated[int, Meta(ge=2, le=1 << 20)] = 1024
    target_bandwidths: Annotated[tuple[Positive, ...], Meta(min_length=1)] = (4,)  # kbit/s

    @classmethod
    def of(cls, config: dict[str, Any], error: ConfigError) -> "XcodecConfig":
        teachers.check_options(config, error)
        c = read_settings(cls, config, error)
        for key in ("kernel_size", "unit_kernel_size"):
            if getattr(c, key) % 2 == 0:
                raise error(key, config[key], "it must be odd")
        if not 1 <= c.codebooks <= MAX_LAYERS:
            remedy = f"the last must pay for 1 to {MAX_LAYERS} codebooks"
            raise error("target_bandwidths", list(c.target_bandwidths), remedy)
        return c

    @property
    def codebooks(self) -> int:
        bits = math.ceil(math.log2(self.codebook_size))
        return int(1000 * self.target_bandwidths[-1] // (RATE // HOP * bits))


def backbone(config: XcodecConfig) -> Backbone:
    c, dac, teacher = config, config.acoustic_model_config, config.semantic_model_config
    width, dim = teacher.hidden_size, dac.hidden_size + teacher.hidden_size

    def units() -> list[nn.Module]:
        return [
            Residual(
                nn.ELU(),
                CentredConv(width, width, c.unit_kernel_size, dilation=dilation, bias=False),
                nn.ELU(),
                CentredConv(width, width, 1, bias=False),
            )
            for dilation in c.block_dilations
        ]

    def outer() -> nn.Module:
        return CentredConv(width, width, c.kernel_size, bias=False)

    def semantic_decoder() -> Chain:
        blocks = (x for _ in c.strides for x in (CentredConv(width, width, 3), *units()))
        return Chain(nn.Linear(dim, width), outer(), *blocks, outer())

    blocks = (x for _ in c.strides for x in (*units(), CentredConv(width, width, 3)))
    semantic = OrderedDict(teacher=teacher.build(), convs=Chain(outer(), *blocks))
    down = dac_stack(dac.hidden_size, dac.encoder_hidden_size, dac.downsampling_ratios, Snake, 3)
    filters = dac.decoder_hidden_size >> len(dac.upsampling_ratios)
    up = dac_stack(dac.hidden_size, filters, dac.upsampling_ratios[::-1], Snake, 7)
    branches = OrderedDict[str, nn.Module](acoustic=down.encoder(), semantic=Chain(semantic))
    return Backbone(
        Chain(OrderedDict(branches=Concat(branches), mix=nn.Linear(dim, dim))),
        Chain(OrderedDict(unmix=nn.Linear(dim, dac.hidden_size), convs=up.decoder())),
        dim,
        RATE,
        HOP,
        causal=False,
        semantic_decoder=semantic_decoder,
    )


def load(checkpoint: Checkpoint, codebooks: int | None, **options: Any) -> Codec:
    c = XcodecConfig.of(checkpoint.config, checkpoint.config_error)
    count, dac = chosen_codebooks(codebooks, c.codebooks), c.acoustic_model_config
    with torch.device("meta"):
        b: Any = backbone(c)
    branches = b.encoder.branches
    checkpoint.fill(branches.acoustic, encoder_names(len(dac.downsampling_ratios)))
    teachers.fill(checkpoint, branches.semantic.teacher, "semantic_model")
    checkpoint.fill(branches.semantic.convs, _semantic_names(c))
    checkpoint.fill(b.encoder.mix, ["fc"])
    checkpoint.fill(b.decoder, ["fc2", *_decoder_names(len(dac.upsampling_ratios))])
    checkpoint.refuse_unread("acoustic_", "encoder_semantic.")
    names = [f"quantizer.quantizers.{i}.codebook" for i in range(count)]
    return assemble(b, residual_quantizer(checkpoint, names, c.codebook_size, b.dim), **options)


def encoder_names(stages: int, snake: str = "") -> Iterator[str]:
    """Of transformers' DAC encoder. `snake` leads from an activation to its parameters."""
    yield "acoustic_encoder.conv1"
    for stage in (f"acoustic_encoder.block.{i}" for i in range(stages)):
        yield from (*_unit_names(stage, snake), f"{stage}.snake1{snake}", f"{stage}.conv1")
    yield from (f"acoustic_encoder.snake1{snake}", "acoustic_encoder.conv2")


def _decoder_names(stages: int) -> Iterator[str]:
    yield "acoustic_decoder.conv1"
    for stage in (f"acoustic_decoder.block.{i}" for i in range(stages)):
        yield from (f"{stage}.snake1", f"{stage}.conv_t1", *_unit_names(stage, ""))
    yield from ("acoustic_decoder.snake1", "acoustic_decoder.conv2")


def _unit_names(stage: str, snake: str) -> Iterator[str]:
    for unit in (f"{stage}.res_unit{i}" for i in (1, 2, 3)):
        for i in (1, 2):
            yield from (f"{unit}.snake{i}{snake}", f"{unit}.conv{i}")


def _semantic_names(c: XcodecConfig) -> Iterator[str]:
    yield "encoder_semantic.conv"
    for block in (f"encoder_semantic.conv_blocks.{i}" for i in range(len(c.strides))):
        for unit in range(len(c.block_dilations)):
            yield from (f"{block}.res_units.{unit}.conv{i}" for i in (1, 2))
        yield f"{block}.conv"


FAMILY = Family("xcodec", load, XcodecConfig.of, backbone)
