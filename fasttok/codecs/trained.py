"""The models that `fasttok train` writes: a family's backbone around a bottleneck of our own.

Every release must load every format version. The parameter names are part of the format.
"""

import math
from collections import OrderedDict
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import torch
from msgspec import Meta
from safetensors.torch import save_file

from fasttok.codecs.checkpoint import CONFIG, WEIGHTS, Checkpoint, ConfigError
from fasttok.codecs.codec import Backbone, Codec
from fasttok.codecs.family import MAX_LAYERS, Layers, Size, Taps, assemble, families
from fasttok.codecs.latent_codec import LatentCodec
from fasttok.errors import FasttokError
from fasttok.nn.adapter import adapter
from fasttok.nn.fsq import FSQ
from fasttok.nn.fsq_bottleneck import FSQBottleneck
from fasttok.nn.posterior import POSTERIORS, Posterior
from fasttok.nn.split_rvq import AdaptedRVQ, SplitRVQ
from fasttok.nn.streaming import Chain

MODEL_TYPE, FORMAT_VERSION = "fasttok", 1
MAX_WINDOW = 16

Sizes = Annotated[tuple[Size, ...], Meta(min_length=1, max_length=MAX_LAYERS)]
Windows = tuple[Annotated[int, Meta(ge=1, le=MAX_WINDOW)], ...]


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Typed settings, in which an unknown key is an error."""


class AdapterConfig(Table, frozen=True):
    layers: Layers = 0
    hidden: Size = 128
    taps: Taps = 3

    def build(self, dim: int) -> Chain:
        return adapter(dim, self.layers, self.hidden, self.taps)


class BranchConfig(Table, frozen=True):
    sizes: Sizes
    dim: Size
    windows: Windows = ()
    cosine: bool = False
    adapter: AdapterConfig = AdapterConfig()

    def build(self, dim: int, **learning: Any) -> AdaptedRVQ:
        """`learning` holds `SoftRVQ`'s arguments that matter only to training."""
        quantizer = AdaptedRVQ(
            self.adapter.build(dim),
            dim=dim,
            codebook_dim=self.dim,
            codebook_size=self.sizes,
            windows=self.windows,
            use_cosine_sim=self.cosine,
            **learning,
        )
        for projection in (quantizer.project_in, quantizer.project_out):
            projection.register_parameter("bias", None)
        return quantizer


class BottleneckConfig(Table, frozen=True):
    kind: Literal["rvq"]  # a family that has an FSQ keeps it, as its one branch
    branches: Annotated[tuple[BranchConfig, ...], Meta(min_length=1, max_length=8)]


class PosteriorConfig(Table, frozen=True):
    kind: Literal["sphere", "gaussian", "sigma"] = "sphere"
    dim: Annotated[int, Meta(ge=2, le=4096)] = 64
    taps: tuple[Taps, Taps] = (1, 1)  # into the latents, and out of them
    adapter: AdapterConfig = AdapterConfig()

    def build(self, b: Backbone) -> Posterior:
        shape = self.taps, b.decoder_stride, b.frame_latents
        return POSTERIORS[self.kind](b.dim, self.dim, self.adapter.build(b.dim), *shape)


class TrainedConfig(Table, frozen=True):
    family: str
    backbone: dict[str, Any]
    bottleneck: BottleneckConfig | None = None
    adapter: AdapterConfig = AdapterConfig()  # before the decoder
    posterior: PosteriorConfig | None = None  # a continuous bottleneck
    model_type: str = MODEL_TYPE
    format_version: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        if (self.bottleneck is None) == (self.posterior is None):
            raise ValueError("a model has either `bottleneck` or `posterior`")


def backbone_settings(family: str, settings: dict[str, Any], error: ConfigError) -> Any:
    readers = {name: known.settings for name, known in families().items() if known.settings}
    if family not in readers:
        raise error("family", family, f"fasttok trains {', '.join(readers)}")
    return readers[family](settings, error)


def backbone(config: TrainedConfig, error: ConfigError) -> Backbone:
    settings = backbone_settings(config.family, config.backbone, error)
    layers = families()[config.family].backbone
    assert layers
    return layers(settings)


def build(
    config: TrainedConfig,
    error: ConfigError,
    learning: dict[str, Any] | None = None,
    **options: Any,
) -> Codec:
    """With fresh weights. `learning` goes to the first branch, and `options` to `Codec`."""
    return build_around(backbone(config, error), config, error, learning, **options)


def build_around(
    b: Backbone,
    config: TrainedConfig,
    error: ConfigError,
    learning: dict[str, Any] | None = None,
    **options: Any,
) -> Codec:
    if config.posterior:
        if config.posterior.taps[1] < b.decoder_stride:
            remedy = f"this decoder needs at least {b.decoder_stride} out of the latents"
            raise error("taps", list(config.posterior.taps), remedy)
        posterior, frame_size = config.posterior.build(b), b.hop * b.frame_latents
        options["piece_frames"] = b.piece_frames(frame_size)
        return LatentCodec(
            b.encoder, posterior, _decoder(config, b), b.sample_rate, frame_size, **options
        )
    if b.decoder_stride != 1:
        raise error("backbone", config.backbone, "only continuous latents can feed this decoder")
    assert config.bottleneck
    bottleneck = _bottleneck(b, config.bottleneck.branches, error, learning or {})
    return assemble(replace(b, decoder=_decoder(config, b)), bottleneck, **options)


def _bottleneck(
    b: Backbone, branches: tuple[BranchConfig, ...], error: ConfigError, learning: dict[str, Any]
) -> SplitRVQ:
    if b.levels:
        if branches != (grid := BranchConfig((math.prod(b.levels),), len(b.levels)),):
            remedy = f"this family's FSQ needs sizes = {list(grid.sizes)}, dim = {grid.dim}"
            raise error("quantizer", msgspec.to_builtins(branches[0]), f"{remedy} and no more")
        return FSQBottleneck(FSQ(b.levels))
    first, *others = branches
    built = [first.build(b.dim, **learning), *(other.build(b.dim) for other in others)]
    return SplitRVQ({str(number): branch for number, branch in enumerate(built)})


def _decoder(config: TrainedConfig, b: Backbone) -> Chain:
    return Chain(OrderedDict(adapter=config.adapter.build(b.dim), backbone=b.decoder))


def save(codec: Codec, config: TrainedConfig, error: ConfigError, folder: Path) -> None:
    """Write what inference needs. Every setting is spelled out, so that no default can shift."""
    tensors: dict[str, torch.Tensor] = dict(codec.named_parameters())
    tensors |= {f"bottleneck.{name}.codebooks": q.codebooks for name, q in _branches(codec)}
    save_file(
        {name: x.detach().cpu().contiguous() for name, x in tensors.items()}, folder / WEIGHTS
    )
    settings = asdict(backbone_settings(config.family, config.backbone, error))
    text = msgspec.json.encode(msgspec.structs.replace(config, backbone=settings))
    (folder / CONFIG).write_bytes(msgspec.json.format(text) + b"\n")


def load(checkpoint: Checkpoint, codebooks: int | None, **options: Any) -> Codec:
    if (version := checkpoint.config.get("format_version")) != FORMAT_VERSION:
        remedy = f"this release reads version {FORMAT_VERSION}, so upgrade fasttok"
        raise checkpoint.config_error("format_version", version, remedy)
    try:
        config = msgspec.convert(checkpoint.config, TrainedConfig)
    except msgspec.ValidationError as error:
        raise FasttokError(f"{checkpoint.config_path}: {error}") from None
    with torch.device("meta"):
        codec = build(config, checkpoint.config_error, **options)
    if codebooks is not None and codebooks != codec.codebooks:
        raise FasttokError(
            f"codebooks is {codebooks!r}; this model was trained with {codec.codebooks}"
        )
    weights = {name: checkpoint.tensor(name, x.shape) for name, x in codec.named_parameters()}
    codec.load_state_dict(weights, strict=False, assign=True)
    for name, q in _branches(codec):
        q.set_codebooks(checkpoint.tensor(f"bottleneck.{name}.codebooks", q.codebooks.shape))
    return codec


def _branches(codec: Codec) -> list[tuple[str, Any]]:
    has_codebooks = type(codec.bottleneck) is SplitRVQ
    return list(codec.bottleneck.items()) if has_codebooks else []
