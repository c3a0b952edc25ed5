"""Reads a recipe from TOML: its bases, then overlays, then KEY=VALUE overrides."""

import json
import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from fasttok.errors import FasttokError
from fasttok.train.recipe import BaseRecipe, recipe_of

RECIPES = Path(__file__).parent / "recipes"
OVERLAYS = RECIPES / "overlays"

Name = str | os.PathLike[str]


def read_recipe(
    name: Name, overlays: Sequence[Name] = (), overrides: Sequence[str] = ()
) -> BaseRecipe:
    """A name is one that ships with fasttok, or the path of a TOML file or a run's recipe.json."""
    layers = _with_bases(_find(name, RECIPES, Path()))
    layers += [_read(_find(overlay, OVERLAYS, Path())) for overlay in overlays]
    layers += [_override(text) for text in overrides]
    merged: dict[str, Any] = {}
    for layer in layers:
        merged = _merged(merged, layer)
    try:
        return recipe_of(merged)
    except msgspec.ValidationError as error:
        sources = ", ".join([str(name), *map(str, overlays), *overrides])
        cause = str(error).replace("Object contains unknown field", "unknown key")
        raise FasttokError(f"the recipe ({sources}): {cause.replace('`$.', '`')}") from None


def _find(name: Name, shipped: Path, folder: Path) -> Path:
    known = {file.stem: file for file in sorted(shipped.glob("*.toml"))}
    if name in known:
        return known[str(name)]
    if not (path := folder / Path(name).expanduser()).is_file():
        raise FasttokError(f"{path} is neither a TOML file nor one of {', '.join(known)}")
    return path


def _read(path: Path) -> dict[str, Any]:
    is_json = path.suffix.lower() == ".json"
    kind, parse = ("JSON", json.loads) if is_json else ("TOML", tomllib.loads)
    try:
        return msgspec.convert(parse(path.read_text("utf-8-sig")), dict[str, Any])
    except (ValueError, msgspec.ValidationError) as error:
        raise FasttokError(f"{path} is not {kind} in UTF-8: {error}") from None


def _with_bases(path: Path, below: tuple[Path, ...] = ()) -> list[dict[str, Any]]:
    if path.resolve() in below:
        raise FasttokError(f"{path} is its own base")
    table = _read(path)
    if "base" not in table:
        return [table]
    base = _find(str(table.pop("base")), RECIPES, path.parent)
    return [*_with_bases(base, (*below, path.resolve())), table]


def _override(text: str) -> dict[str, Any]:
    if not (match := re.fullmatch(r"\s*(\w+(?:\.\w+)*)\s*=(.+)", text)):
        raise FasttokError(f"the override {text!r} must look like weights.ar=0.5")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:  # a shell has taken the quotes from a string
        value: Any = match[2].strip()
        for key in reversed(match[1].split(".")):
            value = {key: value}
        return value


def _merged(base: Any, change: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(change, dict)):
        return change
    return base | {key: _merged(base.get(key), value) for key, value in change.items()}
