"""The four continuous bottlenecks inside Mimi, at equal budgets over three seeds.

    python bench/sphere_comparison.py LIBRISPEECH --out DIR

DIR gets every run, table.md and the plots. Finished runs are kept, so the command resumes. It
exits with 1 unless every seed of the sphere beats a PCA of equal size on STOI and PESQ.
"""

import argparse
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path

import msgspec
import torch
from experiment import holding_out, kept, spread, table
from sphere_scores import Scorer, mean_score

import fasttok
from fasttok.analysis.geometry import Geometry, latent_geometry
from fasttok.analysis.latent_drift import Drift, latent_drift
from fasttok.analysis.latent_plots import drift_figure, geometry_figure, speakers_figure
from fasttok.train.frozen_mimi import FrozenMimi
from fasttok.train.recipe_files import read_recipe
from fasttok.train.run import train
from fasttok.train.store import Store

OVERLAYS = {
    "sphere": [],
    "VAE": ["vae"],
    "sigma-VAE": ["sigma-vae"],
    "semantic VAE": ["semantic-vae"],
}
DECIMALS = {"STOI": 3, "PESQ": 2, "Mel distance": 2}


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="speech with speakers")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--cache", type=Path, help="for Mimi's rows (default: OUT/cache)")
    parser.add_argument("--speakers", choices=["test", "tuning"], default="test")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--clips", type=int, default=24, help="to decode")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    return parser.parse_args()


def main():
    args = arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    cache, base = args.cache or args.out / "cache", read_recipe("sphere-mimi", [], args.set)
    mimi = FrozenMimi(base.model.pretrained, torch.device("cpu"))
    store = Store(cache, mimi.features_before_downsampling())
    scorer = Scorer(args.data, mimi, store, args.speakers, args.clips)
    split = holding_out(scorer.tuning, scorer.test)
    corpus = [args.data, args.speakers, base.model.pretrained]

    def run(name, seed):
        recipe = read_recipe("sphere-mimi", OVERLAYS[name], [*args.set, *split, f"run.seed={seed}"])
        folder = args.out / f"{name}-{seed}".replace(" ", "-")
        settings = [*corpus, msgspec.json.encode(recipe).decode()]

        def trained():
            return train(recipe, args.data, folder, cache=cache, progress=False)[-1]

        def shape():
            space = scorer.space(fasttok.load(folder))
            drift = latent_drift(space, scorer.train, scorer.scored, seed=seed)
            geometry = latent_geometry(space, scorer.tuning + scorer.scored)
            return {"drift": asdict(drift), "geometry": asdict(geometry)}

        def sound():
            return scorer.sound(fasttok.load(folder))

        figures = kept(Path(f"{folder}.training.json"), settings, trained)
        figures |= kept(Path(f"{folder}.sound.json"), [*settings, args.clips], sound)
        figures |= kept(Path(f"{folder}.shape.json"), settings, shape)
        kinds = {"drift": Drift, "geometry": Geometry}
        return figures | {key: msgspec.convert(figures[key], kind) for key, kind in kinds.items()}

    runs = {name: [run(name, seed) for seed in range(args.seeds)] for name in OVERLAYS}
    size, most = round(base.latents.dim * 2 * mimi.codec.frame_rate), mimi.codec.codebooks
    baselines = {
        "PCA": partial(scorer.pca, size),
        "Mimi, 8 codebooks": partial(scorer.stock, 8),
        f"Mimi, {most} codebooks": partial(scorer.stock, most),
    }
    others = {
        name: [kept(args.out / f"{name}.json", [*corpus, args.clips, size], measure)]
        for name, measure in baselines.items()
    }
    return 0 if write_results(args.out, runs, others, scorer) else 1


def write_results(out, runs, others, scorer):
    """Gives whether the sphere beats the PCA."""
    (pca,), lines, wins = others["PCA"], [], []
    sound = [
        [name, *(spread((mean_score(r[key]) for r in own), n) for key, n in DECIMALS.items())]
        for name, own in (runs | others).items()
    ]
    for key in ("STOI", "PESQ"):
        wins += [mean_score(r[key]) > mean_score(pca[key]) for r in runs["sphere"]]
        pairs = [pair for r in runs["sphere"] for pair in zip(r[key], pca[key], strict=True)]
        better = [ours > theirs for ours, theirs in pairs if None not in (ours, theirs)]
        lines.append(f"{key}: the sphere beats the PCA on {sum(better)} of {len(better)} clips")
    minutes = [scorer.minutes(speakers) for speakers in (scorer.train, scorer.scored)]
    lines.append("{:.0f} minutes to train on, {:.0f} scored".format(*minutes))
    lines = [*table(["", *DECIMALS], sound), *drift_table(runs), *geometry_table(runs), *lines]
    (out / "table.md").write_text("\n".join(lines) + "\n", "utf-8")
    print(*lines, sep="\n")

    first = {name: own[0]["geometry"] for name, own in runs.items()}
    figures = {
        "drift": drift_figure({name: [r["drift"] for r in own] for name, own in runs.items()}),
        "geometry": geometry_figure(first),
        "speakers": speakers_figure(first),
    }
    for name, figure in figures.items():
        figure.savefig(out / f"{name}.png", dpi=100)
    return all(wins)


def drift_table(runs):
    rows = []
    for name, own in runs.items():
        drifts = [r["drift"] for r in own]
        for label, way in {name: "free", f"{name}, re-projected": "projected"}.items():
            curves = [getattr(drift, way) for drift in drifts]
            if curves[0]:
                columns = [
                    (c.norm[-1] for c in curves),
                    (c.distance[0] for c in curves),
                    (sum(c.distance[-3:]) / 3 for c in curves),
                    (drift.other_voices for drift in drifts),
                    (drift.explained for drift in drifts),
                ]
                rows.append([label, *(spread(column, 3) for column in columns)])
    headings = ["Norm at 27 s", "Distance, first 3 s", "Last 9 s", "Other voices", "Predicted"]
    return table(["", *headings], rows)


def geometry_table(runs):
    columns = {
        "Silhouette": (lambda r: r["geometry"].map.silhouette, 2),
        "Axes for 90%, clips": (lambda r: r["geometry"].utterance_variance.components(0.9), 0),
        "Frames": (lambda r: r["geometry"].frame_variance.components(0.9), 0),
        "Norm": (lambda r: r["geometry"].norms.mean, 1),
        "Its deviation": (lambda r: r["geometry"].norms.deviation, 1),
        "Penalty": (lambda r: r["kl"], 0),
    }
    rows = [
        [name, *(spread(map(read, own), decimals) for read, decimals in columns.values())]
        for name, own in runs.items()
    ]
    return table(["", *columns], rows)


if __name__ == "__main__":
    sys.exit(main())
