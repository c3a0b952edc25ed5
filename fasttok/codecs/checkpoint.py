"""A model's config.json and weights, and errors that name them. Reading them runs no code."""

import json
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor, nn

from fasttok.codecs.model_files import Model, locate
from fasttok.codecs.tensor_files import open_tensors
from fasttok.errors import FasttokError

CONFIG, WEIGHTS = "config.json", "model.safetensors"
# What old and new versions of torch add to a weight's name for its norms and its directions.
WEIGHT_NORMS = [
    ("weight_g", "weight_v"),
    ("parametrizations.weight.original0", "parametrizations.weight.original1"),
]

ConfigError = Callable[[str, object, str], FasttokError]  # from a key, its value and a remedy


class Checkpoint:
    """`weights` names a file in the folder or on the hub; config.json lies beside it.

    Each is opened on first use, so that the wrong kind of model is not downloaded.
    """

    def __init__(self, model: Model, weights: str = WEIGHTS) -> None:
        self._model, self._weights = model, weights
        self._read: set[str] = set()

    @cached_property
    def config_path(self) -> Path:
        return locate(self._model, str(PurePosixPath(self._weights).with_name(CONFIG)))

    @cached_property
    def weights_path(self) -> Path:
        return locate(self._model, self._weights)

    @cached_property
    def config(self) -> dict[str, Any]:
        path = self.config_path
        try:
            config = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise FasttokError(f"{path} is not readable JSON: {error}") from None
        if not isinstance(config, dict):
            raise FasttokError(f"{path} must hold a JSON object")
        return config

    @property
    def names(self) -> Collection[str]:
        """Of the tensors. In a file of `torch.save`, the keys of nested dicts join with dots."""
        return self._file[0]

    def config_error(self, key: str, value: object, remedy: str) -> FasttokError:
        return FasttokError(f"{self.config_path}: {key} is {value!r}; {remedy}")

    def stored(self, name: str) -> Tensor:
        """As float32, in the file's shape. A weight norm is folded into its weight."""
        names, read = self._file
        if name in names:
            self._read.add(name)
            return read(name).detach().float().contiguous()
        for suffixes in WEIGHT_NORMS:
            parts = [name.removesuffix("weight") + suffix for suffix in suffixes]
            if all(part in names for part in parts):
                return self._folded(name, *map(self.stored, parts))
        raise FasttokError(f"{self.weights_path} has no tensor {name}")

    def tensor(self, name: str, shape: Sequence[int]) -> Tensor:
        """The file's shape may add ones, as that of a 1 x 1 conv or of a channel's scale does."""
        tensor = self.stored(name)
        if tensor.shape not in (tuple(shape), (*shape, 1), (1, *shape, 1)):
            raise FasttokError(
                f"{self.weights_path}: {name} has shape {list(tensor.shape)}, "
                f"but the model's settings imply {list(shape)}"
            )
        if not tensor.sum().isfinite():  # or every frame would get code 0, and look like silence
            raise FasttokError(f"{self.weights_path}: {name} holds NaN or infinite values")
        return tensor.reshape(shape)

    def fill(self, module: nn.Module, layers: Iterable[str]) -> None:
        """Load `module`'s parameters. `layers` are the file's names for its layers that have any,
        in their order."""
        for (_, layer), stem in zip(weighted_layers(module), layers, strict=True):
            for name, old in list(layer.named_parameters(recurse=False)):
                new = self.tensor(f"{stem}.{name}", old.shape)
                setattr(layer, name, nn.Parameter(new, old.requires_grad))

    def refuse_unread(self, *prefixes: str, but: str | tuple[str, ...] = ()) -> None:
        """Settings for fewer layers than the file has would give wrong tokens without an error.

        Names that end with `but` are let through.
        """
        for name in sorted(set(self.names) - self._read):
            if name.startswith(prefixes) and not name.endswith(but):
                raise FasttokError(
                    f"{self.weights_path}: {name} has no place in a model of its settings"
                )

    @cached_property
    def _file(self) -> tuple[Collection[str], Callable[[str], Tensor]]:
        return open_tensors(self.weights_path)

    def _folded(self, name: str, norms: Tensor, directions: Tensor) -> Tensor:
        axes = [axis for axis, size in enumerate(norms.shape) if size == 1]
        if not axes or norms.shape != tuple(
            1 if axis in axes else size for axis, size in enumerate(directions.shape)
        ):
            raise FasttokError(f"{self.weights_path}: the norms of {name} do not fit its shape")
        # In float64, so that the weights, and so the tokens, do not depend on the processor.
        lengths = torch.linalg.vector_norm(directions, dim=axes, keepdim=True, dtype=torch.float64)
        return directions * (norms / lengths).float()


def weighted_layers(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """The layers that hold parameters themselves, after their names."""
    return [(name, x) for name, x in module.named_modules() if list(x.parameters(recurse=False))]
