"""The step loop: whatever blocks the decoders have ready become one step of the model."""

from collections import deque
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import TYPE_CHECKING

import torch

from fasttok.corpus.blocks import Layout
from fasttok.corpus.collector import Collector, Step
from fasttok.corpus.feed import Feed
from fasttok.corpus.staging import staging_for
from fasttok.corpus.work import Emit, Result, Take
from fasttok.engine.runner import Runner, Slot
from fasttok.errors import FasttokError

if TYPE_CHECKING:
    from fasttok.codecs.codec import Codec

MAX_FAILED_STARTS = 3
POLL = 0.02  # seconds


class Slots(dict[int, Slot]):
    """One decoder's slots by lane, made on first use."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def __missing__(self, lane: int) -> Slot:
        slot = self[lane] = self._runner.new_slot()
        return slot


class Scheduler:
    def __init__(self, codec: "Codec", feeds: list[Feed], batch: int, split_channels: bool) -> None:
        self.runner = runner = codec.encode_runner()
        direction = codec.encode_direction()
        self._no_frames = torch.empty(
            0, direction.output_values, dtype=direction.output_dtype, device="cpu"
        ).numpy()
        streams = min(batch, runner.max_slots)
        while len(feeds) > streams:
            feeds.pop().close()
        self.feeds = feeds
        frames = runner.step_frames // len(feeds)
        self.layout = Layout(
            sample_rate=codec.sample_rate,
            frame_size=codec.frame_size,
            frames=max(runner.grain, frames - frames % runner.grain),
            grain=runner.grain,
            lanes=streams // len(feeds),
            split_channels=split_channels,
        )
        self.staging = staging_for(runner.device, self.layout.frames * len(feeds), codec.frame_size)
        self.slots = [Slots(runner) for _ in feeds]
        self._failed_starts = 0

    def run(self, take: Take, emit: Emit, finished: Callable[[], bool]) -> None:
        """Encode the tasks that `take` gives until `finished`. `emit` runs on another thread."""
        collector = Collector(self._no_frames, emit)
        under_way: deque[Step] = deque()
        try:
            for feed in self.feeds:
                feed.start(self.layout, take, collector.put)
            while not finished():
                ready = wait([feed.connection for feed in self.feeds], POLL)
                if ready:
                    step = self._step(
                        [n for n, f in enumerate(self.feeds) if f.connection in ready]
                    )
                    under_way.append(step)
                    for number, _ in step.crashes:
                        self.feeds[number] = Feed()
                        self.feeds[number].start(self.layout, take, collector.put)
                elif not under_way:
                    collector.put(Result())  # lets the writer keep to its clock
                while len(under_way) > (self.staging.lag if ready else 0):
                    step = under_way.popleft()
                    if any(block.lanes for _, block in step.blocks):
                        step.codes = self.staging.fetch()
                    collector.put(step)
                collector.check()
        finally:
            collector.close()
        collector.check()

    def _step(self, ready: list[int]) -> Step:
        step, buffer, used = Step(), self.staging.next_buffer(), 0
        slots: list[Slot] = []
        ended: list[Slot] = []
        frames: list[int] = []
        for number in ready:
            if (received := self.feeds[number].receive()) is None:
                step.crashes.append((number, self._bury(self.feeds[number])))
                ended += self.slots[number].values()
                continue
            block, audio = received
            buffer[used : used + len(audio)] = audio
            self.feeds[number].release()
            used += len(audio)
            slots += map(self.slots[number].__getitem__, block.lanes)
            ended += map(self.slots[number].__getitem__, block.ended)
            frames += block.frames
            step.blocks.append((number, block))
            self._failed_starts = 0
        if used:
            self.staging.download(self.runner.step(slots, frames, self.staging.upload(used)))
        for slot in ended:
            slot.reset()
        return step

    def _bury(self, feed: Feed) -> Result:
        feed.close()
        losses = feed.losses()
        self._failed_starts += not losses.lost
        if self._failed_starts > MAX_FAILED_STARTS * len(self.feeds):
            raise FasttokError(
                f"the audio decoders keep exiting (status {feed.process.returncode}) without work"
            )
        return losses
