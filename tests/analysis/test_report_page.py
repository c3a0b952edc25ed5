"""The page, in Chromium."""

import io
import shutil

import numpy as np
import pytest
from fake_corpus import spoken_latents, write_latents, write_tokens, zipf_tokens
from playwright.sync_api import sync_playwright

from fasttok.analysis import plots
from fasttok.analysis.options import Options
from fasttok.analysis.report import write_report

NAMES = "chromium", "chromium-browser", "google-chrome"
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture(scope="module")
def browser():
    if not (path := next(filter(None, map(shutil.which, NAMES)), None)):
        pytest.skip("there is no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    """A sound corpus, a collapsed one with other text, and one of a single token."""
    root, rng = tmp_path_factory.mktemp("compared"), np.random.default_rng(0)
    sound = (
        {"id": str(n), "codes": [zipf_tokens(rng, 64, 200)], "text": "a b c", "speaker": str(n % 5)}
        for n in range(20)
    )
    collapsed = ({"id": str(n), "codes": [[3] * 100], "text": "other"} for n in range(9))
    folders = [
        write_tokens(root / "sound", sound, [(64, 12.5)]),
        write_tokens(root / ("collapsed_" * 8), collapsed, [(64, 6.25)]),
        write_tokens(root / "tiny", [{"id": "a", "codes": [[1]]}], [(64, 12.5)]),
    ]
    return root / "a.html", write_report(folders, root / "a.html", Options(steps=3))


@pytest.fixture(scope="module")
def with_audio(spoken, tmp_path_factory):
    corpus, options = spoken
    path = tmp_path_factory.mktemp("page") / "<i>.html"
    return path, write_report(corpus.path, path, options)


def opened(browser, path):
    """Without the page's security policy, so that escaping alone is what is tested."""
    page, events = browser.new_page(bypass_csp=True), []
    page.on("request", lambda request: events.append(request.url))
    page.goto(path.as_uri())
    assert [url for url in events if not url.startswith("data:")] == [path.as_uri()]
    for width in (360, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


def row(page, title):
    return page.locator(f"tr:has(th:text-is('{title}')) td").all_inner_texts()


def test_corpora_stand_side_by_side(browser, compared):
    path, report = compared
    page = opened(browser, path)
    assert page.evaluate("[...document.images].map(x => x.naturalWidth > 0)") == [True] * 10
    assert row(page, "Tokens per second") == ["12.50", "6.25", "12.50"]
    losses = [f"{corpus.learning.result.loss:.2f}" for corpus in report.corpora[:2]]
    assert row(page, "Held-out nats per token") == [*losses, "\N{EN DASH}"]
    slope = report.corpora[0].statistics.codebooks[0].ngrams[0].slope
    assert f"\N{MINUS SIGN}{-slope:.2f}" in page.locator("figure").first.inner_text()
    text = page.inner_text("body")
    for words in ("not hold the same audio", "tiny: not measured", "Text of sound", "--audio"):
        assert words in text


def test_markup_in_transcripts_ids_and_names_stays_text(browser, with_audio, markup):
    page = opened(browser, with_audio[0])
    assert page.inner_text("blockquote") == page.inner_text(".examples") == markup
    assert '"><b>first.flac' in page.locator("h4").all_inner_texts()
    assert page.title() == "fasttok report: <b>$x^{$ 语音"
    assert page.locator("script, [onerror], bdi b, h4 b, footer i").count() == 0


def test_clips_load_under_the_pages_policy_and_missing_models_show(browser, with_audio):
    path, report = with_audio
    page = browser.new_page()
    page.goto(path.as_uri())
    assert page.evaluate("[...document.images].every(x => x.naturalWidth > 0)")
    players = page.locator("audio")
    while not players.evaluate_all("all => all.every(x => x.readyState || x.error)"):
        page.wait_for_timeout(50)
    seconds = players.evaluate_all("all => all.map(x => x.duration)")
    assert sum(seconds) == pytest.approx(2 * report.quality.seconds, abs=0.01)
    assert row(page, "WER ↓") == ["not measured"]
    assert "--whisper names another model" in page.inner_text("#quality")
    assert row(page, "STOI ↑")[1].startswith(
        f"{report.quality.metrics['stoi'].corpora[0].value:.3f}"
    )


def test_figures_for_scripts(compared):
    corpus = compared[1].corpora[0]
    curves, result = corpus.statistics.codebooks[0].ngrams, corpus.learning.result
    ngrams = plots.rank_frequency_figure({"a": curves[:2]}, corpus.statistics.text.ngrams)
    assert list(ngrams.axes[1].lines[0].get_xdata()) == curves[1].ranks
    learning = plots.learning_figure({"a": result})
    assert learning.axes[1].lines[0].get_ydata()[0] == result.unigram_loss_per_second
    usage, file = plots.usage_figure({"a": curves[0]}), io.BytesIO()
    usage.savefig(file)
    assert file.getvalue().startswith(b"\x89PNG")


def test_latents_stand_beside_tokens(browser, markup, tmp_path):
    sphere = spoken_latents(24, 6, 200, sphere=True)
    named = (clip | {"speaker": markup + clip["speaker"]} for clip in sphere)
    unnamed = (clip | {"speaker": None} for clip in spoken_latents(3, 1, 10))
    folders = [
        write_latents(tmp_path / "<b>sphere", named, "sphere", 6, rate=5.0),
        write_tokens(tmp_path / "tokens", [{"id": "a", "codes": [[1, 2]]}], [(64, 12.5)]),
        write_latents(tmp_path / "few", unnamed, "gaussian", 6),
    ]
    report = write_report(folders, tmp_path / "a.html", Options(drift_steps=2))
    page, latents, dash = opened(browser, tmp_path / "a.html"), report.corpora[0].latents, "\u2013"
    assert page.evaluate("[...document.images].map(x => x.naturalWidth > 0)") == [True] * 15
    assert row(page, "Latents per second") == ["5.00", dash, "25.00"]
    assert row(page, "Tokens") == [dash, "2", dash]
    assert row(page, "Codes") == ["64"]
    assert row(page, "Silhouette by speaker") == [f"{latents.geometry.map.silhouette:.3f}", dash]
    assert row(page, "Norm, last segment") == [f"{latents.drift.free.norm[-1]:.3f}", dash]
    assert row(page, "re-projected")[:2] == ["1.000", dash]
    assert "few: not measured: drift needs" in page.inner_text("#drift")
    assert page.locator("script, [onerror], bdi b").count() == 0


def test_latents_alone_have_no_sections_on_tokens(browser, tmp_path):
    unnamed = (clip | {"speaker": None} for clip in spoken_latents(8, 1, 10))
    folder = write_latents(tmp_path / "a", unnamed, "sigma", 6)
    write_report(folder, tmp_path / "a.html", Options(codebook=3, drift_steps=0))
    page = opened(browser, tmp_path / "a.html")
    titles = ["Corpora", "Latent geometry", "Latent drift", "Reconstruction"]
    assert page.locator("h2").all_inner_texts() == titles
    for words in ("8 clips. No two speakers", "--drift-steps is 0"):
        assert words in page.inner_text("main")
    assert "Concentration" not in page.inner_text("table >> nth=1")
