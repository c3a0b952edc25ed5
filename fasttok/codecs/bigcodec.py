"""BigCodec (Xin et al., 2024), from its authors' file of `torch.save`, which has no config."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

import torch
from torch import nn

from fasttok.codecs.checkpoint import Checkpoint, ConfigError
from fasttok.codecs.codec import Backbone, Codec
from fasttok.codecs.family import (
    Family,
    Layers,
    Rate,
    Size,
    Strides,
    assemble,
    check_hop,
    chosen_codebooks,
    read_settings,
)
from fasttok.errors import FasttokError
from fasttok.nn.conv import dac_stack
from fasttok.nn.snake import anti_aliased_snake
from fasttok.nn.split_rvq import RawCosineVQ, SplitRVQ

ENCODER, DECODER, QUANTIZER = "CodecEnc.block", "generator.model", "generator.quantizer.layers"


@dataclass(frozen=True)
class BigCodecConfig:
    """Named as in its authors' code. The defaults are the published model's."""

    sample_rate: Rate = 16_000
    ngf: Size = 48
    up_ratios: Strides = (2, 2, 2, 5, 5)  # in the encoder's order
    out_channels: Size = 1024
    upsample_initial_channel: Size = 1536
    rnn_num_layers: Layers = 2

    @classmethod
    def of(cls, config: dict[str, Any], error: ConfigError) -> "BigCodecConfig":
        c = read_settings(cls, config, error)
        check_hop("up_ratios", c.up_ratios, error)
        if c.upsample_initial_channel % (1 << len(c.up_ratios)):
            remedy = "it must halve once for each of up_ratios"
            raise error("upsample_initial_channel", c.upsample_initial_channel, remedy)
        return c


def backbone(config: BigCodecConfig) -> Backbone:
    c, dim, strides = config, config.out_channels, config.up_ratios
    filters = c.upsample_initial_channel >> len(strides)
    encoder = dac_stack(dim, c.ngf, strides, anti_aliased_snake, 3, c.rnn_num_layers).encoder()
    decoder = dac_stack(dim, filters, strides, anti_aliased_snake, 7, c.rnn_num_layers).decoder()
    decoder.append(nn.Tanh())
    return Backbone(encoder, decoder, dim, c.sample_rate, math.prod(strides), causal=False)


def load(checkpoint: Checkpoint, codebooks: int | None, **options: Any) -> Codec:
    chosen_codebooks(codebooks, 1)
    c = _settings(checkpoint)
    entries = f"{QUANTIZER}.0._codebook.weight"
    size, dim = _shape(checkpoint, entries, 2)
    if not size * dim:
        raise FasttokError(f"{checkpoint.weights_path}: its codebook's shape is {[size, dim]}")
    with torch.device("meta"):
        b, quantizer = backbone(c), RawCosineVQ(dim, size)
        b.encoder.append(nn.Linear(b.dim, dim))
        b.decoder.insert(0, nn.Linear(dim, b.dim))
    checkpoint.fill(b.encoder, [*_encoder_names(c), f"{QUANTIZER}.0.in_proj"])
    checkpoint.fill(b.decoder, [f"{QUANTIZER}.0.out_proj", *_decoder_names(c)])
    checkpoint.refuse_unread(ENCODER, DECODER, but=".filter")  # which is a constant
    quantizer.set_entries(checkpoint.tensor(entries, (size, dim)))
    return assemble(b, SplitRVQ({"codebook": quantizer}), **options)


def _settings(checkpoint: Checkpoint) -> BigCodecConfig:
    """From the tensors' shapes. They cannot tell the rate or the dilations."""

    def numbers(pattern: str, first: int) -> list[int]:
        return list(takewhile(lambda i: pattern.format(i) in checkpoint.names, count(first)))

    def error(key: str, value: object, remedy: str) -> FasttokError:
        return FasttokError(f"{checkpoint.weights_path}: its {key} is {value!r}; {remedy}")

    if (books := len(numbers(QUANTIZER + ".{}._codebook.weight", 0))) > 1:
        raise error("number of codebooks", books, "fasttok runs only 1")
    downs = [f"{ENCODER}.{i}.block.4.weight" for i in numbers(ENCODER + ".{}.block.4.bias", 1)]
    channels, dim, _ = _shape(checkpoint, f"{DECODER}.0.weight", 3)
    settings = {
        "ngf": _shape(checkpoint, f"{ENCODER}.0.weight", 3)[0],
        "up_ratios": [_shape(checkpoint, name, 3)[2] // 2 for name in downs],
        "out_channels": dim,
        "upsample_initial_channel": channels,
        "rnn_num_layers": len(numbers(DECODER + ".1.lstm.bias_ih_l{}", 0)),
    }
    lstm = f"{ENCODER}.{len(downs) + 1}.lstm.bias_ih_l{{}}"
    if (layers := len(numbers(lstm, 0))) != settings["rnn_num_layers"]:
        raise error("encoder's number of LSTM layers", layers, "its decoder must have as many")
    return BigCodecConfig.of(settings, error)


def _shape(checkpoint: Checkpoint, name: str, axes: int) -> list[int]:
    if len(shape := list(checkpoint.stored(name).shape)) != axes:
        raise FasttokError(f"{checkpoint.weights_path}: {name} has shape {shape}, not {axes} axes")
    return shape


def _encoder_names(c: BigCodecConfig) -> Iterator[str]:
    layers = (f"{ENCODER}.{i}" for i in count())
    yield next(layers)
    for _, stage in zip(c.up_ratios, layers, strict=False):
        yield from (*_unit_names(stage, 0), f"{stage}.block.3.act", f"{stage}.block.4")
    if c.rnn_num_layers:
        yield f"{next(layers)}.lstm"
    yield from (f"{next(layers)}.act", next(layers))


def _decoder_names(c: BigCodecConfig) -> Iterator[str]:
    layers = (f"{DECODER}.{i}" for i in count())
    yield next(layers)
    if c.rnn_num_layers:
        yield f"{next(layers)}.lstm"
    for _, stage in zip(c.up_ratios, layers, strict=False):
        yield from (f"{stage}.block.0.act", f"{stage}.block.1", *_unit_names(stage, 2))
    yield from (f"{next(layers)}.act", next(layers))


def _unit_names(stage: str, first: int) -> Iterator[str]:
    for unit in range(first, first + 3):
        yield from (f"{stage}.block.{unit}.block.{x}" for x in ("0.act", "1", "2.act", "3"))


FAMILY = Family(
    "bigcodec",
    load,
    BigCodecConfig.of,
    backbone,
    files=("bigcodec.pt",),
    marker=f"{QUANTIZER}.0._codebook.weight",
)
