"""The record of what made an output's tokens. A run that would make other tokens is refused."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from fasttok.corpus import storage
from fasttok.corpus.output.folder import Folder
from fasttok.corpus.output.shards import open_shard
from fasttok.corpus.work import STATE
from fasttok.errors import FasttokError

RECORD = f"{STATE}/record.json"
FORMAT = 2  # which added latents; codes are still written as 1, which every release reads
# What decoding depends on.
MODEL_KEYS = ("weights", "sample_rate", "frame_size", "piece_frames", "codebooks", "latents")
_NOTES = ("model", "input", "decoder")  # they may change between runs

Record = dict[str, Any]


def new(model: object, source: str, description: Mapping[str, Any]) -> Record:
    name = model if isinstance(model, str) else None
    return {
        "format": 2 if "latents" in description else 1,
        "model": name,
        "input": storage.without_secrets(source),
        **description,
    }


def read(folder: Folder) -> Record | None:
    """From its own file, or else from a shard: each holds a copy."""
    text = folder.read(RECORD)
    if text is None and (shards := folder.shards()):
        text = (open_shard(folder, shards[0]).metadata.metadata or {}).get(b"fasttok")
    if text is None:
        return None
    try:
        record: Record = json.loads(text)
        is_newer = record["format"] > FORMAT
    except (ValueError, KeyError, TypeError) as error:
        raise FasttokError(f"{folder.location}/{RECORD} is damaged; delete it") from error
    if is_newer:
        raise FasttokError(f"{folder.location} is in format {record['format']}; update fasttok")
    return record


def check_folder(folder: Folder, source: str) -> None:
    """Refuse a folder that holds anything but tokens of `source`."""
    if storage.exists(folder.location) and not storage.info(folder.location).is_folder:
        raise FasttokError(f"{folder.location} is a file; choose another output")
    record = read(folder)
    if record is None and set(folder.names()) - {STATE} and read(folder) is None:
        raise FasttokError(f"{folder.location} holds other files; choose another output")
    if record and _is_elsewhere(record["input"], source) and folder.shards():
        raise FasttokError(
            f"{folder.location} holds the tokens of {record['input']}; choose another output"
        )


def _is_elsewhere(old: str, new: str) -> bool:
    """An input that is gone from its old place has only moved."""
    if storage.is_url(old):
        return old != storage.without_secrets(
            new
        )  # not looked up: a record must not make us contact an address
    return os.path.exists(old) and (storage.is_url(new) or not os.path.samefile(old, new))


def agree(folder: Folder, record: Record, alone: bool) -> None:
    """Make `record` the output's, unless that has, or is getting, tokens made differently."""
    old = read(folder)
    if old and (not alone or folder.shards()):
        require_equal(folder, old, record, binding_keys(record))
        decoders = sorted({*old["decoder"].split(", "), record["decoder"]})
        record = record | {"model": record["model"] or old["model"], "decoder": ", ".join(decoders)}
    if alone and folder.read_json(RECORD) != record:
        folder.write(RECORD, json.dumps(record, indent=2).encode())


def binding_keys(record: Record) -> list[str]:
    return [key for key in record if key not in _NOTES]


def require_equal(
    folder: Folder, old: Mapping[str, Any], new: Mapping[str, Any], keys: Iterable[str]
) -> None:
    changed = [key for key in keys if old.get(key) != new.get(key)]
    if changed:
        parts = (
            f"{key} {_brief(old.get(key))} there, {_brief(new.get(key))} here" for key in changed
        )
        raise FasttokError(f"{folder.location} was made with other settings: {'; '.join(parts)}")


def _brief(value: Any) -> str:
    if isinstance(value, list):
        return f"{len(value)} of size {'/'.join(sorted({str(book['size']) for book in value}))}"
    if isinstance(value, dict):
        return f"{value['kind']} of {value['dim']} values"
    return str(value)[:23]
