"""Where a clip can be cut so that its audio and its transcript part at the same word."""

import json
import math
import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from fasttok.corpus.segments import SLACK
from fasttok.corpus.sources.fields import Fields, plain
from fasttok.errors import FasttokError

LISTS = ("words", "word_times", "word_timestamps", "alignment", "alignments", "chunks")
WORD = ("word", "text", "symbol")
START = ("start", "start_time", "begin", "timestamp")
ORIGINS = ("clip", "recording", "ignore")
_MAY_HOLD_TIMES = re.compile("|".join(f'"{name}"' for name in LISTS))
_LETTER = re.compile(r"[^\W_]")


class Word(NamedTuple):
    text: str
    start: float | None  # seconds into the clip; aligners leave some words without a time


def timed_words(extra: str | None, origin: float, seconds: float) -> list[Word]:
    """From a row's `extra`. `origin` is the time at which the clip starts."""
    if not extra or not _MAY_HOLD_TIMES.search(extra):
        return []
    fields = json.loads(extra)
    for name in LISTS:
        try:
            words = [*_words(fields.get(name), origin)]
        except FasttokError as error:
            raise FasttokError(f"in its {name}, {error}") from error
        if times := [word.start for word in words if word.start is not None]:
            if min(times) < -SLACK or max(times) > seconds + SLACK:
                raise FasttokError(
                    f"its {name} start from {min(times) + origin:g} to {max(times) + origin:g}, "
                    f"outside the clip's {origin:g} to {origin + seconds:g} s. Times are in "
                    "seconds; set word_times (--word-times) to clip or recording to say from "
                    "where they count, or to ignore"
                )
            return words
    return []


def cuts(text: str, words: list[Word], seconds: float, blocks: int) -> list[tuple[float, int]]:
    """The times and places in `text` that part it into about so many `blocks` of equal length."""
    starts, found = sorted(_starts(text, words)), list[tuple[float, int]]()
    for block in range(1, blocks if starts else 0):
        ideal = seconds * block / blocks
        at = bisect_left(starts, (ideal, 0))
        time, place = min(starts[max(at - 1, 0) : at + 1], key=lambda cut: abs(cut[0] - ideal))
        if not found or (time > found[-1][0] and place > found[-1][1]):
            found.append((time, place))
    return found


def _words(value: Any, origin: float) -> Iterator[Word]:
    if isinstance(value, str) and re.match(r"\s*(\[\s*[\[{]|\{)", value):  # a table's cell
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise FasttokError(f"the text is not valid JSON: {value[:40]!r}") from error
    if isinstance(value, dict):  # tiers, as Lhotse has them
        value = Fields(value).take(("word", "words"))
    for item in value if isinstance(value, list) else ():
        if isinstance(item, dict):
            item = {plain(name): x for name, x in item.items()}
            text, start = (next((item[x] for x in xs if x in item), None) for xs in (WORD, START))
            if text is None:
                raise FasttokError(f"an entry has no word; name it one of {', '.join(WORD)}")
        elif isinstance(item, list) and len(item) > 1:  # the word first or last
            text, start = item[:2] if isinstance(item[0], str) else (item[-1], item[0])
        else:
            continue
        start = start[0] if isinstance(start, list) and start else start
        if type(start) is not float or not math.isfinite(start):
            start = Fields({"start": start}).take_number(("start",))
        yield Word(str(text), None if start is None else start - origin)


def _starts(text: str, words: list[Word]) -> Iterator[tuple[float, int]]:
    """Each word's time and place, if it and the letter before it stand in `text` too.

    Letters alone are compared, since aligners drop case and punctuation and spell numbers out.
    """
    from rapidfuzz.distance import Levenshtein

    places = [match.start() for match in _LETTER.finditer(text)]
    written = "".join(text[place].lower()[0] for place in places)
    spoken = ["".join(c.lower()[0] for c in _LETTER.findall(word.text)) for word in words]
    edges = [0, *accumulate(map(len, spoken))]
    for match in Levenshtein.editops("".join(spoken), written).as_matching_blocks():
        for number in range(bisect_left(edges, match.a + 1), len(words)):
            if edges[number + 1] > match.a + match.size:
                break
            if spoken[number] and (start := words[number].start) is not None:
                letter = match.b + edges[number] - match.a
                before, place = places[letter - 1], places[letter]
                space = text.find(" ", before, place)  # an opening quote goes with its word
                yield start, place if space < 0 else space
