"""The speech models inside some codecs, built by transformers from checked settings.

Only these settings reach transformers: others of its keys can make it fetch and run code.
"""

import math
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from fasttok.codecs.checkpoint import Checkpoint, ConfigError, weighted_layers
from fasttok.codecs.family import MAX_LAYERS, MAX_REACH, Positive, Size, Taps, require_values
from fasttok.errors import require_modules
from fasttok.nn.speech_models import BANDS, HOP, WINDOW, FilterBankModel, LayerMean, SpeechModel

KEY = "semantic_model_config"

Activation = Literal["gelu", "gelu_new", "relu", "silu", "swish"]
Depth = Annotated[int, Meta(ge=1, le=MAX_LAYERS)]
Reach = Annotated[int, Meta(ge=1, le=MAX_REACH)]

_FIXED = {
    "add_adapter": False,
    "adapter_attn_dim": None,
    "conv_pos_batch_norm": False,
    "feature_projection_input_dim": 2 * BANDS,
    "position_embeddings_type": "relative_key",
    "use_intermediate_ffn_before_adapter": False,
}


@dataclass(frozen=True)
class WaveTeacher:
    """Named as in config.json. The defaults are HuBERT base's."""

    model_type: Literal["hubert", "wavlm", "wav2vec2"] = "hubert"
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Depth = 12
    num_attention_heads: Size = 12
    hidden_act: Activation = "gelu"
    layer_norm_eps: Positive = 1e-5
    do_stable_layer_norm: bool = False
    feat_proj_layer_norm: bool = True
    feat_extract_norm: Literal["group", "layer"] = "group"
    feat_extract_activation: Activation = "gelu"
    conv_dim: Annotated[tuple[Size, ...], Meta(max_length=16)] = (512,) * 7
    conv_stride: tuple[Size, ...] = (5, 2, 2, 2, 2, 2, 2)
    conv_kernel: tuple[Size, ...] = (10, 3, 3, 3, 3, 2, 2)
    conv_bias: bool = False
    num_conv_pos_embeddings: Reach = 128
    num_conv_pos_embedding_groups: Size = 16
    num_buckets: Reach = 320  # WavLM's
    max_bucket_distance: Reach = 800

    def __post_init__(self) -> None:
        _require_divisor(self, "num_attention_heads")
        _require_divisor(self, "num_conv_pos_embedding_groups")
        strides, taps = self.conv_stride, self.conv_kernel
        if not len(self.conv_dim) == len(strides) == len(taps):
            raise ValueError("conv_dim, conv_stride and conv_kernel must have one length")
        window = 1 + sum((size - 1) * math.prod(strides[:i]) for i, size in enumerate(taps))
        if math.prod(strides) != HOP or window != WINDOW:
            raise ValueError(f"its convs must see {WINDOW} samples, every {HOP}")

    def build(self) -> SpeechModel:
        return LayerMean(_model(self))


@dataclass(frozen=True)
class FilterBankTeacher:
    """Named as in config.json. The defaults are those of w2v-BERT 2.0's first 16 layers."""

    model_type: Literal["wav2vec2-bert"] = "wav2vec2-bert"
    hidden_size: Size = 1024
    intermediate_size: Size = 4096
    num_hidden_layers: Depth = 16
    num_attention_heads: Size = 16
    hidden_act: Activation = "swish"
    layer_norm_eps: Positive = 1e-5
    left_max_position_embeddings: Reach = 64
    right_max_position_embeddings: Reach = 8
    conv_depthwise_kernel_size: Taps = 31

    def __post_init__(self) -> None:
        _require_divisor(self, "num_attention_heads")
        if self.conv_depthwise_kernel_size % 2 == 0:
            raise ValueError("conv_depthwise_kernel_size must be odd")

    def build(self) -> SpeechModel:
        return FilterBankModel(_model(self))


def check_options(config: dict[str, Any], error: ConfigError) -> None:
    """`config` is the codec's."""
    if isinstance(teacher := config.get(KEY), dict):
        require_values(teacher, _FIXED, lambda key, *rest: error(f"{KEY}.{key}", *rest))


def fill(checkpoint: Checkpoint, teacher: SpeechModel, prefix: str) -> None:
    names = (f"{prefix}.{name}" for name, _ in weighted_layers(teacher.model))
    checkpoint.fill(teacher.model, names)


def _require_divisor(settings: Any, key: str) -> None:
    if settings.hidden_size % getattr(settings, key):
        raise ValueError(f"hidden_size must be a multiple of {key}")


def _model(settings: WaveTeacher | FilterBankTeacher) -> Any:
    require_modules("A codec with a speech model inside", "teachers", ["transformers"])
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model(**asdict(settings), mask_time_prob=0.0)
    return AutoModel.from_config(config)
