"""What passes between the stages: tasks go out, results come back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, BinaryIO, NamedTuple

from numpy.typing import NDArray

AUDIO_EXTENSIONS = (
    *(".wav", ".flac", ".mp3", ".opus", ".ogg", ".m4a", ".aac", ".ac3", ".aif", ".aifc", ".aiff"),
    *(".amr", ".ape", ".au", ".caf", ".m4b", ".mka", ".mkv", ".mov", ".mp2", ".mp4", ".oga"),
    *(".rf64", ".shn", ".sph", ".spx", ".tta", ".w64", ".wave", ".webm", ".wma", ".wv", ".3gp"),
)
STATE = "__fasttok__"  # in an output folder; Arrow, Spark and Hugging Face datasets skip this name
MAX_ARCHIVE_CLIPS = 1 << 32

Codes = NDArray[Any]  # an encode runner's rows: int32 codes, or float32 parameters of latents


def stamp_of(*facts: object) -> int:
    """A 64-bit digest of everything that a row is made from. Resuming skips known stamps."""
    digest = blake2b(ascii(facts).encode(), digest_size=8).digest()
    return min(int.from_bytes(digest, "little", signed=True), 2**63 - 1 - MAX_ARCHIVE_CLIPS)


def printable(text: str) -> str:
    """`text` as valid Unicode: the bytes of a name that is not UTF-8 are spelled \\xNN."""
    if text.isascii():
        return text
    try:
        return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
    except UnicodeEncodeError:  # half of a surrogate pair, which JSON can spell
        return text.encode("utf-8", "backslashreplace").decode()


@dataclass(slots=True)
class Clip:
    """The part of a recording that becomes a row."""

    id: str
    stamp: int = 0
    text: str | None = None
    speaker: str | None = None
    extra: str | None = None  # the source's other fields, as a JSON object
    offset: float | None = None  # seconds
    duration: float | None = None
    channel: int | None = None


@dataclass(slots=True)
class Recording:
    """One audio file, which is decoded once for all its clips."""

    name: str
    audio: str | BinaryIO  # a path or URL, or the open member of an archive
    clips: list[Clip]
    size: int = 0  # bytes
    transcript: str | None = None  # the path or URL of a text file
    problem: str | None = None  # why it cannot be read, if the listing already knows


@dataclass
class Archive(ABC):
    """A file of many recordings. Its n-th clip has the stamp `stamp + n`."""

    name: str
    location: str
    size: int
    stamp: int

    @abstractmethod
    def recordings(self, wants: Callable[[Clip], bool]) -> Iterator[Recording]:
        """Every recording in order, with one clip each. Unwanted clips need no audio."""


@dataclass
class Task:
    """What one decoder takes at a time."""

    number: int
    unit: list[Recording] | Archive
    skip: set[int] = field(default_factory=set)  # stamps of the clips that are settled
    fatal: set[int] = field(default_factory=set)  # stamps of the clips that crash a decoder
    only: set[str] | None = None  # the ids to do, if not all

    def wants(self, clip: Clip) -> bool:
        is_chosen = self.only is None or printable(clip.id) in self.only
        return is_chosen and clip.stamp not in self.skip

    @property
    def size(self) -> int:
        return self.unit.size if isinstance(self.unit, Archive) else sum(r.size for r in self.unit)


class Row(NamedTuple):
    """A row of a shard, but for its codes."""

    id: str
    num_samples: int
    text: str | None
    speaker: str | None
    recording: str
    offset: float
    channel: int | None
    source_rate: int
    extra: str | None
    stamp: int


class Failure(NamedTuple):
    id: str
    reason: str
    unit: str  # the recording or archive, which decides whose share it is
    evicts: bool  # the audio was read and is bad, so an older row of this id is out of date


@dataclass
class Result:
    """What became of some tasks since the last result."""

    rows: list[Row] = field(default_factory=list)
    codes: list[Codes] = field(default_factory=list)  # for each row: [frames, a frame's codes]
    failures: list[Failure] = field(default_factory=list)
    settled: list[tuple[int, int]] = field(default_factory=list)  # task number and clip stamp
    archives: dict[int, int] = field(default_factory=dict)  # read to the end: stamp -> clips
    finished: list[int] = field(default_factory=list)  # task numbers
    lost: list[int] = field(default_factory=list)  # tasks whose decoder or worker died
    suspect: int | None = None  # the stamp of what that decoder was reading
    seconds: float = 0.0  # of audio encoded
    size: int = 0  # bytes of input read


Take = Callable[[], Task | None]  # waits for a task; None when there will be no more
Emit = Callable[[Result], None]
