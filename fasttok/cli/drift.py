"""`fasttok drift`."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

from fasttok.analysis.options import SEGMENT_SECONDS, SEGMENTS, SPEAKER_MODEL, WHISPER
from fasttok.cli.common import Device, list_problems, say
from fasttok.errors import FasttokError

if TYPE_CHECKING:
    from fasttok.analysis.generation import GenerationScores
    from fasttok.analysis.scores import Score
    from fasttok.analysis.seedtts import Utterance

TITLES = {"similarity": "SIM", "sim_late": "SIM_late"}  # the others are in capitals


def drift(
    generated: Annotated[
        list[str], typer.Argument(metavar="AUDIO...", help="Generated files, or their folder.")
    ],
    prompt: Annotated[
        str | None, typer.Option(metavar="FILE", help="The voice that they should all have.")
    ] = None,
    meta: Annotated[
        str | None,
        typer.Option("--list", metavar="FILE", help="A SeedTTS-eval list of prompts and texts."),
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="FILE.json", help="For every clip's scores.")
    ] = None,
    speaker_model: Annotated[
        str, typer.Option(help="An ONNX file, or OWNER/MODEL/FILE on Hugging Face.")
    ] = SPEAKER_MODEL,
    whisper: Annotated[str, typer.Option(help="A Hugging Face id or a folder.")] = WHISPER,
    language: Annotated[
        str | None, typer.Option(help="Such as de. [default: zh for Chinese text, or else en]")
    ] = None,
    device: Device = None,
) -> None:
    """Score how generated speech keeps its prompt's voice, and says its text."""
    if (prompt is None) == (meta is None):
        raise FasttokError("give either --prompt FILE, or --list FILE with each clip's prompt")

    from fasttok.analysis.extra import require_extra

    require_extra()

    from rich.console import Console

    from fasttok.analysis.generation import flag, score_generation
    from fasttok.analysis.outputs import output_paths, write_json

    utterances = _utterances(generated, prompt, meta)
    paths = output_paths(out, (".json",), "drift") if out is not None else []
    with Console(stderr=True).status("Loading the models") as status:
        scores = score_generation(
            utterances, speaker_model, whisper, language, device, status.update
        )
    for path in paths:
        write_json(path, scores)
    _show(scores)
    for role, reason in scores.not_measured.items():
        what = "error rates" if role == "whisper" else "similarities"
        say(f"{what} were not measured: {reason} ({flag(role)} names another)", err=True)
    if problems := [clip.problem for clip in scores.clips if clip.problem]:
        list_problems(list(dict.fromkeys(problems)))
        raise FasttokError(f"{len(problems):,} of {len(scores.clips):,} clips lack some scores")


def _utterances(generated: list[str], prompt: str | None, meta: str | None) -> "list[Utterance]":
    from pathlib import Path

    from fasttok.analysis.seedtts import Utterance, read_list
    from fasttok.corpus.work import AUDIO_EXTENSIONS

    if meta is not None:
        if len(generated) != 1:
            raise FasttokError("with --list, give the one folder that holds each NAME.wav")
        return read_list(meta, generated[0])
    files = []
    for path in generated:
        if not os.path.isdir(path):
            files.append(path)
        elif found := [
            str(file)
            for file in sorted(Path(path).rglob("[!.]*"))
            if file.suffix.lower() in AUDIO_EXTENSIONS
            and file.resolve() != Path(str(prompt)).resolve()
        ]:
            files += found
        else:
            raise FasttokError(f"{path} holds no generated audio")
    return [Utterance(file, file, prompt) for file in files]


def _show(scores: "GenerationScores") -> None:
    def line(title: str, score: "Score", is_rate: bool = False) -> None:
        value, error = (
            "" if x is None else f"{x:.3%}" if is_rate else f"{x:z.3f}"
            for x in (score.value, score.standard_error)
        )
        clips = f"{score.clips:,} clip{'s' * (score.clips != 1)}"
        say(f"{title:<10}{value:>8}  {error and '+/- ' + error:<13}{clips}")

    for name, score in scores.metrics.items():
        line(TITLES.get(name, name.upper()), score, name in ("wer", "cer"))
    for index, score in enumerate(scores.segments):
        line(f"{index * SEGMENT_SECONDS:>4}-{(index + 1) * SEGMENT_SECONDS} s", score)
    if compared := scores.metrics.get("similarity"):
        whole = scores.segments[-1].clips if len(scores.segments) == SEGMENTS else 0
        if whole < compared.clips:
            say(
                f"{compared.clips - whole:,} of {compared.clips:,} clips are under "
                f"{SEGMENTS * SEGMENT_SECONDS} s, and count with the whole segments that they have"
            )
    say(f"measured with {' and '.join(scores.models.values())}")
