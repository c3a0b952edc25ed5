"""Who may write to an output. Needs no locks, so it works alike on disks and object stores.

A writer puts down its lease first and looks for others second, so two cannot both miss each other.
"""

import json
import os
import random
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from fasttok.corpus.output.folder import Folder
from fasttok.corpus.share import Share
from fasttok.corpus.work import STATE
from fasttok.errors import FasttokError

LEASES = f"{STATE}/leases"
BEAT = 2.0  # seconds between renewals
EXPIRY = 30.0  # seconds of watching a lease not change, after which its holder counts as dead
POLL = 0.1


class OutputBusy(FasttokError):
    pass


class Lease:
    """The right to write one share's shards; or, with no share, to tidy the whole output."""

    def __init__(self, folder: Folder, share: Share | None) -> None:
        self._folder, self._share = folder, share
        self._name = f"{LEASES}/{uuid.uuid4().hex}"
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._lost = False

    def __enter__(self) -> "Lease":
        pause = POLL
        while True:
            while rivals := self._rivals():
                self._outwait(rivals)
            self._write()
            if not self._rivals():
                self._renewer.start()
                return self
            self._folder.remove(self._name)
            pause = min(2 * pause, EXPIRY)  # hundreds of ranks may start at once
            time.sleep(random.SystemRandom().uniform(0, pause))

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()
        self._folder.remove(self._name)

    def check(self) -> None:
        if self._lost or self._folder.read(self._name) is None:
            self._lost = True
            raise FasttokError(
                f"{self._folder.location}: another run took over while this one hung"
            )

    def _write(self) -> None:
        holder = {"host": socket.gethostname(), "processes": _process_table(), "pid": os.getpid()}
        lease = {**holder, "share": self._share, "beat": time.time()}
        self._folder.write(self._name, json.dumps(lease).encode())

    def _renew(self) -> None:
        while not self._released.wait(BEAT) and not self._lost:
            with suppress(Exception):  # `check` tells the writer if the lease is gone
                self.check()
                self._write()

    def _rivals(self) -> dict[str, dict[str, Any]]:
        rivals = {}
        for name in (f"{LEASES}/{name}" for name in self._folder.names(LEASES)):
            if name != self._name and (lease := self._folder.read_json(name)):
                mine, theirs = self._share, lease["share"] and Share(*lease["share"])
                if _has_exited(lease):
                    self._folder.remove(name)
                elif not (mine and theirs and mine.world == theirs.world and mine != theirs):
                    rivals[name] = lease
        return rivals

    def _outwait(self, rivals: dict[str, dict[str, Any]]) -> None:
        """Return once the rivals are gone, or are only tidying. Clocks need not agree."""
        for _ in range(round(EXPIRY / POLL)):
            for name, seen in list(rivals.items()):
                lease = self._folder.read_json(name)
                if lease is None or _has_exited(lease):
                    del rivals[name]
                elif lease != seen and lease["share"]:
                    raise OutputBusy(
                        f"{self._folder.location}: another run is writing here "
                        f"(process {lease['pid']} on {lease['host']})"
                    )
                elif lease != seen:
                    return
            if not rivals:
                return
            time.sleep(POLL)
        for name in rivals:
            self._folder.remove(name)


def _process_table() -> str:
    """Equal for two processes only if each can see the other's process id."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


def _has_exited(lease: dict[str, Any]) -> bool:
    if lease["processes"] == _process_table():
        try:
            os.kill(lease["pid"], 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False
