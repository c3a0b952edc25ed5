"""The models that `fasttok train` writes: a family's backbone around a bottleneck of our own.

Every release must load every format version. The parameter names are part of the format.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import torch
from msgspec import Meta
from safetensors.torch import save_file

from fasttok.codecs import mimi, spherevae
from fasttok.codecs.checkpoint import CONFIG, WEIGHTS, Checkpoint, ConfigError
from fasttok.codecs.codec import Backbone, Codec
from fasttok.codecs.latent_codec import LatentCodec
from fasttok.errors import FasttokError
from fasttok.nn.adapter import adapter
from fasttok.nn.posterior import POSTERIORS, Posterior
from fasttok.nn.split_rvq import AdaptedRVQ, SplitRVQ
from fasttok.nn.streaming import Chain

MODEL_TYPE, FORMAT_VERSION = "fasttok", 1
MAX_WINDOW = 16

Size = Annotated[int, Meta(ge=1, le=mimi.MAX_SIZE)]
Layers = Annotated[int, Meta(ge=0, le=mimi.MAX_LAYERS)]
Sizes = Annotated[tuple[Size, ...], Meta(min_length=1, max_length=mimi.MAX_LAYERS)]
Taps = Annotated[int, Meta(ge=1, le=64)]
Windows = tuple[Annotated[int, Meta(ge=1, le=MAX_WINDOW)], ...]

# For each family: its settings, checked and complete, as a dataclass; and the layers they describe.
BACKBONES: dict[str, tuple[Callable[[dict[str, Any], ConfigError], Any], Callable[..., Backbone]]]
BACKBONES = {
    "mimi": (mimi.MimiConfig.of, mimi.backbone),
    "spherevae": (spherevae.SphereConfig.of, spherevae.backbone),
}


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
    kind: Literal["rvq"]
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
    if family not in BACKBONES:
        raise error("family", family, f"fasttok trains {', '.join(BACKBONES)}")
    return BACKBONES[family][0](settings, error)


def build(
    config: TrainedConfig,
    error: ConfigError,
    learning: dict[str, Any] | None = None,
    **options: Any,
) -> Codec:
    """With fresh weights. `learning` goes to the first branch, and `options` to `Codec`."""
    settings = backbone_settings(config.family, config.backbone, error)
    b = BACKBONES[config.family][1](settings)
    if config.posterior:
        if config.posterior.taps[1] < b.decoder_stride:
            remedy = f"this decoder needs at least {b.decoder_stride} out of the latents"
            raise error("taps", list(config.posterior.taps), remedy)
        posterior, frame_size = config.posterior.build(b), b.hop * b.frame_latents
        return LatentCodec(
            b.encoder, posterior, _decoder(config, b), b.sample_rate, frame_size, **options
        )
    if b.decoder_stride != 1:
        raise error("backbone", config.backbone, "only continuous latents can feed this decoder")
    assert config.bottleneck
    first, *others = config.bottleneck.branches
    branches = [first.build(b.dim, **learning or {}), *(other.build(b.dim) for other in others)]
    bottleneck = SplitRVQ({str(number): branch for number, branch in enumerate(branches)})
    frame_size = b.hop * bottleneck.frame_steps
    return Codec(b.encoder, bottleneck, _decoder(config, b), b.sample_rate, frame_size, **options)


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
    return [] if isinstance(codec, LatentCodec) else list(codec.bottleneck.items())
