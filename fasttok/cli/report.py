"""`fasttok report`."""

from typing import Annotated

import typer

from fasttok.analysis.options import Options as ReportOptions
from fasttok.cli.common import Device, say


def report(
    tokens: Annotated[
        list[str], typer.Argument(metavar="TOKENS...", help="Folders that `tokenize` wrote.")
    ],
    out: Annotated[
        str, typer.Option(metavar="FILE.html", help="The page. The figures also go to FILE.json.")
    ] = "report.html",
    codebook: Annotated[
        int, typer.Option(help="The codebook to plot and to learn; all are counted.")
    ] = ReportOptions.codebook,
    steps: Annotated[
        int, typer.Option(help="The language model's most steps; 0 leaves it out.")
    ] = ReportOptions.steps,
    drift_steps: Annotated[
        int, typer.Option(help="The steps of the predictor of latents; 0 leaves drift out.")
    ] = ReportOptions.drift_steps,
    text_tokenizer: Annotated[
        str | None, typer.Option(help="A Hugging Face id or a folder. [default: count words]")
    ] = None,
    audio: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="What was tokenized, to measure reconstruction quality."),
    ] = None,
    clips: Annotated[int, typer.Option(help="Clips to decode and score.")] = ReportOptions.clips,
    model: Annotated[
        list[str] | None, typer.Option(help="Each corpus's codec, if not where it was; repeat it.")
    ] = None,
    whisper: Annotated[
        str, typer.Option(help="A Hugging Face id or a folder.")
    ] = ReportOptions.whisper,
    language: Annotated[
        str | None, typer.Option(help="Such as en or zh. [default: detected in each clip]")
    ] = None,
    speaker_model: Annotated[
        str, typer.Option(help="An ONNX file, or OWNER/MODEL/FILE on Hugging Face.")
    ] = ReportOptions.speaker_model,
    utmos_model: Annotated[
        str, typer.Option(help="An ONNX file, or OWNER/MODEL/FILE on Hugging Face.")
    ] = ReportOptions.utmos_model,
    device: Device = None,
    seed: Annotated[
        int, typer.Option(help="For the samples and the training.")
    ] = ReportOptions.seed,
) -> None:
    """Compare corpora of tokens or latents on one HTML page."""
    from fasttok.analysis.extra import require_extra

    require_extra()

    from rich.console import Console
    from rich.text import Text

    from fasttok.analysis.report import write_report

    options = ReportOptions(
        codebook=codebook,
        steps=steps,
        drift_steps=drift_steps,
        text_tokenizer=text_tokenizer,
        audio=audio,
        clips=clips,
        models=tuple(model or ()),
        whisper=whisper,
        language=language,
        speaker_model=speaker_model,
        utmos_model=utmos_model,
        device=device,
        seed=seed,
    )
    with Console(stderr=True).status("Starting") as status:
        result = write_report(tokens, out, options, lambda stage: status.update(Text(stage)))
    for name, metric in result.quality.metrics.items() if result.quality else ():
        if metric.not_measured:
            say(f"{name} was not measured: {metric.not_measured}", err=True)
    say(f"wrote {out}, and its figures as JSON beside it")
