"""A small CTC probe: how much of the text can be read from one stream of tokens alone."""

import math
import re
import string

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from fasttok.analysis.recognition import error_rates

ALPHABET = "_ '" + string.ascii_lowercase  # the first is CTC's blank
OUTPUT_RATE = 37.5  # a second, whatever the stream's rate: fast speech has 20 characters
CONTEXT = 0.16  # seconds on each side
WIDTH, STEPS, BATCH, DROPOUT = 96, 600, 6, 0.4
BLANK_PENALTY = math.log(2)  # where it is unsure, the likeliest path alone drops characters


class Probe(nn.Module):
    def __init__(self, size, rate):
        super().__init__()
        self.outputs, reach = round(OUTPUT_RATE / rate), round(CONTEXT * rate)
        self.embed = nn.Embedding(size, WIDTH)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.convs = nn.Sequential(
            nn.Dropout(DROPOUT),
            nn.Conv1d(WIDTH, WIDTH, 2 * reach + 1, padding=reach),
            nn.GELU(),
            nn.Dropout(DROPOUT),
            nn.Conv1d(WIDTH, self.outputs * len(ALPHABET), 1),
        )

    def forward(self, tokens):
        """[B, T] -> log-probabilities [B, T * outputs, characters]"""
        scores = self.convs(self.embed(tokens).mT).mT
        return scores.reshape(len(tokens), -1, len(ALPHABET)).log_softmax(2)

    def loss(self, examples):
        """In nats a character."""
        streams, texts = zip(*examples, strict=True)
        targets = [torch.tensor([ALPHABET.index(c) for c in _spelled(text)]) for text in texts]
        return nn.functional.ctc_loss(
            self(pad_sequence(streams, batch_first=True)).transpose(0, 1),
            torch.cat(targets),
            [len(stream) * self.outputs for stream in streams],
            [len(target) for target in targets],
            zero_infinity=True,
        )

    def read(self, stream):
        scores = self(stream[None])[0]
        scores[:, 0] -= BLANK_PENALTY
        best = scores.argmax(1).unique_consecutive()
        return "".join(ALPHABET[i] for i in best.tolist() if i)


def _spelled(text):
    return re.sub(f"[^{ALPHABET[1:]}]", "", text.lower())


def probe(train, held_out, size, rate, seed):
    """Both sets are pairs of tokens and text. Gives the held-out character error and loss."""
    torch.manual_seed(seed)
    model = Probe(size, rate)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.3, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=STEPS)
    for picks in torch.randint(len(train), (STEPS, BATCH)).tolist():
        optimizer.zero_grad()
        model.loss([train[i] for i in picks]).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        model.eval()
        read = [model.read(stream) for stream, _ in held_out]
        cer = error_rates([_spelled(text) for _, text in held_out], read).cer
        return cer, model.loss(held_out).item()
