"""SphereVAE's backbone: Mimi's, less the resamplers around its quantizer."""

from dataclasses import asdict, dataclass
from typing import Any

from fasttok.codecs import mimi
from fasttok.codecs.checkpoint import ConfigError
from fasttok.codecs.codec import Backbone


@dataclass(frozen=True)
class SphereConfig(mimi.MimiConfig):
    upsample: bool = False  # keep Mimi's upsampler, as its pretrained decoder needs

    @classmethod
    def of(cls, config: dict[str, Any], error: ConfigError) -> "SphereConfig":
        if type(upsample := config.get("upsample", False)) is not bool:
            raise error("upsample", upsample, "it must be true or false")
        return cls(**asdict(mimi.MimiConfig.of(config, error)), upsample=upsample)


def backbone(config: SphereConfig) -> Backbone:
    b = mimi.backbone(config)
    del b.encoder.downsample
    if not config.upsample:
        del b.decoder.upsample
    return Backbone(b.encoder, b.decoder, b.dim, b.sample_rate, b.hop // 2, 1 + config.upsample)
