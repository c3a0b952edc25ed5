"""SpeechTokenizer (Zhang et al., 2023), from its authors' config.json and file of `torch.save`."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from msgspec import Meta

from fasttok.codecs.checkpoint import Checkpoint, ConfigError, weighted_layers
from fasttok.codecs.codec import Backbone, Codec
from fasttok.codecs.family import (
    MAX_LAYERS,
    MAX_REACH,
    MAX_SIZE,
    Family,
    Layers,
    Rate,
    Size,
    Strides,
    Taps,
    assemble,
    check_hop,
    chosen_codebooks,
    read_settings,
    residual_quantizer,
)
from fasttok.nn.conv import CentredConv, CentredUpsample, SEANet, elu
from fasttok.nn.recurrent import SkipLSTM
from fasttok.nn.snake import Snake

_SUFFIXES = {CentredConv: ".conv.conv", CentredUpsample: ".convtr.convtr", SkipLSTM: ".lstm"}


@dataclass(frozen=True)
class SpeechTokenizerConfig:
    """Named as in config.json. The defaults are the published model's."""

    sample_rate: Rate = 16_000
    n_filters: Annotated[int, Meta(ge=2, le=MAX_SIZE)] = 64
    strides: Strides = (8, 5, 4, 2)  # in the decoder's order
    dimension: Size = 1024
    activation: Literal["ELU", "Snake"] = "ELU"
    n_residual_layers: Layers = 1
    residual_kernel_size: Taps = 3
    dilation_base: Size = 2
    lstm_layers: Layers = 2
    bidirectional: bool = True
    codebook_size: Size = 1024
    n_q: Annotated[int, Meta(ge=1, le=MAX_LAYERS)] = 8

    @classmethod
    def of(cls, config: dict[str, Any], error: ConfigError) -> "SpeechTokenizerConfig":
        c = read_settings(cls, config, error)
        check_hop("strides", c.strides, error)
        if c.dilation_base ** (c.n_residual_layers - 1) > MAX_REACH:
            raise error("dilation_base", c.dilation_base, f"dilations stop at {MAX_REACH}")
        return c


def backbone(config: SpeechTokenizerConfig) -> Backbone:
    c = config
    seanet = SEANet(
        c.dimension,
        c.n_filters,
        c.strides[::-1],
        residual_taps=c.residual_kernel_size,
        last_taps=7,
        dilations=tuple(c.dilation_base**i for i in range(c.n_residual_layers)),
        padding="reflect",
        activation=Snake if c.activation == "Snake" else elu,
        shortcut=True,
        lstm_layers=c.lstm_layers,
        bidirectional=c.bidirectional,
    )
    hop = math.prod(c.strides)
    return Backbone(
        seanet.encoder(), seanet.decoder(), c.dimension, c.sample_rate, hop, causal=False
    )


def load(checkpoint: Checkpoint, codebooks: int | None, **options: Any) -> Codec:
    for key in vars(SpeechTokenizerConfig()):
        if key not in checkpoint.config:
            raise checkpoint.config_error(key, None, "SpeechTokenizer's config must give it")
    c = SpeechTokenizerConfig.of(checkpoint.config, checkpoint.config_error)
    count = chosen_codebooks(codebooks, c.n_q)
    with torch.device("meta"):
        b = backbone(c)
    for side, stack in (("encoder", b.encoder), ("decoder", b.decoder)):
        names = (
            f"{side}.model.{_published(name)}{_SUFFIXES.get(type(layer), '')}"
            for name, layer in weighted_layers(stack)
        )
        checkpoint.fill(stack, names)
        checkpoint.refuse_unread(f"{side}.")
    books = [f"quantizer.vq.layers.{i}._codebook" for i in range(count)]
    return assemble(b, residual_quantizer(checkpoint, books, c.codebook_size, b.dim), **options)


def _published(name: str) -> str:
    return re.sub(r"^(\d+)\.1$", r"\1.shortcut", re.sub(r"^(\d+)\.0\.", r"\1.block.", name))


FAMILY = Family(
    "speechtokenizer",
    load,
    SpeechTokenizerConfig.of,
    backbone,
    # In fnlp/SpeechTokenizer and fnlp/AnyGPT-speech-modules, and in a folder of either.
    files=(
        "SpeechTokenizer.pt",
        "speechtokenizer_hubert_avg/SpeechTokenizer.pt",
        "ckpt.dev",
        "speechtokenizer/ckpt.dev",
    ),
    marker="quantizer.vq.layers.0._codebook.embed",
)
