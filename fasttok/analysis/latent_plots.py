"""Plots of continuous latents, for matplotlib."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fasttok.analysis.geometry import Distribution, Geometry, SpeakerMap, Variance
from fasttok.analysis.latent_drift import Curve, Drift
from fasttok.analysis.plots import COLORS, TEXT_COLOR, WIDE_PANEL, new_figure

UNNAMED_COLOR = "#777777"
# The label, what real latents score, and the least span of the axis: noise must look small.
DRIFT_MEASURES = {
    "norm": ("Norm, relative to real latents", 1.0, 0.1),
    "distance": ("Distance from real latents", 0.0, 0.1),
}


def drift_figure(spaces: Mapping[str, Drift | Sequence[Drift]]) -> Figure:
    """Norm and distance by segment. Several seeds of a space give their mean and their range."""
    figure, panels = new_figure(2, WIDE_PANEL)
    for axes, measure in zip(panels, DRIFT_MEASURES, strict=True):
        for (name, seeds), color in zip(spaces.items(), cycle(COLORS)):
            draw_drift(axes, [seeds] if isinstance(seeds, Drift) else seeds, measure, color, name)
        draw_real(axes, measure)
    _legend_above(figure, panels[0])
    return figure


def geometry_figure(spaces: Mapping[str, Geometry]) -> Figure:
    """The cumulative variance of clips and of frames, and the distribution of norms."""
    figure, (utterances, frames, norms) = new_figure(3)
    for (name, geometry), color in zip(spaces.items(), cycle(COLORS)):
        draw_variance(utterances, geometry.utterance_variance, "clips", color)
        draw_variance(frames, geometry.frame_variance, "frames", color)
        draw_norms(norms, geometry.norms, color, label=name)
    _legend_above(figure, norms)
    return figure


def speakers_figure(spaces: Mapping[str, Geometry]) -> Figure:
    """A t-SNE panel for each space. A speaker has one colour in all of them."""
    figure, panels = new_figure(len(spaces))
    names = speaker_names([geometry.map for geometry in spaces.values()])
    for axes, (name, geometry) in zip(panels, spaces.items(), strict=True):
        draw_speakers(axes, geometry.map, names)
        axes.set_title(name)
    return figure


def speaker_names(maps: Sequence[SpeakerMap]) -> list[str]:
    named = (each.speakers for each in maps if each.silhouette is not None)
    return sorted({name for speakers in named for name in speakers if name})


def draw_speakers(axes: Axes, utterances: SpeakerMap, names: Sequence[str]) -> None:
    axes.set(xticks=[], yticks=[])  # t-SNE's coordinates mean nothing
    axes.spines[:].set(visible=True, color="#cccccc")
    if not utterances.points:
        return
    (x, y), speakers = np.array(utterances.points).T, np.array(utterances.speakers, object)
    if utterances.silhouette is None:
        axes.scatter(x, y, s=12, color=UNNAMED_COLOR, linewidths=0)
        return
    for index, name in enumerate(names):
        shade, hue = divmod(index % 20, 10)  # a hue's two shades differ in their markers too
        color, marker = colormaps["tab20"](2 * hue + shade), "o^sD"[index // 10 % 4]
        own = speakers == name
        axes.scatter(x[own], y[own], s=14, color=color, marker=marker, linewidths=0)


def draw_variance(axes: Axes, variance: Variance | None, of: str, color: str) -> None:
    axes.set(xlabel="Principal components", ylabel=f"Variance of {of}", ylim=(0, 1.02))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 4, 8, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if variance:
        axes.plot([0, *variance.cumulative], color=color)


def draw_norms(axes: Axes, norms: Distribution, color: str, **style: Any) -> None:
    _draw_distribution(axes, norms, "Norm", color, **style)
    axes.set_xlim(0, 1.1 * axes.dataLim.xmax or 1)  # or else a sphere's rounding fills the axis


def draw_concentrations(axes: Axes, concentrations: Distribution, color: str) -> None:
    _draw_distribution(axes, concentrations, "Concentration", color)
    if axes.dataLim.xmax > 100 * axes.dataLim.xmin:
        axes.set_xscale("log")
        axes.set_xlim(axes.dataLim.xmin / 1.5, axes.dataLim.xmax * 1.5)
    else:
        axes.set_xlim(0, 1.1 * axes.dataLim.xmax)
        axes.locator_params("x", nbins=5)


def draw_drift(axes: Axes, seeds: Sequence[Drift], measure: str, color: str, name: str) -> None:
    """A dashed line is the sphere with re-projection."""

    def draw(curves: list[Curve], **style: Any) -> None:
        values = np.array([getattr(curve, measure) for curve in curves])
        axes.plot(seconds, values.mean(0), color=color, marker="o", markersize=3, **style)
        if len(curves) > 1:
            axes.fill_between(seconds, values.min(0), values.max(0), color=color, alpha=0.15, lw=0)

    seconds = seeds[0].seconds
    draw([drift.free for drift in seeds], label=name)
    if projected := [drift.projected for drift in seeds if drift.projected]:
        draw(projected, label=f"{name}, re-projected", linestyle="--")
    axes.set(xlabel="Seconds after the prompt", xticks=seconds)


def draw_real(axes: Axes, measure: str) -> None:
    """What real latents score. It fixes the axis, so it comes last."""
    label, real, span = DRIFT_MEASURES[measure]
    axes.axhline(real, color=TEXT_COLOR, linestyle=":", linewidth=1.2, label="real latents")
    low, high = axes.get_ylim()
    margin = max(0, span - (high - low)) / 2
    axes.set(ylabel=label, ylim=(low - margin, high + margin))


def _draw_distribution(
    axes: Axes, values: Distribution, name: str, color: str, **style: Any
) -> None:
    axes.plot(values.percentiles, np.arange(101), color=color, **style)
    axes.set(xlabel=name, ylabel="Frames at or below it")
    axes.yaxis.set_major_formatter(PercentFormatter())


def _legend_above(figure: Figure, axes: Axes) -> None:
    entries = axes.get_legend_handles_labels()
    figure.legend(*entries, loc="outside upper center", ncols=6, frameon=False, fontsize="small")
