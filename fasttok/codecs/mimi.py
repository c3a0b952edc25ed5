"""Kyutai's Mimi, from a checkpoint in the layout that it is published in."""

import math
import re
from collections import OrderedDict
from dataclasses import dataclass, fields
from typing import Any

import torch

from fasttok.codecs.checkpoint import Checkpoint, ConfigError
from fasttok.codecs.codec import Backbone, Codec
from fasttok.codecs.family import (
    MAX_LAYERS,
    MAX_REACH,
    MAX_SIZE,
    Family,
    chosen_codebooks,
    require_values,
)
from fasttok.nn.conv import CausalConv, CausalUpsample, SEANet
from fasttok.nn.soft_rvq import SoftRVQ
from fasttok.nn.split_rvq import SplitRVQ
from fasttok.nn.streaming import Chain
from fasttok.nn.transformer import transformer

DEFAULT_CODEBOOKS = 8

# Options of the published format that Mimi does not use, with the values that it has.
_FIXED = {
    "attention_bias": False,
    "audio_channels": 1,
    "hidden_act": "gelu",
    "pad_mode": "constant",
    "rope_type": "default",
    "trim_right_ratio": 1.0,
    "use_causal_conv": True,
    "use_conv_shortcut": False,
}

# Our parameter names -> the published ones, applied in order.
_RENAMES = [
    (r"convs\.(\d+)\.(\d+)\.", r"layers.\1.block.\2.conv."),
    (r"convs\.(\d+)\.", r"layers.\1.conv."),
    (r"^\w+\.(downsample|upsample)\.", r"\1.conv."),
    (r"\.transformer\.", "_transformer.layers."),
    (r"attention\.norm", "input_layernorm"),
    (r"attention\.(?:attend\.)?([qkvo])\w+", r"self_attn.\1_proj"),
    (r"attention\.gain", "self_attn_layer_scale"),
    (r"mlp\.norm", "post_attention_layernorm"),
    (r"mlp\.up", "mlp.fc1"),
    (r"mlp\.down", "mlp.fc2"),
    (r"mlp\.gain", "mlp_layer_scale"),
    (r"^bottleneck\.(\w+)\.project_(in|out)", r"quantizer.\1_residual_vector_quantizer.\2put_proj"),
]


@dataclass(frozen=True)
class MimiConfig:
    """Named as in config.json. The defaults are the published model's."""

    sampling_rate: int = 24_000
    num_filters: int = 64
    upsampling_ratios: tuple[int, ...] = (8, 6, 5, 4)
    kernel_size: int = 7
    last_kernel_size: int = 3
    residual_kernel_size: int = 3
    num_residual_layers: int = 1
    dilation_growth_rate: int = 2
    compress: int = 2
    hidden_size: int = 512
    intermediate_size: int = 2048
    num_hidden_layers: int = 8
    num_attention_heads: int = 8
    head_dim: int | None = None
    sliding_window: int = 250
    rope_theta: float = 10_000.0
    norm_eps: float = 1e-5
    codebook_size: int = 2048
    vector_quantization_hidden_dimension: int = 256
    num_quantizers: int = 32
    num_semantic_quantizers: int = 1

    @classmethod
    def of(cls, config: dict[str, Any], error: ConfigError) -> "MimiConfig":
        rope = config.get("rope_parameters")
        config = config | (rope if isinstance(rope, dict) else {})
        require_values(config, _FIXED, error)
        values = {f.name: config[f.name] for f in fields(cls) if f.name in config}
        for key, value in values.items():
            if (key, value) != ("head_dim", None) and (wanted := _unmet_requirement(key, value)):
                raise error(key, value, f"it must be {wanted}")
        values["upsampling_ratios"] = tuple(values.get("upsampling_ratios", cls.upsampling_ratios))
        c = cls(**values)
        if (head_dim := c.head_dim or c.hidden_size // c.num_attention_heads) % 2:
            raise error("head_dim", head_dim, "rotary positions need it even")
        if c.dilation_growth_rate ** (c.num_residual_layers - 1) > MAX_REACH:
            raise error(
                "dilation_growth_rate", c.dilation_growth_rate, f"dilations stop at {MAX_REACH}"
            )
        return c


def _unmet_requirement(key: str, value: Any) -> str | None:
    if key == "upsampling_ratios":
        good = isinstance(value, list | tuple) and all(type(n) is int and n > 0 for n in value)
        good = good and len(value) <= 16 and math.prod(value) <= MAX_SIZE
        return None if good else f"a list of up to 16 strides whose product is at most {MAX_SIZE}"
    if key in ("rope_theta", "norm_eps"):
        return None if type(value) in (int, float) and value > 0 else "a positive number"
    limit = MAX_LAYERS if key.endswith(("_layers", "_quantizers")) else MAX_SIZE
    limit = MAX_REACH if key == "sliding_window" else limit
    return None if type(value) is int and 0 < value <= limit else f"an integer from 1 to {limit}"


def build(config: MimiConfig, codebooks: int | None = None, **options: Any) -> Codec:
    """Mimi with fresh weights. `options` are `Codec`'s."""
    c = config
    if codebooks is None:
        codebooks = min(DEFAULT_CODEBOOKS, c.num_quantizers)
    codebooks = chosen_codebooks(codebooks, c.num_quantizers)

    def branch(count: int) -> SoftRVQ:
        quantizer = SoftRVQ(
            dim=c.hidden_size,
            codebook_dim=c.vector_quantization_hidden_dimension,
            num_quantizers=count,
            codebook_size=c.codebook_size,
        )
        for projection in (quantizer.project_in, quantizer.project_out):
            projection.register_parameter("bias", None)
        return quantizer

    semantic = min(codebooks, c.num_semantic_quantizers)
    counts = {"semantic": semantic, "acoustic": codebooks - semantic}
    bottleneck = SplitRVQ({name: branch(count) for name, count in counts.items() if count})
    b = backbone(c)
    return Codec(b.encoder, bottleneck, b.decoder, b.sample_rate, b.hop, **options)


def backbone(config: MimiConfig) -> Backbone:
    c, dim = config, config.hidden_size

    def attention_stack() -> Chain:
        return transformer(
            dim,
            c.num_hidden_layers,
            c.num_attention_heads,
            c.intermediate_size,
            c.sliding_window,
            head_dim=c.head_dim,
            rope_base=c.rope_theta,
            epsilon=c.norm_eps,
        )

    seanet = SEANet(
        dim,
        c.num_filters,
        c.upsampling_ratios[::-1],
        c.kernel_size,
        c.residual_kernel_size,
        c.last_kernel_size,
        tuple(c.dilation_growth_rate**i for i in range(c.num_residual_layers)),
        c.compress,
    )
    encoder = OrderedDict[str, torch.nn.Module](
        convs=seanet.encoder(),
        transformer=attention_stack(),
        downsample=CausalConv(dim, dim, 4, stride=2, bias=False, replicate=True),
    )
    decoder = OrderedDict[str, torch.nn.Module](
        upsample=CausalUpsample(dim, dim, stride=2, groups=dim, bias=False),
        transformer=attention_stack(),
        convs=seanet.decoder(),
    )
    hop = 2 * math.prod(c.upsampling_ratios)
    return Backbone(Chain(encoder), Chain(decoder), dim, c.sampling_rate, hop)


def load(checkpoint: Checkpoint, codebooks: int | None, **options: Any) -> Codec:
    config = MimiConfig.of(checkpoint.config, checkpoint.config_error)
    with torch.device("meta"):
        codec = build(config, codebooks, **options)

    weights = {}
    for name, parameter in codec.named_parameters():
        published = name
        for pattern, replacement in _RENAMES:
            published = re.sub(pattern, replacement, published)
        weights[name] = checkpoint.tensor(published, parameter.shape)
    codec.load_state_dict(weights, strict=False, assign=True)

    for name, (_, branch) in zip(codec.bottleneck, codec.bottleneck.columns(), strict=True):
        count, *shape = branch.codebooks.shape
        stems = [f"quantizer.{name}_residual_vector_quantizer.layers.{i}." for i in range(count)]
        sums = torch.stack([checkpoint.tensor(f"{s}codebook.embed_sum", shape) for s in stems])
        usage = torch.stack(
            [checkpoint.tensor(f"{s}codebook.cluster_usage", shape[:1]) for s in stems]
        )
        usage = usage.clamp(min=1e-5)
        branch.set_codebooks(sums.div_(usage[..., None]), usage)
    return codec


FAMILY = Family("mimi", load, MimiConfig.of, backbone)
