"""`fasttok export`."""

import re
from typing import Annotated

import typer

from fasttok.cli.common import say
from fasttok.errors import FasttokError


def export(
    tokens: Annotated[
        list[str], typer.Argument(metavar="TOKENS...", help="Folders that `tokenize` wrote.")
    ],
    out: Annotated[str, typer.Option(help="Megatron's prefix, or a new folder for WebDataset.")],
    format: Annotated[str, typer.Option(help="megatron or webdataset.")] = "megatron",
    text_tokenizer: Annotated[
        str | None, typer.Option(help="A Hugging Face id or a folder. [default: audio alone]")
    ] = None,
    mix: Annotated[
        str | None,
        typer.Option(
            metavar="TASK=WEIGHT,...",
            help="Of interleaved, asr, tts and audio. [default: interleaved=90,asr=1,tts=1]",
        ),
    ] = None,
    offset: Annotated[
        int | None, typer.Option(help="The first audio id. [default: the tokenizer's size]")
    ] = None,
    layout: Annotated[str | None, typer.Option(help="flat or delay. [default: flat]")] = None,
    lead: Annotated[
        int | None, typer.Option(help="Steps by which text leads its speech. [default: all of it]")
    ] = None,
    lowercase: Annotated[bool, typer.Option("--lowercase", help="Lower the transcripts.")] = False,
    vocabulary: Annotated[
        str | None, typer.Option(metavar="FILE", help="Use an earlier export's ids and layout.")
    ] = None,
    length: Annotated[int | None, typer.Option(help="The most steps in a document.")] = None,
    block_seconds: Annotated[float, typer.Option(help="Of blocks cut at word times.")] = 5.0,
    word_times: Annotated[
        str, typer.Option(help="They count from the clip or the recording; or ignore.")
    ] = "clip",
    shard_mb: Annotated[int, typer.Option(min=1, help="The size of a WebDataset shard.")] = 256,
    seed: Annotated[int, typer.Option(help="For the choice of tasks and blocks.")] = 0,
) -> None:
    """Write token shards as training data for Megatron or WebDataset."""
    from rich.console import Console

    from fasttok.lm.export import export_tokens
    from fasttok.lm.vocabulary import Vocabulary

    weights = None if mix is None else _weights(mix)
    if vocabulary is None:
        layout = (layout or "flat").lower()
        ids = Vocabulary.of(
            tokens, text_tokenizer, offset=offset, layout=layout, lead=lead, lowercase=lowercase
        )
    elif lowercase or (offset, layout, lead) != (None, None, None):
        raise FasttokError("--vocabulary settles --offset, --layout, --lead and --lowercase")
    else:
        ids = Vocabulary.load(vocabulary, text_tokenizer)
    with Console(stderr=True).status("Starting") as status:
        result = export_tokens(
            tokens,
            out,
            format.lower(),
            ids,
            mix=weights,
            length=length,
            seed=seed,
            block_seconds=block_seconds,
            word_times=word_times.lower(),
            shard_bytes=shard_mb << 20,
            progress=status.update,
        )
    documents = ", ".join(f"{count:,} {task}" for task, count in result.documents.items())
    say(f"wrote {result.tokens:,} {result.dtype} ids of a vocabulary of {ids.size:,} to {out}")
    say(f"documents: {documents}")
    if result.left_out:
        say(f"{result.left_out:,} clips fit no task and were left out", err=True)


def _weights(mix: str) -> dict[str, float]:
    """From "asr=2,tts", or from "90:1:1" in the order of the default."""
    try:
        if re.fullmatch(r"[\d.\s:]+", mix):
            return dict(zip(("interleaved", "asr", "tts"), map(float, mix.split(":")), strict=True))
        parts = [part.partition("=") for part in mix.lower().split(",") if part.strip()]
        return {task.strip(): float(weight if equals else 1) for task, equals, weight in parts}
    except ValueError:
        raise FasttokError(f"--mix is {mix!r}; write it as interleaved=90,asr=1,tts=1") from None
