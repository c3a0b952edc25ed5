"""The commands that make, decode and check token shards."""

import warnings
from typing import Annotated

import typer

from fasttok.cli.common import Device, Model, Tokens, list_problems, say
from fasttok.errors import FasttokError


def tokenize(
    path: Annotated[
        str,
        typer.Argument(
            metavar="PATH",
            help="A folder, audio file, tar, Parquet file, JSONL, CSV, TSV or wav.scp; or its URL.",
        ),
    ],
    out: Annotated[str | None, typer.Option(help="A folder or URL. [default: NAME.tokens]")] = None,
    model: Annotated[
        str, typer.Option(help="A Hugging Face id, a folder or a file of weights.")
    ] = "kyutai/mimi",
    batch: Annotated[int, typer.Option(help="The most clips in a step.")] = 512,
    codebooks: Annotated[
        int | None, typer.Option(help="Tokens a frame. [default: 8 of Mimi's, or all]")
    ] = None,
    device: Device = None,
    backend: Annotated[str | None, typer.Option(help="native or torch.")] = None,
    precision: Annotated[str, typer.Option(help="exact, or fast on a GPU.")] = "exact",
    split_channels: Annotated[
        bool, typer.Option("--split-channels", help="A row for each channel, not for their mean.")
    ] = False,
    decoders: Annotated[int | None, typer.Option(help="Decoding processes a model.")] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="[ADDRESS]", help="Run on a Ray cluster.")
    ] = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Show no progress.")] = False,
) -> None:
    """Turn audio into token shards. Run it again to resume."""
    from fasttok.corpus.output.journal import ERRORS
    from fasttok.corpus.output.session import ends_the_job
    from fasttok.corpus.reader import open_tokens
    from fasttok.corpus.share import job_share
    from fasttok.corpus.tokenize import UnreadableAudioWarning, tokenize_dir

    warnings.simplefilter("ignore", UnreadableAudioWarning)
    corpus = tokenize_dir(
        path,
        batch,
        out=out,
        model=model,
        codebooks=codebooks,
        device=device,
        backend=backend,
        precision=precision,
        split_channels=split_channels,
        decoders=decoders,
        ray=ray is not None and (ray or True),
        progress=not quiet,
    )
    # torchrun and Slurm end all ranks when one fails, so only the last may report bad files.
    if not ends_the_job(corpus.folder, job_share()):
        return
    corpus = open_tokens(corpus.path)
    say(f"{corpus.path} holds {len(corpus):,} clip{'s' * (len(corpus) != 1)}")
    if errors := corpus.errors:
        list_problems([f"{id}: {reason}" for id, reason in errors.items()])
        raise FasttokError(f"{len(errors):,} could not be tokenized; see {corpus.path}/{ERRORS}")


def decode(
    tokens: Tokens,
    out: Annotated[str, typer.Option(help="The folder for the WAV files.")],
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ID]...", help="Clips. [default: all]")
    ] = None,
    model: Model = None,
    device: Device = None,
) -> None:
    """Turn tokens back into WAV files of the original length."""
    from rich.console import Console
    from rich.progress import track

    from fasttok.corpus.reader import open_tokens

    corpus, console = open_tokens(tokens), Console(stderr=True)

    from fasttok.corpus.restore import decode_to_files

    files = decode_to_files(corpus, ids or [], out, model, device)
    total, hidden = len(set(ids) if ids else corpus), not console.is_terminal
    count = sum(1 for _ in track(files, "Decoding", total, console=console, disable=hidden))
    say(f"wrote {count:,} file{'s' * (count != 1)} to {out}")


def verify(
    tokens: Tokens,
    sample: Annotated[int, typer.Option(min=0, help="Clips to encode again.")] = 16,
    source: Annotated[str | None, typer.Option(help="The corpus, if it has moved.")] = None,
    model: Model = None,
    device: Device = None,
) -> None:
    """Check every shard, and encode a random sample of the audio again."""
    from fasttok.corpus.reader import open_tokens
    from fasttok.corpus.verify import verify_tokens

    report = verify_tokens(open_tokens(tokens), sample, source, model, device)
    say(f"checked {report.rows:,} rows and encoded {report.encoded:,} again")
    if report.problems:
        list_problems(report.problems)
        raise FasttokError(f"{tokens} has {len(report.problems):,} problem(s)")
