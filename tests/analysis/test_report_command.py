"""`fasttok report` and `write_report`, as far as the JSON shows."""

import json
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from fake_corpus import write_tokens, zipf_tokens

import fasttok
from fasttok import FasttokError
from fasttok.analysis import extra, quality, reconstruction, report, scores
from fasttok.analysis.options import Options
from fasttok.analysis.report import write_report
from fasttok.cli import app

BOOKS = [(16, 6.25), (32, 12.5)]


@pytest.fixture(autouse=True)
def _no_drawing(monkeypatch):
    """test_report_page.py draws."""
    monkeypatch.setattr(report, "render", lambda *_: "fasttok_report")


@pytest.fixture(scope="module")
def clips():
    """Of 4 s each, with eight words in every other one."""
    rng = np.random.default_rng(0)
    return [
        {
            "id": str(n),
            "codes": [zipf_tokens(rng, 12, 25), zipf_tokens(rng, 32, 50)],
            "text": "One two, three four. ONE TWO three FOUR" if n % 2 else None,
            "speaker": f"speaker {n % 10}",
        }
        for n in range(450)
    ]


@pytest.fixture(scope="module")
def tokens(clips, tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("fake") / "pooled.tokens", clips, BOOKS)


def run(*arguments):
    app(["report", *map(str, arguments)], standalone_mode=False)


def test_each_codebook_is_counted_at_its_own_rate(tokens, clips, tmp_path, capsys):
    run(tokens, "--out", tmp_path / "new" / "a.b.html", "--steps", 2)
    assert "a.b.html" in capsys.readouterr().out
    (corpus,) = json.loads((tmp_path / "new" / "a.b.json").read_text())["corpora"]
    figures = corpus["statistics"]
    assert (corpus["name"], figures["seconds"], figures["speakers"]) == ("pooled", 1800, 10)
    assert (figures["tokens"], figures["tokens_per_second"]) == (450 * 75, 18.75)
    assert figures["bits_per_second"] == 6.25 * 4 + 12.5 * 5
    assert [book["usage"]["used"] for book in figures["codebooks"]] == [12, 32]
    for index, book in enumerate(figures["codebooks"]):
        sequences = (clip["codes"][index].tolist() for clip in clips)
        counts = Counter(gram for x in sequences for gram in zip(x, x[1:], x[2:], strict=False))
        curve = book["ngrams"][2]
        assert (curve["total"], curve["distinct"]) == (counts.total(), len(counts))
        assert curve["counts"][0] == max(counts.values())
    assert figures["text"]["tokens_per_second"] == 2
    assert [curve["distinct"] for curve in figures["text"]["ngrams"]] == [4, 4, 4, 4, 4, 3, 2]
    result = corpus["learning"]["result"]
    assert result["held_out_tokens"] == 2 * 45 * 25
    assert result["loss_per_second"] == 6.25 * result["loss"]


def test_corpora_share_a_split_and_get_distinct_names(tokens, clips, tmp_path):
    other = write_tokens(tmp_path / "other" / "pooled.tokens", clips[::-1], BOOKS)
    first, second = write_report([tokens, other], tmp_path / "a.html", Options(1, steps=1)).corpora
    assert (first.name, second.name) == (f"{tokens.parent.name}/pooled", "other/pooled")
    assert first.learning == second.learning
    assert first.learning.result.rate == 12.5


def test_a_report_replaces_only_a_report(tokens, tmp_path):
    for _ in range(2):
        write_report(tokens, tmp_path / "a.html", Options(steps=0))
    for name in ("manifest.json", "index.html"):
        (tmp_path / name).write_text("mine")
        with pytest.raises(FasttokError, match=f"{name} exists"):
            write_report(tokens, (tmp_path / name).with_suffix(".html"))
        assert (tmp_path / name).read_text() == "mine"
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "a.json"], r"ends in \.html"),
        (["--codebook", 2], "has 0 to 1"),
        (["--codebook", -1], "has 0 to 1"),
        (["--steps", -1], "--steps must be at least 0"),
        (["--drift-steps", -1], "--drift-steps must be at least 0"),
        (["--clips", 0], "--clips must be at least 1"),
        (["--model", "a", "--model", "b"], "once for each"),
        (["--text-tokenizer", "./gone"], "gone is not a folder"),
        (["--audio", ".", "--language", "xx"], "no language 'xx'"),
        (["gone.tokens"], "does not exist"),
    ],
)
def test_bad_arguments_are_named(tokens, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FasttokError, match=message):
        run(tokens, *arguments)
    assert not list(tmp_path.iterdir())


def test_bad_corpora_are_named(tokens, tmp_path):
    damaged = write_tokens(tmp_path / "damaged", [{"id": "a", "codes": [[0], [1, 32]]}], BOOKS)
    for folders, message in [
        ([tokens, tokens], "given twice"),
        ([write_tokens(tmp_path / "empty", [], BOOKS)], "empty holds no clips"),
        ([damaged], "damaged, codebook 1: tokens run from 1 to 32"),
    ]:
        with pytest.raises(FasttokError, match=message):
            write_report(folders, tmp_path / "a.html")


def test_a_missing_extra_gives_the_install_command(tokens, monkeypatch):
    for name in extra.MODULES[:2]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(FasttokError, match=r"needs jinja2, jiwer; .* pip install '\.\[report\]'"):
        run(tokens)


def test_quality_is_of_the_stored_tokens_against_their_audio(spoken, tiny_model, tmp_path):
    corpus, options = spoken
    result = write_report(corpus.path, tmp_path / "a.html", options).quality
    original = fasttok.load_audio(f"{options.audio}/second.wav", 24_000)
    decoded = fasttok.load(tiny_model).decode(corpus["second.wav"].codes)[: len(original)]
    row = result.ids.index("second.wav")
    for name in ("stoi", "pesq", "mel_distance"):
        expected = getattr(quality, name)(original, decoded.clamp(-1, 1), 24_000)
        assert result.metrics[name].corpora[0].by_clip[row] == pytest.approx(expected, abs=1e-3)
    seconds = result.metrics["utmos"].original.by_clip[row]
    assert seconds == pytest.approx(len(original) / 24_000, abs=1e-3)
    assert 0 < result.metrics["speaker_similarity"].corpora[0].value < 1
    assert "no whisper is not a folder" in result.metrics["wer"].not_measured


def test_error_rates_cover_the_clips_with_a_transcript(spoken, markup, monkeypatch):
    class Recogniser:
        """Hears the transcript in the originals, and nothing afterwards."""

        def __init__(self, *_):
            self.spellings, self.texts = {}, iter([[markup, "stray"], ["", "stray"]])

        def languages(self, waves, _):
            return ["de"] * len(waves)

        def transcribe(self, *_):
            return next(self.texts)

    monkeypatch.setattr(scores, "Whisper", Recogniser)
    corpus, options = spoken
    comparison = reconstruction.reconstruct([corpus], options.audio, options, "cpu")
    wer = scores.score(comparison, options, "cpu", lambda stage: None).metrics["wer"]
    assert (wer.original.value, wer.corpora[0].value, wer.original.clips) == (0, 1, 1)


def test_a_long_clip_is_cut_and_loses_its_transcript(spoken, monkeypatch):
    monkeypatch.setattr(reconstruction, "MAX_SECONDS", 1)
    monkeypatch.setattr(reconstruction, "LONG_SECONDS", 1)
    corpus, options = spoken
    comparison = reconstruction.reconstruct([corpus], options.audio, options, "cpu")
    assert comparison.texts == [None, None]
    assert {len(x) for x in comparison.original.waves + comparison.decoded[0].waves} == {24_000}


def test_the_wrong_audio_codec_or_place_is_refused(spoken, tokens, tiny_model, tmp_path):
    corpus, options = spoken
    (tmp_path / "other.wav").touch()
    ids = [{"id": id, "codes": [[0], [0, 0]]} for id in corpus]
    foreign = write_tokens(tmp_path / "foreign", ids, BOOKS)
    for folders, changes, message in [
        ([corpus.path], {"audio": str(tmp_path / "other.wav")}, "first.flac is not in"),
        ([corpus.path, tokens], {}, "no clip in common"),
        ([corpus.path, foreign], {"models": (tiny_model,) * 2}, "made with other settings"),
    ]:
        with pytest.raises(FasttokError, match=message):
            write_report(folders, tmp_path / "a.html", replace(options, **changes))
    with pytest.raises(FasttokError, match="holds tokens"):
        write_report(corpus.path, f"{corpus.path}/a.html")


def test_latents_are_decoded_and_scored_beside_tokens(spoken, sphere_model, tmp_path):
    tokens, options = spoken
    corpus = fasttok.tokenize_dir(
        options.audio, out=tmp_path / "sphere", model=sphere_model, device="cpu", progress=False
    )
    result = write_report([corpus.path, tokens.path], tmp_path / "a.html", options)
    original = fasttok.load_audio(f"{options.audio}/second.wav", 24_000)
    decoded = fasttok.load(sphere_model).decode(corpus["second.wav"].latents)[: len(original)]
    scored = result.quality.metrics["mel_distance"].corpora[0].by_clip
    expected = quality.mel_distance(original, decoded.clamp(-1, 1), 24_000)
    assert scored[result.quality.ids.index("second.wav")] == pytest.approx(expected, abs=1e-3)
    first, second = json.loads((tmp_path / "a.json").read_text())["corpora"]
    assert first["statistics"]["text"] == second["statistics"]["text"]
    assert first["latents"]["geometry"]["norms"]["mean"] == pytest.approx(8**0.5, abs=1e-3)
    assert "16 whole segments" in first["latents"]["drift_not_measured"]
    assert second["latents"] is None


def test_one_codebook_of_65536_codes(tmp_path):
    rng = np.random.default_rng(0)
    codes = [rng.integers(65_536, size=500) for _ in range(20)]
    clips = ({"id": str(n), "codes": [x]} for n, x in enumerate(codes))
    folder = write_tokens(tmp_path / "wide", clips, [(65_536, 50)])
    (corpus,) = write_report(folder, tmp_path / "a.html", Options(steps=1)).corpora
    assert corpus.statistics.bits_per_second == 800
    assert corpus.statistics.codebooks[0].usage.used == len(np.unique(codes))
    assert corpus.learning.result.loss == pytest.approx(np.log(65_536), abs=0.3)
