"""Options and output that the commands share."""

from itertools import islice
from typing import Annotated

import typer

SHOWN_PROBLEMS = 20

Tokens = Annotated[str, typer.Argument(metavar="TOKENS", help="A folder that `tokenize` wrote.")]
Model = Annotated[str | None, typer.Option(help="The model, if it is not where it was.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. [default: GPUs, if any]")]


def list_problems(problems: list[str]) -> None:
    for problem in islice(problems, SHOWN_PROBLEMS):
        say(problem, err=True)
    if len(problems) > SHOWN_PROBLEMS:
        say(f"and {len(problems) - SHOWN_PROBLEMS:,} more", err=True)


def say(text: str, err: bool = False) -> None:
    """File names may hold control characters, which must not reach the terminal."""
    typer.echo("".join(c if c.isprintable() else ascii(c)[1:-1] for c in text), err=err)
