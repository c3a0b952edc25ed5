"""A folder in which one process at a time prepares files, out of readers' sight."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fasttok.errors import FasttokError


@contextmanager
def draft_for(target: Path, wait: bool) -> Iterator[Path]:
    """An empty folder beside `target`. The next use clears whatever a killed process left in it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft, lock = (target.with_name(f".{target.name}.{end}") for end in ("draft", "lock"))
    try:
        held = FileLock(lock).acquire(timeout=-1 if wait else 0)
    except Timeout:
        raise FasttokError(f"another process is writing {target}") from None
    with held:
        try:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            lock.unlink(missing_ok=True)


def sync(folder: Path) -> None:
    """Its files must be on disk before they take their names."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
