"""The same small SpeechLM on stock Mimi's tokens and on ardds-mimi's, scored on unseen speakers.

    python bench/lm_comparison.py LIBRISPEECH --out DIR

DIR gets the tokenizer, the tokens, every run, table.md and the plot. Finished parts are kept, so
the command resumes.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import transformers
from experiment import holding_out, kept, split_speakers, spread, table

import fasttok
from fasttok.analysis.language_model import PRIOR
from fasttok.analysis.plots import COLORS, WIDE_PANEL, new_figure
from fasttok.corpus.waveforms import read_waveforms
from fasttok.lm.evaluation import loss_per_second
from fasttok.train.recipe_files import read_recipe
from fasttok.train.run import train

LLAMA = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 1}
LLAMA |= {"num_attention_heads": 3, "bos_token_id": None, "eos_token_id": None}
TRAINING = {"learning_rate": 3e-3, "weight_decay": 1.0, "warmup_steps": 10}
TRAINING |= {"per_device_train_batch_size": 4}
LENGTH, CHECKS = 256, 10


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a folder of speech with speakers")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--cache", type=Path, help="for Mimi's latents (default: in OUT)")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=700)
    return parser.parse_args()


def write_manifests(data, out):
    """Gives the manifest of each part, and the speakers of those that are held out."""
    rows = sorted((row.id, row.speaker) for row, _ in read_waveforms(data, 16_000))
    held = dict(zip(("tuning", "test"), split_speakers(x for _, x in rows), strict=True))
    part_of = {speaker: part for part, speakers in held.items() for speaker in speakers}
    manifests = {part: out / f"{part}.jsonl" for part in ("train", *held)}
    for part, path in manifests.items():
        files = (data.absolute() / id for id, x in rows if part_of.get(x, "train") == part)
        path.write_text("".join(json.dumps({"audio": str(file)}) + "\n" for file in files))
    return manifests, held


def learning_curve(corpora, steps, seed, out):
    """Each codebook's nats a second on the tuning and test speakers, at every check."""
    transformers.set_seed(seed)
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA))
    model = fasttok.SpeechLM.wrap(llama, corpora["train"])
    dataset = fasttok.SpeechDataset(
        corpora["train"], model.vocabulary, LENGTH, seed=seed, cache=out / "prepared"
    )
    curve = {"steps": [], "tuning": [], "test": [], "parameters": model.num_parameters()}

    class Check(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step % max(steps // CHECKS, 1) == 0:
                curve["steps"].append(state.global_step)
                for part in ("tuning", "test"):
                    curve[part].append(loss_per_second(model, corpora[part].values()))

    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    options = transformers.TrainingArguments(out, max_steps=steps, seed=seed, **quiet, **TRAINING)
    transformers.Trainer(model, options, train_dataset=dataset, callbacks=[Check()]).train()
    return curve


def without_a_model(corpora):
    """Nats a second of the test speakers: by guessing, and by the training codes' frequencies."""
    known, held = (np.hstack([x.codes for x in corpora[p].values()]) for p in ("train", "test"))
    books, guessing, unigram = corpora["train"].info["codebooks"], 0, 0
    for book, seen, unseen in zip(books, known, held, strict=True):
        step = round(max(x["rate"] for x in books) / book["rate"])
        counts = np.bincount(seen[::step], minlength=book["size"]) + PRIOR
        guessing += book["rate"] * np.log(book["size"])
        unigram -= book["rate"] * np.log(counts[unseen] / counts.sum()).mean()
    return guessing, unigram


def write_results(out, runs, corpora):
    figure, (axes,) = new_figure(1, (1.3 * WIDE_PANEL[0], 1.2 * WIDE_PANEL[1]))
    rows, lines = [], []
    for (name, curves), color in zip(runs.items(), COLORS, strict=False):
        test, steps = np.array([curve["test"] for curve in curves]), curves[0]["steps"]
        best = [np.sum(curve["tuning"], axis=1).argmin() for curve in curves]
        chosen, totals = test[np.arange(len(test)), best], test.sum(2)  # [seeds, books or checks]
        guessing, unigram = without_a_model(corpora[name])
        columns = [guessing], [unigram], chosen.sum(1), chosen[:, 0], chosen[:, 1:].sum(1)
        rows.append([name, *(spread(map(float, column), 1) for column in columns)])
        each = ", ".join(f"{x:.1f}" for x in chosen.mean(0))
        lines.append(f"{name}: {curves[0]['parameters']:,} parameters; by codebook {each}")
        lines[-1] += f"; best steps {[steps[n] for n in best]}"
        axes.plot(steps, totals.mean(0), color=color, label=name)
        axes.fill_between(steps, totals.min(0), totals.max(0), color=color, alpha=0.2, lw=0)
        axes.axhline(unigram, color=color, linestyle=":", linewidth=1.2)
    axes.set(xlabel="Training step", ylabel="Held-out nats per second, all streams")
    axes.legend(frameon=False)
    figure.savefig(out / "loss.png", dpi=100)
    for part, corpus in next(iter(corpora.values())).items():
        seconds = sum(x.num_samples for x in corpus.values()) / corpus.info["sample_rate"]
        lines.append(f"{part}: {len(corpus)} clips, {seconds / 60:.0f} minutes")
    headings = ["Nats a second", "Guessing", "Unigram", "SpeechLM", "First stream", "The others"]
    lines = [*table(headings, rows), *lines]
    (out / "table.md").write_text("\n".join(lines) + "\n", "utf-8")
    print(*lines, sep="\n")


def main():
    args = arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    manifests, held = write_manifests(args.data, args.out)
    recipe = read_recipe("ardds-mimi", [], holding_out(**held))
    train(recipe, args.data, args.out / "ardds-mimi", cache=args.cache, progress=False)

    models = {"stock Mimi": recipe.model.pretrained, "ardds-mimi": args.out / "ardds-mimi"}
    runs, corpora = {}, {}
    for name, model in models.items():
        codec, stem = fasttok.load(model), args.out / name.replace(" ", "-")
        own = corpora[name] = {
            part: fasttok.tokenize_dir(path, model=codec, out=f"{stem}-{part}.tokens")
            for part, path in manifests.items()
        }
        runs[name] = [
            kept(
                Path(f"{stem}-{seed}.json"),
                [codec.describe()["weights"], LLAMA, TRAINING, args.steps],
                lambda own=own, seed=seed: learning_curve(own, args.steps, seed, args.out),
            )
            for seed in range(args.seeds)
        ]
    write_results(args.out, runs, corpora)


if __name__ == "__main__":
    main()
