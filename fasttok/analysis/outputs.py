"""The files that commands write. They replace an earlier result, and no other file."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any
from uuid import uuid4

from fasttok.corpus import storage
from fasttok.corpus.work import STATE
from fasttok.errors import FasttokError


def output_paths(
    out: storage.PathLike, suffixes: tuple[str, ...], kind: str, beside: tuple[str, ...] = ()
) -> list[Path]:
    """`out`, and its name with each suffix `beside`. Checked before the work, so none is lost.

    A file of this `kind` has fasttok_KIND near its start.
    """
    location = storage.absolute(out)
    first = Path(location)
    if storage.is_url(location) or first.suffix.lower() not in suffixes:
        raise FasttokError(f"--out is {out}; give a local file that ends in {suffixes[0]}")
    if (first.parent / STATE).exists():
        raise FasttokError(f"{first.parent} holds tokens, and must hold nothing else; change --out")
    paths = [first, *map(first.with_suffix, beside)]
    for path in paths:
        if path.exists() and not _is_replaceable(path, f"fasttok_{kind}".encode()):
            raise FasttokError(
                f"{path} exists and is not from `fasttok {kind}`; choose another --out"
            )
    first.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(first.parent, os.W_OK):
        raise FasttokError(f"cannot write to {first.parent}")
    return paths


def write_json(path: Path, result: Any) -> None:
    write_text(path, json.dumps(asdict(result), allow_nan=False, default=os.fspath))


def write_text(path: Path, text: str) -> None:
    draft = path.with_name(f".{uuid4().hex}.part")
    try:
        draft.write_text(text, "utf-8", "backslashreplace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _is_replaceable(path: Path, mark: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(256)
    return mark in start or not start
