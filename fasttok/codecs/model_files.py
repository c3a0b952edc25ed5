"""Finds a model's files in a folder or on Hugging Face."""

import os
from contextlib import suppress
from pathlib import Path

from fasttok.errors import FasttokError

Model = str | os.PathLike[str]


def locate(model: Model, name: str) -> Path:
    if path := find(model, name, download=True):
        return path
    raise FasttokError(f"{describe(model)} has no {name}")


def describe(model: Model) -> str:
    folder = Path(model).expanduser()
    return f"the model folder {folder}" if folder.is_dir() else f"{model!r} on Hugging Face"


def find(model: Model, name: str, download: bool) -> Path | None:
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    if not isinstance(model, str) or folder.is_absolute() or model.startswith("."):
        raise FasttokError(f"the model {folder} is not a folder or a file")
    return _from_hub(model, name, download)


def _from_hub(model: str, name: str, download: bool) -> Path | None:
    """A cached copy is used as it is, so a run needs no network and its weights never shift."""
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        if isinstance(cached := try_to_load_from_cache(model, name), str):
            return Path(cached)
        if not download:
            return None
        from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

        # Without a network this fails at once, where the download would retry for half a minute.
        with suppress(errors.HfHubHTTPError):
            get_hf_file_metadata(hf_hub_url(model, name))
        return Path(hf_hub_download(model, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except (errors.HFValidationError, errors.RepositoryNotFoundError):
        raise FasttokError(
            f"unknown model {model!r}: it is neither a folder nor a model that you can read on "
            "Hugging Face, such as 'kyutai/mimi'"
        ) from None
    except Exception as error:  # the hub's HTTP library has errors of its own
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise FasttokError(
            f"cannot download the model {model!r} from Hugging Face, and it is neither cached nor "
            f"a folder ({cause}); check the name and the network, or pass a folder that holds "
            "its files"
        ) from None
