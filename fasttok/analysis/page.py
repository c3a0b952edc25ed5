"""A report as one HTML page, with its plots and audio inside it and no script."""

import io
import wave
from base64 import b64encode
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import jinja2
import matplotlib.style
import numpy as np
from matplotlib.figure import Figure

from fasttok.analysis import language_model, latent_plots, plots
from fasttok.analysis.latent_report import LatentReport
from fasttok.analysis.reconstruction import Comparison, Recordings
from fasttok.analysis.results import CorpusReport, Report
from fasttok.analysis.zipf import ORDERS, RankFrequency

LISTENING_CLIPS = 3
LISTENING_SECONDS = 6  # clips near this length are preferred


@dataclass(frozen=True)
class Line:
    name: str
    color: str
    ngrams: list[RankFrequency]
    is_text: bool = False


Corpora = list[tuple[CorpusReport, Line]]
Spaces = list[tuple[LatentReport, str]]  # with their colours


def render(report: Report, comparison: Comparison | None, json_name: str) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fasttok.analysis"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=_number, percent=_percent, duration=_duration)
    corpora = [
        (corpus, Line(corpus.name, color, _ngrams(corpus, report.options.codebook)))
        for corpus, color in zip(report.corpora, cycle(plots.COLORS))
    ]
    tokens = [(corpus, line) for corpus, line in corpora if not corpus.latents]
    lines = [line for _, line in tokens] + _text_lines(tokens)
    spaces = [(corpus.latents, line.color) for corpus, line in corpora if corpus.latents]
    images: dict[str, Any] = {}
    with matplotlib.style.context(["default", {"svg.hashsalt": "fasttok"}]):
        if tokens:
            images |= {
                "ngrams": [_ngram_plot(lines, index) for index in range(len(ORDERS))],
                "usage": _usage_plot(tokens, report.options.codebook),
                "learning": _learning_plots(tokens),
            }
        if spaces:
            images |= _geometry_plots(spaces) | {"drift": _drift_plots(spaces)}
    return environment.get_template("page.html").render(
        report=report,
        options=report.options,
        every=corpora,
        lines=lines,
        images=images,
        listening=_listening(comparison) if comparison else [],
        json_name=json_name,
        model=language_model,
    )


def _ngrams(corpus: CorpusReport, codebook: int) -> list[RankFrequency]:
    return [] if corpus.latents else corpus.statistics.codebooks[codebook].ngrams


def _text_lines(corpora: Corpora) -> list[Line]:
    """One line if the corpora have the same transcripts, and otherwise one for each."""
    texts = [
        Line(f"Text of {line.name}", line.color, corpus.statistics.text.ngrams, True)
        for corpus, line in corpora
        if corpus.statistics.text
    ]
    if texts and all(text.ngrams == texts[0].ngrams for text in texts):
        return [Line("Text", plots.TEXT_COLOR, texts[0].ngrams, True)]
    return texts


def _ngram_plot(lines: list[Line], index: int) -> str:
    figure, (axes,) = plots.new_figure(1)
    for line in lines:
        style = "--" if line.is_text else "-"
        plots.draw_rank_frequency(axes, line.ngrams[index], line.color, linestyle=style)
    return _image(figure)


def _usage_plot(corpora: Corpora, codebook: int) -> str:
    figure, (axes,) = plots.new_figure(1, plots.WIDE_PANEL)
    for _, line in corpora:
        plots.draw_usage(axes, line.ngrams[0], line.color)
    books = (corpus.statistics.codebooks[codebook] for corpus, _ in corpora)
    axes.set_xlim(right=1.02 * max(book.usage.size for book in books))  # the gap is unused codes
    return _image(figure)


def _learning_plots(corpora: Corpora) -> list[str]:
    images = []
    for per_second in (False, True):
        figure, (axes,) = plots.new_figure(1, plots.WIDE_PANEL)
        for corpus, line in corpora:
            if result := corpus.learning.result:
                plots.draw_learning(axes, result, line.color, per_second)
        if axes.lines:
            images.append(_image(figure))
    return images


def _geometry_plots(spaces: Spaces) -> dict[str, Any]:
    maps, speakers = [space.geometry.map for space, _ in spaces], []
    for each in maps:
        figure, (axes,) = plots.new_figure(1)
        latent_plots.draw_speakers(axes, each, latent_plots.speaker_names(maps))
        speakers.append(_image(figure))
    figures, panels = zip(*(plots.new_figure(1, plots.WIDE_PANEL) for _ in range(4)), strict=True)
    (clips,), (frames,), (norms,), (concentrations,) = panels
    for space, color in spaces:
        latent_plots.draw_variance(clips, space.geometry.utterance_variance, "clips", color)
        latent_plots.draw_variance(frames, space.geometry.frame_variance, "frames", color)
        latent_plots.draw_norms(norms, space.geometry.norms, color)
        if space.geometry.concentrations:
            latent_plots.draw_concentrations(concentrations, space.geometry.concentrations, color)
    return {
        "speakers": speakers,
        "variances": [_image(figure) for figure in figures[:2]],
        "norms": _image(figures[2]),
        "concentrations": _image(figures[3]) if concentrations.lines else None,
    }


def _drift_plots(spaces: Spaces) -> list[str]:
    images = []
    for measure in latent_plots.DRIFT_MEASURES:
        figure, (axes,) = plots.new_figure(1, plots.WIDE_PANEL)
        for space, color in spaces:
            if space.drift:
                latent_plots.draw_drift(axes, [space.drift], measure, color, space.kind)
        if axes.lines:
            latent_plots.draw_real(axes, measure)
            images.append(_image(figure))
    return images


def _listening(comparison: Comparison) -> list[dict[str, Any]]:
    original = comparison.original
    seconds = np.array([len(wave) for wave in original.waves]) / original.sample_rate
    return [
        {
            "row": row,
            "id": comparison.ids[row],
            "text": comparison.texts[row],
            "audio": [_audio(version, row) for version in (original, *comparison.decoded)],
        }
        for row in np.argsort(abs(seconds - LISTENING_SECONDS), kind="stable")[:LISTENING_CLIPS]
    ]


def _image(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None})
    return _data_url("image/svg+xml", file)


def _audio(recordings: Recordings, row: int) -> str:
    file = io.BytesIO()
    samples = np.round(recordings.waves[row] * 32768).clip(-32768, 32767).astype(np.int16)
    with wave.open(file, "wb") as wav:
        wav.setparams((1, 2, recordings.sample_rate, len(samples), "NONE", ""))
        wav.writeframes(samples.tobytes())
    return _data_url("audio/wav", file)


def _data_url(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{b64encode(file.getvalue()).decode()}"


def _number(value: float | None, digits: int = 0) -> str:
    return (
        "\N{EN DASH}" if value is None else f"{value:z,.{digits}f}".replace("-", "\N{MINUS SIGN}")
    )


def _percent(share: float, digits: int = 1) -> str:
    return f"{_number(100 * share, digits)}%"


def _duration(seconds: float) -> str:
    unit, length = ("h", 3600) if seconds >= 3600 else ("min", 60) if seconds >= 60 else ("s", 1)
    return f"{seconds / length:,.1f}\N{NO-BREAK SPACE}{unit}"
