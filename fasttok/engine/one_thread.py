"""Runs PyTorch work on one thread an item, so that its sums never follow the thread count."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import torch
from torch import Tensor

_this_thread = threading.local()


def map_on_one_thread_each(
    function: Callable[[Tensor], Tensor], items: Sequence[Tensor], threads: int
) -> list[Tensor]:
    """`function` of each item, `threads` at a time. The largest start first, to end together."""
    if hasattr(_this_thread, "is_worker"):  # a codec within a layer; waiting could never end
        return [function(item) for item in items]
    order = sorted(range(len(items)), key=lambda i: -items[i].numel())
    results = _workers(threads, os.getpid()).map(function, [items[i] for i in order])
    placed = dict(zip(order, results, strict=True))
    return [placed[i] for i in range(len(items))]


@lru_cache(maxsize=1)
def _workers(threads: int, process: int) -> ThreadPoolExecutor:
    """By process, since a forked child has none of its parent's threads."""
    pool, all_started = ThreadPoolExecutor(threads, "fasttok"), threading.Barrier(threads)

    def prepare(_: int) -> None:
        torch.get_num_threads()  # or a thread's first use of torch would reset its count
        torch.set_num_threads(1)
        torch.set_flush_denormal(False)  # threads inherit their maker's mode
        _this_thread.is_worker = True
        all_started.wait()

    own = torch.get_num_threads()
    list(pool.map(prepare, range(threads)))
    torch.set_num_threads(own)  # each thread has its own count, but new ones take the last set
    return pool
