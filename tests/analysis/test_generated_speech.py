"""Segment similarities, SeedTTS-eval lists, and `fasttok drift`."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import typer
from metric_models import save_speaker_model

from fasttok import FasttokError
from fasttok.analysis import generation
from fasttok.analysis.predictors import SpeakerModel
from fasttok.analysis.seedtts import Utterance, error_rate, read_list
from fasttok.analysis.similarity import segment_similarity
from fasttok.cli.drift import drift

SAMPLES = Path(__file__).parents[2] / "samples"
LINE = "a|The prompt.|wavs/p.wav|Say this, please."


def speech(angles, rate=16_000, seconds=3):
    """To the small speaker model, each segment's voice lies at its angle from that of angle 0."""
    tone = np.sin(np.arange(round(seconds * rate)) * 2 * np.pi * 100 / rate)
    parts = [np.where(tone > 0, np.cos(a + 0.2), np.sin(a + 0.2)) * tone for a in angles]
    return np.concatenate(parts).astype(np.float32)


@pytest.fixture(scope="module")
def speaker_model(tmp_path_factory):
    return save_speaker_model(tmp_path_factory.mktemp("speaker") / "speaker.onnx")


@pytest.fixture
def run(speaker_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = typer.Typer()
    app.command()(drift)
    for folder in ("made", "set/wavs"):
        Path(folder).mkdir(parents=True)
    soundfile.write("set/wavs/p.wav", speech([0], 24_000), 24_000)
    return lambda *arguments: app(
        ["--speaker-model", speaker_model, "--device", "cpu", *arguments], standalone_mode=False
    )


@pytest.mark.parametrize("rate", [16_000, 24_000])
def test_the_first_nine_segments_count(speaker_model, rate):
    angles = np.arange(1, 12) / 10
    model, expected = SpeakerModel(speaker_model), np.cos(angles[:9])
    found = segment_similarity(speech(angles, rate), speech([0], 8000), rate, model, 8000)
    assert found.segments == pytest.approx(expected, abs=2e-3)
    assert [found.f_sim, found.l_sim, found.m_sim, found.sim_late] == pytest.approx(
        [expected[0], expected[8], expected.mean(), expected[6:].mean()], abs=2e-3
    )


def test_a_short_clip_has_only_its_whole_segments(speaker_model):
    model = SpeakerModel(speaker_model)
    found = segment_similarity(speech([0, 0.5, 1])[:-1], speech([0]), 16_000, model)
    assert (found.l_sim, found.sim_late) == (pytest.approx(np.cos(0.5)), None)
    with pytest.raises(FasttokError, match=r"lasts 2\.00 s"):
        segment_similarity(speech([0], seconds=2), speech([0]), 16_000, model)


@pytest.mark.parametrize(
    ("text", "heard", "language", "expected"),
    [
        ("Well, “THAT” is it…", " well that  is it.", "en", 0),
        ("twenty-one dogs", "21 dogs", "en", 1 / 2),
        ("a well-known fact", "a well known fact", "en", 2 / 3),
        ("it's here", "its here", "en", 1 / 2),
        ("no", "one two three", "en", 3),
        ("two words", "", "en", 1),
        ("我们说话\uff0c好吗\uff1f", "我們 說話,好", "zh", 1 / 6),
        ("用AI", "用ai", "zh", 2 / 3),
    ],
)
def test_errors_are_counted_by_the_benchmarks_rule(text, heard, language, expected):
    assert error_rate(text, heard, language) == pytest.approx(expected)


@pytest.mark.parametrize(
    "content",
    [
        LINE,
        f"{LINE}|wavs/truth.wav",
        "a.wav|Say this, please.|wavs/p.wav",
        f"\ufeffEnglish set\r\n\r\nFile name|prompt|audio|text\r\n{LINE}|\r\n||||\r\n",
        LINE.replace("|", " | ").replace("/", "\\"),
        "\t".join(f'"{cell}"' for cell in LINE.split("|")),
    ],
)
def test_a_list_as_people_save_it(tmp_path, content):
    (tmp_path / "meta.lst").write_bytes(content.encode())
    expected = Utterance("a", f"{tmp_path}/a.wav", f"{tmp_path}/wavs/p.wav", "Say this, please.")
    assert read_list(tmp_path / "meta.lst", tmp_path) == [expected]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b,p.wav,c", "has no line of the form"),
        (f"{LINE}\n{LINE}", "line 2: a is listed twice"),
        (f"{LINE} Yes|no.", "line 1: it has 5 fields"),
        (f"{LINE}\nb|The prompt.|wavs/p.wav", "line 2: it has 3 fields"),
        (f"{LINE}\nthe rest of its text", "line 2: it has 1 field,"),
        ("a|wavs/p.wav|The prompt.|Say this.", "must name the prompt's audio"),
        ("a|...", "a text with words"),
    ],
)
def test_a_line_that_could_be_misread_is_refused(tmp_path, content, message):
    (tmp_path / "meta.lst").write_text(content)
    with pytest.raises(FasttokError, match=f"meta.lst.*{message}"):
        read_list(tmp_path / "meta.lst", tmp_path)


def test_a_folder_against_one_prompt(run, capsys):
    soundfile.write("made/long.flac", speech([0.5] * 8 + [1]), 16_000)
    soundfile.write("made/short.wav", speech([0]), 16_000)
    for _ in range(2):
        run("made", "--prompt", "set/wavs/p.wav", "--out", "a.json")
    scores = json.loads(Path("a.json").read_text())
    assert scores["metrics"]["l_sim"]["value"] == pytest.approx((np.cos(1) + 1) / 2, abs=1e-3)
    assert [segment["clips"] for segment in scores["segments"]] == [2] + [1] * 8
    shown = " ".join(capsys.readouterr().out.split())
    assert f"SIM_late {(2 * np.cos(0.5) + np.cos(1)) / 3:.3f} 1 clip" in shown
    assert "1 of 2 clips are under 27 s" in shown


def test_a_list_gives_means_over_utterances_and_names_what_is_missing(run, monkeypatch, capsys):
    class Recogniser:
        def __init__(self, *_):
            pass

        def transcribe(self, waves, rate, languages):
            return [{"en": "one", "zh": "你好"}[language] for language in languages]

    monkeypatch.setattr(generation, "Whisper", Recogniser)
    texts = {"a": "One.", "b": "One two three four", "c": "你好吗", "empty": "one", "gone": "x"}
    Path("set/meta.lst").write_text("\n".join(f"{n}|p|wavs/p.wav|{x}" for n, x in texts.items()))
    for name in ("a", "b", "c", "empty"):
        soundfile.write(f"made/{name}.wav", speech([1], seconds=int(name != "empty")), 16_000)
    with pytest.raises(FasttokError, match="2 of 5 clips"):
        run("made", "--list", "set/meta.lst", "--out", "a.json")
    metrics = json.loads(Path("a.json").read_text())["metrics"]
    assert {name: (score["value"], score["clips"]) for name, score in metrics.items()} == {
        "wer": (pytest.approx((0 + 3 / 4 + 1) / 3), 3),
        "cer": (pytest.approx(1 / 3), 1),
        "similarity": (pytest.approx(np.cos(1), abs=1e-3), 3),
    }
    assert "gone.wav" in capsys.readouterr().err


def test_whisper_scores_a_list_whose_speaker_model_is_missing(run, whisper_model, capsys):
    Path("set/meta.lst").write_text("second|p|wavs/p.wav|The same file gives the same tokens.")
    arguments = "--whisper", whisper_model, "--speaker-model", "./gone.onnx", "--out", "a.json"
    run(str(SAMPLES), "--list", "set/meta.lst", *arguments)
    assert 0 < json.loads(Path("a.json").read_text())["metrics"]["wer"]["value"] < 0.6
    assert "similarities were not measured" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("made", "either --prompt"),
        ("made --prompt set/wavs/p.wav", "made holds no generated audio"),
        ("set --prompt set/wavs/p.wav", "set holds no generated audio"),
        ("made --list gone.lst", "gone.lst is not a file"),
        ("made set --list mine.json", "the one folder"),
        ("set --prompt gone.wav", "no clip can be scored: gone.wav"),
        ("set --prompt p.wav --speaker-model ./gone", "--speaker-model names another"),
        ("set --prompt p.wav --out mine.json", "mine.json exists"),
    ],
)
def test_bad_arguments_are_named(run, arguments, message):
    Path("mine.json").write_text("mine")
    with pytest.raises(FasttokError, match=message):
        run(*arguments.split())
