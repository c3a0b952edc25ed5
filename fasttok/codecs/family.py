"""A family of codecs is a module of this package that has a `FAMILY`."""

import math
import pkgutil
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import torch
from msgspec import Meta

from fasttok.codecs.checkpoint import Checkpoint, ConfigError
from fasttok.codecs.codec import Backbone, Codec
from fasttok.codecs.waveform import MAX_RATE, MIN_RATE
from fasttok.errors import FasttokError
from fasttok.nn.soft_rvq import SoftRVQ
from fasttok.nn.split_rvq import SplitRVQ

MAX_LAYERS = 256  # in any one stack
MAX_REACH = 1 << 14  # rows, of an attention window or a dilation
MAX_SIZE = 1 << 20  # of any other number in a config

Size = Annotated[int, Meta(ge=1, le=MAX_SIZE)]
Layers = Annotated[int, Meta(ge=0, le=MAX_LAYERS)]
Taps = Annotated[int, Meta(ge=1, le=64)]
Rate = Annotated[int, Meta(ge=MIN_RATE, le=MAX_RATE)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
Strides = Annotated[tuple[Annotated[int, Meta(ge=2, le=64)], ...], Meta(min_length=1, max_length=8)]

Settings = TypeVar("Settings")


@dataclass(frozen=True)
class Family:
    name: str  # `model_type` in config.json, and `model.family` in a recipe
    load: Callable[..., Codec] | None = None  # from a Checkpoint, `codebooks` and Codec's options
    # For training: its settings, checked and complete, as a dataclass; and the layers of those.
    settings: Callable[[dict[str, Any], ConfigError], Any] | None = None
    backbone: Callable[[Any], Backbone] | None = None
    # Where its authors publish a file of `torch.save`: its names in a folder, and the name (or
    # its end) of a tensor that no other family has.
    files: tuple[str, ...] = ()
    marker: str | None = None


@cache
def families() -> dict[str, Family]:
    names = (module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]))
    modules = (import_module(f"{__package__}.{name}") for name in names)
    return {m.FAMILY.name: m.FAMILY for m in modules if hasattr(m, "FAMILY")}


def read_settings(kind: type[Settings], config: dict[str, Any], error: ConfigError) -> Settings:
    """Check `config` against a dataclass's annotations. Keys that it lacks are left out."""
    try:
        return msgspec.convert(config, kind)
    except msgspec.ValidationError as failure:
        remedy, _, path = str(failure).partition(" - at `$.")
        key = re.split(r"[\[`]", path)[0]
        value = reduce(dict.__getitem__, key.split("."), config)
        raise error(key, value, remedy[0].lower() + remedy[1:]) from None


def require_values(config: dict[str, Any], fixed: dict[str, Any], error: ConfigError) -> None:
    """Refuse the options of a published format that its published models do not use."""
    for key, value in fixed.items():
        if config.get(key, value) != value:
            raise error(key, config[key], f"fasttok runs only {value!r}")


def check_hop(key: str, strides: Sequence[int], error: ConfigError) -> None:
    if math.prod(strides) > MAX_SIZE:
        raise error(key, list(strides), f"their product must be at most {MAX_SIZE}")


def chosen_codebooks(codebooks: int | None, most: int) -> int:
    if codebooks is None:
        return most
    if type(codebooks) is not int or not 1 <= codebooks <= most:
        has = f"1 to {most}" if most > 1 else "only 1"
        raise FasttokError(f"codebooks is {codebooks!r}; this model has {has}")
    return codebooks


def residual_quantizer(
    checkpoint: Checkpoint, layers: Sequence[str], size: int, dim: int
) -> SplitRVQ:
    """From codebooks as EnCodec stores them, without projections."""
    entries = torch.stack([checkpoint.tensor(f"{x}.embed", (size, dim)) for x in layers])
    with torch.device("meta"):
        quantizer = SoftRVQ(dim=dim, num_quantizers=len(layers), codebook_size=size)
    quantizer.set_codebooks(entries)
    return SplitRVQ({"residual": quantizer})


def assemble(b: Backbone, bottleneck: SplitRVQ, **options: Any) -> Codec:
    """`options` are `Codec`'s."""
    frame_size = b.hop * bottleneck.frame_steps
    pieces = b.piece_frames(frame_size)
    return Codec(
        b.encoder, bottleneck, b.decoder, b.sample_rate, frame_size, piece_frames=pieces, **options
    )
