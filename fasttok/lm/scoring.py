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


@torch.no_grad()
def score(model: "SpeechLM", pairs: Sequence[tuple[Block | None, Block]], mean: bool) -> Tensor:
    """The two are consecutive blocks, as in the interleaved task. Markers are not scored."""
    rows, pad = [_row(*pair, model.vocabulary) for pair in pairs], model.vocabulary.markers.pad
    scores = torch.zeros(len(rows))
    with evaluating(model):
        for chosen in by_length([ids.shape[1] for ids, _ in rows], BATCH):
            ids = stacked([rows[n][0] for n in chosen], pad, model.device)
            labels = stacked([rows[n][1] for n in chosen], IGNORED, model.device)
            sums = -model(ids, labels).losses.sum((1, 2))
            scores[chosen] = (sums / (labels != IGNORED).sum((1, 2)) if mean else sums).cpu()
    return scores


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
