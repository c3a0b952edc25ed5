"""`tokenize_dir`: list the audio, encode what the output lacks, write it."""

import os
import posixpath
import re
import warnings
from contextlib import closing
from itertools import chain
from typing import TYPE_CHECKING

from fasttok.corpus import storage
from fasttok.corpus.backlog import encode_all
from fasttok.corpus.encoder import Settings
from fasttok.corpus.output import record as records
from fasttok.corpus.output.folder import Folder
from fasttok.corpus.output.session import writing
from fasttok.corpus.plan import plan
from fasttok.corpus.progress import Progress
from fasttok.corpus.reader import Corpus
from fasttok.corpus.scale.devices import start_encoder
from fasttok.corpus.share import Share, job_share
from fasttok.corpus.sources import list_units, unused_manifest
from fasttok.errors import FasttokError

if TYPE_CHECKING:
    import torch

    from fasttok.codecs.codec import Codec


class UnreadableAudioWarning(UserWarning):
    """Some clips have no tokens. `Corpus.errors` gives the reasons."""


def tokenize_dir(
    path: storage.PathLike,
    batch: int = 512,
    *,
    out: storage.PathLike | None = None,
    model: "storage.PathLike | Codec" = "kyutai/mimi",
    codebooks: int | None = None,
    device: "str | torch.device | None" = None,
    backend: str | None = None,
    precision: str = "exact",
    split_channels: bool = False,
    decoders: int | None = None,
    share: tuple[int, int] | None = None,
    ray: bool | str = False,
    progress: bool = True,
) -> Corpus:
    """Tokenize a folder, an archive or a manifest into Parquet shards. Run it again to resume.

    Args:
        path: The corpus, as a path or an fsspec URL.
        batch: The most clips in a step of the model. The tokens do not depend on it.
        out: Defaults to `<path's name>.tokens` in the working directory.
        model: A Hugging Face id, a folder, a file of weights, or a Codec with its own settings.
        codebooks, backend, precision: As for `fasttok.load`.
        device: Defaults to every GPU that this process may use, or else the CPU.
        split_channels: A row for each channel, in place of one for their mean.
        decoders: Audio decoding processes for each model. The default suits the device.
        share: This process's (rank, number of ranks). Defaults to what torchrun or Slurm says.
        ray: Run on a Ray cluster: its address, or True for the one that `ray.init()` finds.
        progress: Whether to report on standard error.
    """
    for name, value in {"batch": batch, "decoders": decoders}.items():
        if value is not None and (not isinstance(value, int) or value < 1):
            raise FasttokError(f"{name} is {value!r}; it must be a whole number, 1 or more")
    mine = Share.checked(*share) if share else job_share()
    source = storage.absolute(path)
    units = list_units(source, mine)
    first = next(units, None)
    if first is None and next(list_units(source, Share()), None) is None:
        raise FasttokError(f"{source}: found no audio")
    folder = Folder(default_output(source) if out is None else out)
    if isinstance(model, str | os.PathLike):
        model = os.path.abspath(model) if os.path.exists(model) else os.fspath(model)
    settings = Settings(model, codebooks, backend, precision, batch, split_channels, decoders)

    try:
        records.check_folder(folder, source)
        with closing(start_encoder(settings, device, ray)) as encoder:
            record = records.new(model, source, encoder.describe())
            with writing(folder, record, mine) as (writer, done), Progress(progress, mine) as bar:
                if manifest := unused_manifest(source):
                    bar.note(f"To keep its transcripts, give {manifest} in place of the folder.")
                bar.count(list_units(source, mine), done)
                tasks = plan(chain(filter(None, [first]), units), done)
                encode_all(encoder, tasks, writer.add, bar.add)
    except OSError as error:
        raise FasttokError(
            f"{error.filename or folder.location}: {storage.reason(error)}; "
            "finished shards are kept, and the same command resumes"
        ) from error

    corpus = Corpus(folder.location)
    if bar.failures and (example := next(iter(corpus.errors.items()), None)):
        message = f"{bar.failures:,} could not be tokenized, such as {': '.join(example)}"
        warnings.warn(f"{message}; see the result's `errors`", UnreadableAudioWarning, stacklevel=2)
    return corpus


def default_output(source: str) -> str:
    name = posixpath.basename(source)
    if not storage.info(source).is_folder:
        name = re.sub(r"(?i)\.\w+(\.gz)?$", "", name)
    return f"{name}.tokens"
