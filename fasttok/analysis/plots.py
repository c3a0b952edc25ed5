"""The report's plots, for matplotlib. Each takes a mapping from a line's name to its data."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from fasttok.analysis.language_model import Learnability
from fasttok.analysis.zipf import RankFrequency

PANEL, WIDE_PANEL = (3.4, 2.7), (4.6, 3.0)  # inches
TEXT_COLOR = "#222222"
# Okabe and Ito's colours first: they stay apart for colour-blind readers.
COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"] + [
    to_hex(colormaps["tab20b"](index)) for index in (1, 5, 9, 13, 17, 0, 4, 8, 12, 16, 3, 7, 15, 19)
]


def rank_frequency_figure(
    corpora: Mapping[str, Sequence[RankFrequency]], text: Sequence[RankFrequency] | None = None
) -> Figure:
    """A panel for each order. `text` holds the curves of the transcripts."""
    orders = [curve.order for curve in next(iter(corpora.values()))]
    figure, panels = new_figure(len(orders))
    for index, (order, axes) in enumerate(zip(orders, panels, strict=True)):
        for (name, curves), color in zip(corpora.items(), cycle(COLORS)):
            draw_rank_frequency(axes, curves[index], color, label=name)
        if text:
            draw_rank_frequency(axes, text[index], TEXT_COLOR, label="text", linestyle="--")
        axes.set_title(f"{order}-grams")
    panels[0].legend(frameon=False, fontsize="small")
    return figure


def learning_figure(corpora: Mapping[str, Learnability]) -> Figure:
    """The held-out loss by step, per token and per second."""
    figure, panels = new_figure(2)
    for axes, per_second in zip(panels, (False, True), strict=True):
        for (name, result), color in zip(corpora.items(), cycle(COLORS)):
            draw_learning(axes, result, color, per_second, label=name)
    panels[0].legend(frameon=False, fontsize="small")
    return figure


def usage_figure(corpora: Mapping[str, RankFrequency]) -> Figure:
    """Takes each corpus's curve of 1-grams."""
    figure, (axes,) = new_figure(1)
    for (name, unigrams), color in zip(corpora.items(), cycle(COLORS)):
        draw_usage(axes, unigrams, color, label=name)
    axes.legend(frameon=False, fontsize="small")
    return figure


def new_figure(panels: int, size: tuple[float, float] = PANEL) -> tuple[Figure, list[Axes]]:
    columns, rows = min(panels, 4), -(-panels // 4)
    figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    for index in range(panels):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e6e6e6")
    return figure, figure.axes


def draw_rank_frequency(axes: Axes, curve: RankFrequency, color: str, **style: Any) -> None:
    axes.set(xlabel="Rank", ylabel="Relative frequency")
    if curve.total:
        axes.loglog(curve.ranks, _shares(curve), color=color, **_visible(curve), **style)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(LogLocator(numticks=7))
            axis.set_minor_locator(NullLocator())
        low, high = axes.dataLim.intervaly
        axes.set_ylim(10 ** np.floor(np.log10(low) - 0.05), 10 ** np.ceil(np.log10(high) + 0.05))


def draw_usage(axes: Axes, unigrams: RankFrequency, color: str, **style: Any) -> None:
    axes.set(xlabel="Codes, commonest first", ylabel="Relative frequency")
    if unigrams.total:
        axes.semilogy(unigrams.ranks, _shares(unigrams), color=color, **_visible(unigrams), **style)


def draw_learning(
    axes: Axes, result: Learnability, color: str, per_second: bool, **style: Any
) -> None:
    """The curve, a dot at the step that is reported, and the unigram loss as a dotted line."""
    scale = result.rate if per_second else 1
    axes.plot(result.steps, np.multiply(result.losses, scale), color=color, **style)
    axes.plot(result.best_step, result.loss * scale, "o", color=color)
    axes.axhline(result.unigram_loss * scale, color=color, linestyle=":", linewidth=1.2)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.set(xlabel="Training step", ylabel=f"Nats per {'second' if per_second else 'token'}")


def _shares(curve: RankFrequency) -> list[float]:
    return [count / curve.total for count in curve.counts]


def _visible(curve: RankFrequency) -> dict[str, Any]:
    """A collapsed codebook's curve is a single point, which a line alone would not show."""
    return {"marker": "o"} if curve.distinct == 1 else {}
