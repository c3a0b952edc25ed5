"""`fasttok.load`."""

import os
from pathlib import Path

import torch

from fasttok.codecs import model_files, trained
from fasttok.codecs.checkpoint import CONFIG, Checkpoint
from fasttok.codecs.codec import Codec
from fasttok.codecs.family import Family, families
from fasttok.engine import backends
from fasttok.errors import FasttokError


def load(
    model: str | os.PathLike[str] = "kyutai/mimi",
    codebooks: int | None = None,
    device: torch.device | str | None = None,
    backend: str | None = None,
    precision: str = "exact",
) -> Codec:
    """Load a codec, in evaluation mode, from a Hugging Face id, a folder or a file of weights.

    `codebooks` defaults to 8 for Mimi and to all for the others. `device` defaults to the CPU.
    `backend` is "native" or "torch"; by default it is the engine wherever that runs.
    """
    target = _usable_device("cpu" if device is None else device)
    backends.choose(backend, target, precision)
    with torch.inference_mode(False):  # inference tensors neither train nor record changes
        family, checkpoint = _open(model)
        assert family.load
        codec = family.load(checkpoint, codebooks, backend=backend, precision=precision)
        return codec.to(target).eval()


def _open(model: model_files.Model) -> tuple[Family, Checkpoint]:
    known = {name: family for name, family in families().items() if family.load}
    known[trained.MODEL_TYPE] = Family(trained.MODEL_TYPE, trained.load)
    if (file := Path(model).expanduser()).is_file():
        if file.suffix == ".safetensors":
            return _by_config(Checkpoint(file.parent, file.name), known)
        return _by_tensors(Checkpoint(file.parent, file.name), known)

    names = [name for family in known.values() for name in family.files]
    for download in (False, True):  # first what is at hand, which needs no network
        config = model_files.find(model, CONFIG, download) and Checkpoint(model)
        if config and "model_type" in config.config:
            return _by_config(config, known)
        for name in names:
            if model_files.find(model, name, download):
                return _by_tensors(Checkpoint(model, name), known)
    raise FasttokError(
        f"{model_files.describe(model)} has no {CONFIG} with a model_type, and none of "
        f"{', '.join(names)}; for weights under another name, give the path of their file"
    )


def _by_config(checkpoint: Checkpoint, known: dict[str, Family]) -> tuple[Family, Checkpoint]:
    name = checkpoint.config.get("model_type")
    types = [name for name, family in known.items() if not family.marker]
    if name not in types:
        raise checkpoint.config_error("model_type", name, f"fasttok loads {', '.join(types)}")
    return known[str(name)], checkpoint


def _by_tensors(checkpoint: Checkpoint, known: dict[str, Family]) -> tuple[Family, Checkpoint]:
    for family in known.values():
        if family.marker and any(f".{x}".endswith(f".{family.marker}") for x in checkpoint.names):
            return family, checkpoint
    names = " or ".join(name for name, family in known.items() if family.marker)
    raise FasttokError(f"{checkpoint.weights_path} does not hold the tensors of {names}")


def _usable_device(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise FasttokError(f"cannot use the device {str(device)!r}: {cause}") from None
