"""Fast, reproducible speech tokens for language models."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fasttok import ops as ops
    from fasttok.codecs.codec import Codec as Codec
    from fasttok.codecs.latent_codec import LatentCodec as LatentCodec
    from fasttok.codecs.loading import load as load
    from fasttok.codecs.voxcpm import VoxCPMAutoencoder as VoxCPMAutoencoder
    from fasttok.codecs.wrapping import wrap as wrap
    from fasttok.corpus.audio import load_audio as load_audio
    from fasttok.corpus.dataset import TokenDataset as TokenDataset
    from fasttok.corpus.reader import open_tokens as open_tokens
    from fasttok.corpus.tokenize import tokenize_dir as tokenize_dir
    from fasttok.errors import FasttokError as FasttokError
    from fasttok.lm.dataset import SpeechDataset as SpeechDataset
    from fasttok.lm.export import export_tokens as export_tokens
    from fasttok.lm.model import SpeechLM as SpeechLM
    from fasttok.lm.vocabulary import Vocabulary as Vocabulary
    from fasttok.nn.ar_regularizer import ARRegularizer as ARRegularizer
    from fasttok.nn.fsq import FSQ as FSQ
    from fasttok.nn.power_spherical import HypersphericalUniform as HypersphericalUniform
    from fasttok.nn.power_spherical import PowerSpherical as PowerSpherical
    from fasttok.nn.soft_rvq import SoftRVQ as SoftRVQ

# Names are imported on first use, so that `fasttok --help` does not wait for torch.
_HOMES = {
    "ARRegularizer": "nn.ar_regularizer",
    "Codec": "codecs.codec",
    "FSQ": "nn.fsq",
    "FasttokError": "errors",
    "HypersphericalUniform": "nn.power_spherical",
    "LatentCodec": "codecs.latent_codec",
    "PowerSpherical": "nn.power_spherical",
    "SoftRVQ": "nn.soft_rvq",
    "SpeechDataset": "lm.dataset",
    "SpeechLM": "lm.model",
    "TokenDataset": "corpus.dataset",
    "Vocabulary": "lm.vocabulary",
    "VoxCPMAutoencoder": "codecs.voxcpm",
    "export_tokens": "lm.export",
    "load": "codecs.loading",
    "load_audio": "corpus.audio",
    "open_tokens": "corpus.reader",
    "tokenize_dir": "corpus.tokenize",
    "wrap": "codecs.wrapping",
}
__all__ = [*_HOMES, "ops"]


def __getattr__(name: str) -> object:
    if name == "ops":
        return import_module("fasttok.ops")
    if name not in _HOMES:
        raise AttributeError(f"module 'fasttok' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"fasttok.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
