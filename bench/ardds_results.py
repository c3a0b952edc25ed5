"""The ablation's tables, targets and plots."""

from statistics import fmean

import numpy as np
from experiment import spread, table
from scipy.stats import bootstrap

from fasttok.analysis import plots
from fasttok.analysis.language_model import Learnability
from fasttok.analysis.text import words
from fasttok.analysis.zipf import rank_frequency

# Each one's overlays.
VARIANTS = {
    "ardds": [],
    "no-ar": ["no-ar"],
    "no-downsampling": ["no-downsampling"],
    "no-ardds": ["no-ardds"],
}
# One seed of each, not decoded: the paper's own gradient, and the plain way to a lower loss.
CONTROLS = {
    "hard-targets": ["regularizer.soft_targets=false"],
    "no-ar-160": ["weights.ar=0", "quantizer.sizes=[160, 90]"],
}
ORDERS = (1, 2, 3)  # longer n-grams hardly repeat in an hour of speech

# Each figure's heading, its factor and its decimals.
COLUMNS = {
    "bits_per_second": ("bit/s", 1, 0),
    "loss": ("LM, nats/token", 1, 2),
    "unigram_loss": ("Unigram", 1, 2),
    "loss_per_second": ("LM, nats/s", 1, 1),
    "usage": ("Codes used, %", 100, 0),
    "probe_cer": ("Probe CER, %", 100, 1),
    "stoi": ("STOI", 1, 3),
    "pesq": ("PESQ", 1, 2),
    "wer": ("WER, %", 100, 1),
}


def write_results(out, runs, stock, chance, scorer):
    """Gives whether every target is met."""
    runs = runs | {"stock Mimi": [stock]}
    numbers = {}
    texts = [words(clip.text) for clip in scorer.train + scorer.held_out]
    text = rank_frequency(([numbers.setdefault(w, len(numbers)) for w in x] for x in texts), ORDERS)
    drawn = {name: own for name, own in runs.items() if name not in CONTROLS}
    curves = {
        name: [rank_frequency(r["streams"], ORDERS) for r in own] for name, own in drawn.items()
    }

    figures = [
        [name, *(_spread(_column(own, key), decimals) for key, (*_, decimals) in COLUMNS.items())]
        for name, own in runs.items()
    ]
    slopes = [
        [name, *(_spread((curve.slope for curve in order), 2) for order in zip(*own, strict=True))]
        for name, own in (curves | {"words of the text": [text]}).items()
    ]
    targets = list(_targets(runs))
    lines = [
        *table(["", *(heading for heading, *_ in COLUMNS.values())], figures),
        *table(["Slope", *(f"{order}-grams" for order in ORDERS)], slopes),
        *table(["Target", "Figure", "Bound", ""], targets),
        "WER above stock Mimi's, 95% interval over clips: {:.1f} to {:.1f} points".format(
            *_wer_interval(runs["ardds"], stock)
        ),
        f"The probe on random tokens: {100 * chance['probe_cer']:.1f}% CER",
        f"Training: {_spread((run['core_seconds'] for run in runs['ardds']), 0)} core-seconds",
        *(f"{part}: {sizes}" for part, sizes in scorer.scale().items()),
    ]
    (out / "table.md").write_text("\n".join(lines) + "\n", "utf-8")
    print("\n".join(lines))

    first = {name: own[0] for name, own in curves.items()}
    plots.rank_frequency_figure(first, text).savefig(out / "rank_frequency.png", dpi=80)
    learning = {name: Learnability(**own[0]["language_model"]) for name, own in drawn.items()}
    figure = plots.learning_figure(learning)
    figure.axes[0].get_legend().remove()  # five names would cover the curves
    handles, names = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, names, loc="outside upper center", ncols=len(names), frameon=False)
    figure.savefig(out / "learning.png", dpi=100)
    return all(row[-1] == "met" for row in targets)


def _column(runs, key):
    figures = [run | run["language_model"] for run in runs]
    for own in figures:
        if "errors" in own:
            own["wer"] = _errors(own).sum() / sum(own["words"])
    return [COLUMNS[key][1] * own[key] for own in figures if key in own]


def _errors(run):
    """At most a clip's words. Whisper can loop for 200 words on two, which would decide the WER."""
    return np.minimum(run["errors"], run["words"])


def _targets(runs):
    ours, plain, stock = (
        {key: fmean(_column(runs[name], key)) for key in COLUMNS}
        for name in ("ardds", "no-ar", "stock Mimi")
    )
    for what, figure, side, bound in [
        ("LM loss below no-ar's, %", 100 * (1 - ours["loss"] / plain["loss"]), "at least", 15),
        ("Codes used, %", ours["usage"], "at least", 50),
        ("Probe CER above no-ar's, points", ours["probe_cer"] - plain["probe_cer"], "at most", 3),
        ("STOI below stock Mimi's", stock["stoi"] - ours["stoi"], "at most", 0.02),
        ("WER above stock Mimi's, points", ours["wer"] - stock["wer"], "at most", 2),
        (
            "Bit/s above stock Mimi's",
            ours["bits_per_second"] - stock["bits_per_second"],
            "at most",
            0,
        ),
    ]:
        met = figure >= bound if side == "at least" else figure <= bound
        yield [what, f"{figure:.3g}", f"{side} {bound}", "met" if met else "MISSED"]


def _wer_interval(runs, stock):
    extra = np.mean([_errors(run) for run in runs], axis=0) - _errors(stock)
    return bootstrap(
        (extra, stock["words"]), lambda e, w: 100 * e.sum() / w.sum(), paired=True, rng=0
    ).confidence_interval


def _spread(values, decimals):
    """Without the figures that were not measured."""
    values = [value for value in values if value is not None]
    return spread(values if len(set(values)) > 1 else values[:1], decimals) if values else ""
