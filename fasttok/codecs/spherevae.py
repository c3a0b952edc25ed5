"""SphereVAE: Mimi's backbone less the resamplers, and checkpoints in its authors' layout."""

import re
import reprlib
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fasttok.codecs import mimi
from fasttok.codecs.checkpoint import Checkpoint, ConfigError
from fasttok.codecs.codec import Backbone
from fasttok.codecs.family import Family, require_values
from fasttok.codecs.latent_codec import LatentCodec
from fasttok.errors import FasttokError
from fasttok.nn.posterior import SpherePosterior

MARKER, SETTINGS = "quant_proj.weight", "config.yaml"

# The authors' settings -> ours.
_KEYS = {
    "sample_rate": "sampling_rate",
    "seanet.dimension": "hidden_size",
    "seanet.n_filters": "num_filters",
    "seanet.n_residual_layers": "num_residual_layers",
    "seanet.ratios": "upsampling_ratios",
    "seanet.compress": "compress",
    "seanet.dilation_base": "dilation_growth_rate",
    "seanet.kernel_size": "kernel_size",
    "seanet.residual_kernel_size": "residual_kernel_size",
    "seanet.last_kernel_size": "last_kernel_size",
    "transformer.num_heads": "num_attention_heads",
    "transformer.num_layers": "num_hidden_layers",
    "transformer.dim_feedforward": "intermediate_size",
    "transformer.context": "sliding_window",
    "transformer.max_period": "rope_theta",
    "frame_latents": "frame_latents",
}
_FIXED = {
    "seanet.activation": "ELU",
    "seanet.causal": True,
    "seanet.channels": 1,
    "seanet.pad_mode": "constant",
    "seanet.true_skip": True,
    "transformer.causal": True,
    "transformer.gating": "none",
    "transformer.norm": "layer_norm",
    "transformer.positional_embedding": "rope",
}
# Our parameter names -> the authors', applied in order.
_RENAMES = [
    (r"convs\.(\d+)\.(\d+)\.", r"model.\1.block.\2.conv.conv."),
    (r"convs\.(\d+)\.", r"model.\1.conv.conv."),
    (r"\.transformer\.", "_transformer.transformer.layers."),
    (r"attention\.norm", "norm1"),
    (r"attention\.attend\.\w+\.", "self_attn.in_proj_"),
    (r"attention\.out", "self_attn.out_proj"),
    (r"attention\.gain", "layer_scale_1"),
    (r"mlp\.norm", "norm2"),
    (r"mlp\.up", "linear1"),
    (r"mlp\.down", "linear2"),
    (r"mlp\.gain", "layer_scale_2"),
    (r"bottleneck\.project_in", "quant_proj"),
    (r"bottleneck\.project_out", "post_quant_proj"),
]


@dataclass(frozen=True)
class SphereConfig(mimi.MimiConfig):
    upsample: bool = False  # keep Mimi's upsampler, as its pretrained decoder needs
    frame_latents: int = 2  # the engine saves multiplications over a frame's two rows

    @classmethod
    def of(cls, config: dict[str, Any], error: ConfigError) -> "SphereConfig":
        if type(upsample := config.get("upsample", False)) is not bool:
            raise error("upsample", upsample, "it must be true or false")
        latents = config.get("frame_latents", cls.frame_latents)
        if type(latents) is not int or latents not in (1 + upsample, 2):
            raise error("frame_latents", latents, "it must be 2, or 1 without the upsampler")
        backbone = asdict(mimi.MimiConfig.of(config, error))
        return cls(**backbone, upsample=upsample, frame_latents=latents)


def backbone(config: SphereConfig) -> Backbone:
    b = mimi.backbone(config)
    del b.encoder.downsample
    if not config.upsample:
        del b.decoder.upsample
    stride = 1 + config.upsample
    return replace(b, hop=b.hop // 2, decoder_stride=stride, frame_latents=config.frame_latents)


def load(checkpoint: Checkpoint, codebooks: int | None, **options: Any) -> LatentCodec:
    if codebooks is not None:
        raise FasttokError(f"codebooks is {codebooks!r}; SphereVAE gives continuous latents")
    config = _read_config(checkpoint)
    head = next(name for name in checkpoint.names if f".{name}".endswith(f".{MARKER}"))
    prefix, latent_dim = head.removesuffix(MARKER), len(checkpoint.stored(head)) - 1
    with torch.device("meta"):
        b = backbone(config)
        posterior = SpherePosterior(b.dim, latent_dim, frame_latents=b.frame_latents)
    frame_size = b.hop * b.frame_latents
    codec = LatentCodec(b.encoder, posterior, b.decoder, b.sample_rate, frame_size, **options)

    weights, unused = {}, {name for name in checkpoint.names if name.startswith(prefix)}
    for name, parameter in codec.named_parameters():
        theirs, layer = name, codec.get_submodule(name.rpartition(".")[0])
        for pattern, replacement in _RENAMES:
            theirs = re.sub(pattern, replacement, theirs)
        if isinstance(layer, torch.nn.ConvTranspose1d):
            theirs = theirs.replace("conv.conv", "convtr.convtr")
        if ".attend." in name:
            fused = checkpoint.tensor(prefix + theirs, (3 * b.dim, b.dim))
            weights[name] = _projection(fused, name.split(".")[-2], config.num_attention_heads)
        else:
            shape = parameter.shape
            is_linear = name.startswith("bottleneck.")
            weights[name] = checkpoint.tensor(prefix + theirs, shape[:2] if is_linear else shape)
            weights[name] = weights[name].reshape(shape)
        unused -= {prefix + theirs + suffix for suffix in ("", "_g", "_v")}
    if unused:  # such as more layers than the settings say
        raise FasttokError(
            f"{checkpoint.weights_path}: the model's settings have no place for {min(unused)}; "
            f"put the run's {SETTINGS} beside it"
        )
    codec.load_state_dict(weights, assign=True)
    return codec


def _projection(fused: Tensor, which: str, heads: int) -> Tensor:
    """The authors rotate adjacent pairs of a head's values, and we its two halves."""
    weight = fused.chunk(3)[["query", "key", "value"].index(which)]
    if which == "value":
        return weight.clone()
    return weight.unflatten(0, (heads, -1, 2)).transpose(1, 2).reshape(weight.shape).clone()


def _read_config(checkpoint: Checkpoint) -> SphereConfig:
    """From the file that their trainer leaves beside its checkpoints, or else the paper's."""
    import yaml

    class Loader(yaml.SafeLoader):
        """Their trainer tags each table with a class of its own, which is read as a plain one."""

    Loader.add_multi_constructor(
        "tag:yaml.org,2002:python/object:", lambda self, _, x: self.construct_mapping(x, deep=True)
    )
    if not (path := checkpoint.weights_path.with_name(SETTINGS)).exists():
        return SphereConfig()
    try:
        model = yaml.load(path.read_bytes(), Loader)["model"]
        tables = {name: model[name].items() for name in ("seanet", "transformer")}
    except (OSError, yaml.YAMLError, RecursionError) as cause:
        raise FasttokError(f"{path} is not readable YAML: {cause}") from None
    except (AttributeError, KeyError, TypeError):
        raise FasttokError(f"{path} must have model.seanet and model.transformer") from None
    found = model | {f"{name}.{key}": x for name, table in tables.items() for key, x in table}

    def error(key: str, value: object, remedy: str) -> FasttokError:
        key = next((theirs for theirs, ours in _KEYS.items() if ours == key), key)
        return FasttokError(f"{path}: model.{key} is {reprlib.repr(value)}; {remedy}")

    require_values(found, _FIXED, error)
    return SphereConfig.of({ours: found[key] for key, ours in _KEYS.items() if key in found}, error)


FAMILY = Family("spherevae", load, SphereConfig.of, backbone, marker=MARKER)
