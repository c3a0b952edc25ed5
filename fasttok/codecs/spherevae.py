"""SphereVAE's backbone: Mimi's, less the resamplers around its quantizer."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from fasttok.codecs import mimi
from fasttok.codecs.checkpoint import ConfigError
from fasttok.codecs.codec import Backbone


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
    return replace(
        b, hop=b.hop // 2, decoder_stride=1 + config.upsample, frame_latents=config.frame_latents
    )
