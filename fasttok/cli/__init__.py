"""The command line. Commands import what they need, so that --help is quick."""

import re
import signal
import sys
import warnings
from itertools import pairwise

import typer

from fasttok.cli import corpus, drift, export, info, report, train
from fasttok.cli.common import say
from fasttok.errors import FasttokError

_RAY_ADDRESS = re.compile(r"auto|local|ray://.+|[^/]+:\d+")

app = typer.Typer(
    help="Fast, reproducible speech tokens for language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for command in (
    corpus.tokenize,
    corpus.decode,
    corpus.verify,
    export.export,
    train.train,
    report.report,
    drift.drift,
    info.info,
):
    app.command()(command)


def main() -> None:
    signal.signal(signal.SIGTERM, _terminate)  # what Slurm and Kubernetes send before they kill
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}", err=True)
    try:
        app(_with_ray_address(sys.argv[1:]), prog_name="fasttok")
    except (FasttokError, OSError) as error:
        say(f"error: {error}", err=True)
        sys.exit(1)


def _terminate(number: int, _: object) -> None:
    sys.exit(128 + number)


def _with_ray_address(arguments: list[str]) -> list[str]:
    """Typer has no options whose value may be left out, so a bare --ray gets an empty one."""
    return [
        "--ray=" if this == "--ray" and not _RAY_ADDRESS.fullmatch(following) else this
        for this, following in pairwise([*arguments, ""])
    ]
