"""Reads named tensors from a safetensors file or from one of `torch.save`, and runs no code."""

import pickle
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fasttok.errors import FasttokError

MAX_NESTING = 3  # of dicts around a tensor


def open_tensors(path: Path) -> tuple[Collection[str], Callable[[str], Tensor]]:
    """The names, and a function that gives the tensor of each."""
    if path.suffix != ".safetensors":
        tensors = _flattened(_unpickled(path), MAX_NESTING)
        return tensors, tensors.__getitem__
    try:
        file = safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise FasttokError(f"cannot read {path}: {error}") from None
    return set(file.keys()), file.get_tensor


def _unpickled(path: Path) -> object:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        code = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and code:
            raise FasttokError(
                f"{path} holds pickled code ({code[1]}), which fasttok never runs; "
                "save its state dict alone"
            ) from None
        cause = str(error) if isinstance(error, OSError) and error.filename else None
        cause = cause or "it is cut short, or is not a file of torch.save"
        raise FasttokError(f"cannot read {path}: {cause}") from None


def _flattened(table: object, depth: int) -> dict[str, Tensor]:
    """The keys of nested dicts join with dots. All else is left out."""
    tensors = {}
    for key, value in table.items() if depth and isinstance(table, Mapping) else ():
        if isinstance(value, Tensor):
            tensors[str(key)] = value
        tensors |= {f"{key}.{name}": x for name, x in _flattened(value, depth - 1).items()}
    return tensors
