"""A run's folder: the model, and the checkpoint that training resumes from."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from fasttok.codecs import trained
from fasttok.codecs.checkpoint import WEIGHTS
from fasttok.errors import FasttokError
from fasttok.train.files import DRAFT_PREFIX, drafts_for, replacing
from fasttok.train.objective import Objective, recipe_error
from fasttok.train.recipe import BaseRecipe, recipe_of
from fasttok.train.store import StoredClip

FORMAT_VERSION = 1
CHECKPOINT, CLIPS, LOCK, RECIPE = "checkpoint.safetensors", "clips.json", ".lock", "recipe.json"
# What a resumed run may change.
FREE_KEYS = {
    *("run.steps", "run.log_every", "run.validate_every", "run.checkpoint_every"),
    *("data.workers", "data.validation_batches"),
}


class Progress(msgspec.Struct):
    """The JSON part of a checkpoint."""

    recipe: dict[str, Any]
    data: str  # where the corpus was
    features: str  # which also names a pretrained model's weights
    step: int = 0
    skipped: int = 0  # steps in a row that were not finite
    scaler: dict[str, Any] = {}
    validations: list[dict[str, float | None]] = []
    format_version: int = FORMAT_VERSION


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Refuses a folder that another run is using, or in which something could be lost."""
        self.path.mkdir(parents=True, exist_ok=True)
        names = {file.name for file in self.path.iterdir()} - {LOCK}
        names = {name for name in names if not name.startswith(DRAFT_PREFIX)}
        if names and CHECKPOINT not in names and (RECIPE not in names or WEIGHTS in names):
            raise FasttokError(
                f"{self.path} is not empty and has no {CHECKPOINT} to resume; choose another folder"
            )
        try:
            lock = FileLock(self.path / LOCK).acquire(timeout=0)
        except Timeout:
            raise FasttokError(f"another run is training in {self.path}") from None
        with lock:
            for draft in self.path.glob(f"{DRAFT_PREFIX}*"):
                shutil.rmtree(draft)
            yield

    def progress(self, recipe: BaseRecipe, data: str, features: str) -> Progress:
        """Where the run stands, if it is the same run."""
        now = Progress(json.loads(msgspec.json.encode(recipe)), data, features)
        if not (path := self.path / CHECKPOINT).exists():
            return now
        try:
            with safe_open(path, "pt") as file:
                record = json.loads((file.metadata() or {})["progress"])
            if (version := record["format_version"]) != FORMAT_VERSION:
                raise ValueError(f"its format version is {version}, so upgrade fasttok")
            saved = msgspec.convert(record, Progress)
            # Through the schema, which fills in keys that an earlier release did not have.
            old = _flat(json.loads(msgspec.json.encode(recipe_of(saved.recipe))))
        except (SafetensorError, KeyError, ValueError, msgspec.ValidationError) as error:
            raise FasttokError(f"cannot resume from {path}: {error}") from None
        old |= {"the corpus": saved.data, "the model's input": saved.features}
        new = _flat(now.recipe) | {"the corpus": data, "the model's input": features}
        for key in sorted((old.keys() | new.keys()) - FREE_KEYS):
            if old.get(key) != new.get(key):
                raise FasttokError(
                    f"{self.path} holds another run: {key} was {old.get(key)} and is now "
                    f"{new.get(key)}; choose another folder, or resume it with its own {RECIPE}"
                )
        if saved.step > recipe.run.steps:
            raise FasttokError(f"{self.path} is at step {saved.step}, past {recipe.run.steps}")
        return msgspec.structs.replace(saved, recipe=now.recipe)

    def write_json(self, name: str, value: object) -> None:
        with replacing(self.path / name) as draft:
            draft.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")

    def clips(self) -> list[StoredClip]:
        try:
            return msgspec.json.decode((self.path / CLIPS).read_bytes(), type=list[StoredClip])
        except (OSError, msgspec.DecodeError) as error:
            raise FasttokError(f"cannot read {self.path / CLIPS}: {error}") from None

    def save(self, objective: Objective, optimizer: Any, progress: Progress) -> None:
        """The checkpoint, then the model. Neither is written if a value is not finite."""
        tensors = {f"objective.{name}": x for name, x in objective.state_dict().items()}
        for name, weight in objective.named_parameters():
            tensors |= {f"{k}.{name}": x for k, x in optimizer.state.get(weight, {}).items()}
        for name, tensor in tensors.items():
            if not tensor.isfinite().all():
                raise FasttokError(
                    f"at step {progress.step}, {name} is not finite; the last checkpoint is kept"
                )
        metadata = {"progress": msgspec.json.encode(progress).decode()}
        with replacing(self.path / CHECKPOINT) as draft:
            save_file({k: x.cpu().contiguous() for k, x in tensors.items()}, draft, metadata)
        self.export(objective, progress)

    def export(self, objective: Objective, progress: Progress) -> None:
        with drafts_for(self.path) as drafts:
            trained.save(objective.codec, objective.config, recipe_error, drafts)
        self.write_json("validation.json", progress.validations)

    def restore(self, objective: Objective, optimizer: torch.optim.Optimizer) -> None:
        parts: dict[str, dict[str, Tensor]] = {}
        for key, tensor in load_file(self.path / CHECKPOINT).items():
            kind, _, name = key.partition(".")
            parts.setdefault(kind, {})[name] = tensor
        objective.load_state_dict(parts.pop("objective"))
        for name, weight in objective.named_parameters():
            if state := {k: part[name] for k, part in parts.items() if name in part}:
                optimizer.state[weight] = {
                    k: x.to(weight.device, copy=True) for k, x in state.items()
                }


def _flat(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= (
            _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat
