"""The four-way ablation of ardds-mimi over three seeds, scored on unseen speakers.

    python bench/ardds_ablation.py LIBRISPEECH --out DIR

DIR gets every run, table.md and the plots. Finished runs are kept, so the command resumes. It
exits with 1 if a target is missed.
"""

import argparse
import functools
import sys
import time
from pathlib import Path

import torch
from ardds_results import CONTROLS, VARIANTS, write_results
from ardds_scores import Scorer
from experiment import holding_out, kept

import fasttok
from fasttok.train.recipe_files import read_recipe
from fasttok.train.run import new_objective, train
from fasttok.train.store import Store

NAMES = [*VARIANTS, *CONTROLS, "mimi"]


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="English speech with speakers and transcripts")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--cache", type=Path, help="for the latents (default: OUT/cache)")
    parser.add_argument("--speakers", choices=["test", "tuning"], default="test")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--clips", type=int, help="to decode for STOI, PESQ and WER (default: all)")
    parser.add_argument("--quick", action="store_true", help="decode one seed of each ablation")
    parser.add_argument("--whisper", default="openai/whisper-tiny")
    parser.add_argument("--only", nargs="+", choices=NAMES, help="to run in parallel; no table")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    return parser.parse_args()


def main():
    args = arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    cache, base = args.cache or args.out / "cache", read_recipe("ardds-mimi", [], args.set)
    store = Store(cache, new_objective(base, torch.device("cpu")).features)
    scorer = Scorer(args.data, store, args.speakers, args.clips, args.whisper)
    split = holding_out(scorer.tuning, scorer.test)
    corpus = [args.data, args.speakers]

    def scored(name, model, seed, settings, decoded=True):
        """In parts, so that other clips or another Whisper repeat only theirs."""
        codec, settings = functools.cache(lambda: fasttok.load(model)), [*corpus, settings]
        figures = kept(args.out / f"{name}.json", settings, lambda: scorer.language(codec(), seed))
        if decoded:
            settings += [args.clips, args.whisper]
            figures |= kept(
                args.out / f"{name}.sound.json", settings, lambda: scorer.sound(codec())
            )
        return figures

    def run(variant, seed):
        overrides = [*args.set, *CONTROLS.get(variant, []), *split, f"run.seed={seed}"]
        recipe = read_recipe("ardds-mimi", VARIANTS.get(variant, []), overrides)
        name = f"{variant}-{seed}"

        def trained():
            start = time.process_time()
            train(recipe, args.data, args.out / name, cache=cache, progress=False)
            return {"core_seconds": time.process_time() - start}

        cost = kept(args.out / f"{name}.cost.json", [args.data, repr(recipe)], trained)
        decoded = variant in VARIANTS and (variant == "ardds" or seed == 0 or not args.quick)
        return cost | scored(name, args.out / name, seed, repr(recipe), decoded)

    chosen = args.only or NAMES
    runs = {x: [run(x, seed) for seed in range(args.seeds)] for x in chosen if x in VARIANTS}
    runs |= {x: [run(x, 0)] for x in chosen if x in CONTROLS}
    if "mimi" in chosen:
        stock = scored("mimi", base.model.pretrained, 0, base.model.pretrained)
        size = base.quantizer.sizes[0]
        chance = kept(args.out / "chance.json", [*corpus, size], lambda: scorer.chance(size, 6.25))
    if args.only:
        return 0
    return 0 if write_results(args.out, runs, stock, chance, scorer) else 1


if __name__ == "__main__":
    sys.exit(main())
