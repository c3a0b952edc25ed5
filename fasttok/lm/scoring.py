"""How likely a model finds an ending, spoken or written, after a context."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fasttok.errors import FasttokError
from fasttok.lm.batches import IGNORED, Speech, by_length, codes_of, evaluating, stacked
from fasttok.lm.layout import Ids
from fasttok.lm.sequences import Document, encode
from fasttok.lm.vocabulary import Vocabulary

if TYPE_CHECKING:
    from fasttok.lm.model import SpeechLM

BATCH = 8

Block = Speech | str
Pairs = Sequence[tuple[Block | None, Block]]  # a context and an ending


def score(model: "SpeechLM", pairs: Pairs, mean: bool) -> Tensor:
    nats, tokens = stream_losses(model, pairs)
    return -nats.sum(1) / tokens if mean else -nats.sum(1)


@torch.no_grad()
def stream_losses(model: "SpeechLM", pairs: Pairs) -> tuple[Tensor, Tensor]:
    """Each ending's nats [pairs, 1 + codebooks], and its number of tokens [pairs].

    The two of a pair are consecutive blocks, as in the interleaved task. Markers are not scored.
    """
    rows, pad = [_row(*pair, model.vocabulary) for pair in pairs], model.vocabulary.markers.pad
    nats = torch.zeros(len(rows), 1 + len(model.vocabulary.sizes))
    with evaluating(model):
        for chosen in by_length([ids.shape[1] for ids, _ in rows], BATCH):
            ids = stacked([rows[n][0] for n in chosen], pad, model.device)
            labels = stacked([rows[n][1] for n in chosen], IGNORED, model.device)
            nats[chosen] = model(ids, labels).losses.sum(2).cpu()
    return nats, torch.tensor([(labels != IGNORED).sum() for _, labels in rows])


def _row(context: Block | None, ending: Block, vocabulary: Vocabulary) -> tuple[Ids, Ids]:
    blocks = [
        vocabulary.require_text("scoring text").encode(x)
        if isinstance(x, str)
        else codes_of(x, vocabulary)
        for x in ([ending] if context is None else [context, ending])
    ]
    if not blocks[-1].size:
        raise FasttokError("an ending is empty")
    ids, loss_mask, _ = encode([Document("interleaved", blocks, len(blocks) - 1)], vocabulary)
    return ids, np.where(loss_mask & (ids < vocabulary.markers.pad), ids, IGNORED)
