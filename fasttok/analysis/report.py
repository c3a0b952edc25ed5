"""`write_report`: measure some corpora, and write the page and its JSON."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from fasttok.analysis.latent_report import measure_latents
from fasttok.analysis.learning import Learning, learn, sample_seconds
from fasttok.analysis.options import Options
from fasttok.analysis.outputs import output_paths, write_json, write_text
from fasttok.analysis.page import render
from fasttok.analysis.reconstruction import reconstruct
from fasttok.analysis.results import FORMAT, CorpusReport, Report
from fasttok.analysis.sample import Sample
from fasttok.analysis.survey import survey
from fasttok.analysis.text import TextEncoder, text_encoder
from fasttok.corpus import storage
from fasttok.corpus.reader import Corpus, open_tokens
from fasttok.corpus.restore import default_device
from fasttok.corpus.work import printable
from fasttok.errors import FasttokError


def write_report(
    tokens: storage.PathLike | Sequence[storage.PathLike],
    out: storage.PathLike,
    options: Options = Options(),  # noqa: B008 (it is frozen)
    announce: Callable[[str], None] = lambda stage: None,
) -> Report:
    """Compare folders of tokens or latents. `out` names the page; `announce` hears each stage."""
    folders = [tokens] if isinstance(tokens, str | os.PathLike) else tokens
    corpora = [open_tokens(folder) for folder in folders]
    _check(corpora, options)
    page_path, json_path = output_paths(out, (".html", ".htm"), "report", beside=(".json",))
    encode_text = text_encoder(options.text_tokenizer)
    comparison = quality = None
    if options.audio is not None:  # first, since it is what a wrong option can still stop
        from fasttok.analysis.recognition import language_code  # transformers is slow to import
        from fasttok.analysis.scores import score

        options = replace(options, language=options.language and language_code(options.language))
        device = options.device or default_device()
        announce("Decoding")
        comparison = reconstruct(corpora, str(options.audio), options, device)
        quality = score(comparison, options, device, announce)
    measured = [
        _measure(corpus, name, encode_text, options, announce)
        for corpus, name in zip(corpora, _names(corpora), strict=True)
    ]
    report = Report(FORMAT, options, measured, quality)
    announce("Drawing")
    write_json(json_path, report)
    write_text(page_path, render(report, comparison, json_path.name))
    return report


def _check(corpora: list[Corpus], options: Options) -> None:
    if not corpora:
        raise FasttokError("give at least one folder of tokens")
    if twice := [path for path, count in Counter(c.path for c in corpora).items() if count > 1]:
        raise FasttokError(f"{twice[0]} is given twice")
    for name, least in (("steps", 0), ("drift_steps", 0), ("clips", 1), ("seed", 0)):
        if getattr(options, name) < least:
            raise FasttokError(f"--{name.replace('_', '-')} must be at least {least}")
    if options.models and len(options.models) != len(corpora):
        raise FasttokError(f"give --model once for each of the {len(corpora)} corpora, in order")
    for corpus in corpora:
        if not len(corpus):
            raise FasttokError(f"{corpus.path} holds no clips")
        if (count := corpus.codebooks) and not 0 <= options.codebook < count:
            raise FasttokError(
                f"--codebook is {options.codebook}, but {corpus.path} has 0 to {count - 1}"
            )


def _measure(
    corpus: Corpus,
    name: str,
    encode_text: TextEncoder,
    options: Options,
    announce: Callable[[str], None],
) -> CorpusReport:
    origin = name, corpus.info["model"], corpus.info["weights"]
    if corpus.continuous:
        announce(f"Measuring the latents of {name}")
        learning = Learning(not_measured="it holds latents, not tokens")
        latents = measure_latents(corpus, options)
        return CorpusReport(*origin, survey(corpus, encode_text), learning, latents)
    book = corpus.info["codebooks"][options.codebook]
    sample = Sample(sample_seconds(options), book["rate"], options.seed)
    announce(f"Counting {name}")
    statistics = survey(corpus, encode_text, sample, options.codebook)
    announce(f"Training on {name}")
    learning = learn(list(sample), book["size"], book["rate"], options)
    return CorpusReport(*origin, statistics, learning)


def _names(corpora: list[Corpus]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    paths = [Path(corpus.path).parts for corpus in corpora]
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(set(paths)):
        depth += 1
    names = [printable("/".join(parts[-depth:])) for parts in paths]
    brief = [name.removesuffix(".tokens") for name in names]
    return brief if all(brief) and len(set(brief)) == len(names) else names
