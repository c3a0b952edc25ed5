"""What generating and scoring share: users' speech as codes, and sequences as one batch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fasttok.corpus.reader import TokenRecord
from fasttok.errors import FasttokError
from fasttok.lm.layout import Ids
from fasttok.lm.vocabulary import Vocabulary

IGNORED = -100  # the label that transformers and cross_entropy skip

Speech = TokenRecord | Tensor | NDArray[Any]


def codes_of(speech: Speech, vocabulary: Vocabulary) -> Ids:
    if isinstance(speech, TokenRecord):
        speech = speech.codes
    return vocabulary.checked_codes(speech.cpu() if isinstance(speech, Tensor) else speech)


def stacked(rows: Sequence[Ids], fill: int, device: torch.device, left: bool = False) -> Tensor:
    """[..., steps] each -> [rows, ..., the most steps]"""
    steps = max(row.shape[-1] for row in rows)
    batch = np.full((len(rows), *rows[0].shape[:-1], steps), fill, np.int64)
    for padded, row in zip(batch, rows, strict=True):
        start = steps - row.shape[-1] if left else 0
        padded[..., start : start + row.shape[-1]] = row
    return torch.from_numpy(batch).to(device)


def by_length(lengths: Sequence[int], batch: int) -> Iterator[list[int]]:
    """Batches of indices that need little padding."""
    if batch < 1:
        raise FasttokError(f"batch is {batch}; it must be 1 or more")
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    return (order[start : start + batch] for start in range(0, len(order), batch))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """A `Trainer` leaves its model in training mode, where dropout acts and no cache is kept."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode
