"""SeedTTS-eval's lists, and its rule for counting errors."""

import os
import string
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jiwer
import regex
import zhon.hanzi

from fasttok.analysis.recognition import simplified
from fasttok.corpus import storage
from fasttok.corpus.sources import fields
from fasttok.corpus.sources.text import read_lines
from fasttok.corpus.work import AUDIO_EXTENSIONS
from fasttok.errors import FasttokError

# By the number of fields. A fifth, the ground truth's audio, is not scored.
LAYOUTS = {2: "name|text", 3: "name|text|prompt audio", 4: "name|prompt text|prompt audio|text"}
BY_CHARACTER = ("zh", "yue", "ja", "th", "lo", "km", "my", "bo")
_NAME_TITLES = {"name", "utt", *fields.ID, *fields.PATH}
_UNSCORED = dict.fromkeys(map(ord, (string.punctuation + zhon.hanzi.punctuation).replace("'", "")))


@dataclass(frozen=True)
class Utterance:
    name: str
    audio: str  # what was generated
    prompt: str | None = None
    text: str | None = None  # what it should say


def read_list(path: storage.PathLike, generated: storage.PathLike) -> list[Utterance]:
    """Prompts lie relative to the list, and each line's audio is NAME.wav in `generated`."""
    location, folder = storage.absolute(path), storage.absolute(generated)
    if not os.path.isfile(location):
        raise FasttokError(f"{path} is not a file; give a list such as en/meta.lst")
    if not os.path.isdir(folder):
        raise FasttokError(f"{generated} is not a folder; give the one that holds each NAME.wav")
    utterances: dict[str, Utterance] = {}
    layout = None
    for number, cells in _rows(location):
        try:
            layout = layout or min(len(cells), max(LAYOUTS))
            name, prompt, text = _parsed(cells, layout)
            if name in utterances:
                raise FasttokError(f"{name} is listed twice")
        except FasttokError as error:
            raise FasttokError(f"{path}, line {number}: {error}") from None
        prompt = prompt and str(Path(location).parent / prompt)
        utterances[name] = Utterance(name, _audio_of(folder, name), prompt, text)
    if not utterances:
        raise FasttokError(f"{path} has no line of the form {LAYOUTS[4]}, with | or tabs between")
    return list(utterances.values())


def language_of(text: str) -> str:
    """The benchmark has two languages."""
    return "zh" if regex.search(r"\p{Han}", text) else "en"


def error_rate(text: str, heard: str, language: str) -> float:
    """One utterance's edits over its length: in characters for Chinese, and otherwise in words.

    Punctuation is deleted, but for the plain apostrophe. Numbers and spellings stay as written.
    """
    if language == "zh":
        heard = simplified(heard)
    expected, found = (_units(x, language) for x in (text, heard))
    if not expected:
        raise FasttokError("the text holds no words")
    return float(jiwer.wer(" ".join(expected), " ".join(found)))


def _units(text: str, language: str) -> list[str]:
    text = unicodedata.normalize("NFC", text).translate(_UNSCORED)
    return list("".join(text.split())) if language in BY_CHARACTER else text.lower().split()


def _rows(location: str) -> Iterator[tuple[int, list[str]]]:
    """Without empty rows, or a title and a header above the first entry."""
    separator = None
    for number, line in enumerate(read_lines(location), 1):
        mark = separator or ("|" if "|" in line else "\t")
        cells = [_unquoted(cell.strip()) for cell in line.split(mark)]
        while cells and not cells[-1]:
            cells.pop()
        if cells and (separator or (len(cells) > 1 and not _is_header(cells))):
            separator = mark
            yield number, cells


def _is_header(cells: list[str]) -> bool:
    return fields.plain(cells[0]) in _NAME_TITLES and not any(map(_is_audio, cells))


def _parsed(cells: list[str], layout: int) -> tuple[str, str | None, str]:
    has_truth = layout == 4 and len(cells) == 5 and _is_audio(cells[4])
    if len(cells) - has_truth != layout:
        raise FasttokError(
            f"it has {len(cells)} field{'s' * (len(cells) > 1)}, and this list's lines are "
            f"{LAYOUTS[layout]}; a text cannot hold the separator"
        )
    name, text = cells[0].replace("\\", "/"), cells[3 if layout == 4 else 1]
    prompt = cells[2].replace("\\", "/") if layout > 2 else None
    if prompt is not None and not _is_audio(prompt):
        raise FasttokError(f"its third field, {prompt[:80]!r}, must name the prompt's audio file")
    if not name or not _units(text, "en"):
        raise FasttokError(f"it needs a name, and a text with words: {LAYOUTS[layout]}")
    return os.path.splitext(name)[0] if _is_audio(name) else name, prompt, text


def _audio_of(folder: str, name: str) -> str:
    paths = [f"{folder}/{name}{extension}" for extension in (*AUDIO_EXTENSIONS, ".WAV")]
    return next(filter(os.path.isfile, paths), f"{folder}/{name}.wav")


def _is_audio(cell: str) -> bool:
    return cell.lower().endswith(AUDIO_EXTENSIONS)


def _unquoted(cell: str) -> str:
    return cell[1:-1].strip() if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell
