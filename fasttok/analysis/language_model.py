"""How well a fresh, small language model learns one stream of tokens."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from fasttok.analysis.options import Options
from fasttok.analysis.usage import checked_tokens
from fasttok.errors import FasttokError

WIDTH = 128
DROPOUT = 0.4
LEARNING_RATE = 5e-3
WEIGHT_DECAY = 0.1
BATCH, WINDOW = 16, 64  # rows of tokens in a step
CHECKS = 20  # points on the curve
PATIENCE = 3  # checks without a better validation loss
SCORED_WINDOW = 256
MAX_CLASSES = 4096  # rarer codes share a class, and are told apart by their frequencies
PRIOR = 0.5  # added to each code's count
VALIDATION_SHARE, MAX_VALIDATION_TOKENS = 0.1, 8192
HELD_OUT_SHARE = 0.15
MIN_TOKENS = 100
_PADDING = -100  # what cross_entropy ignores


@dataclass(frozen=True)
class Learnability:
    """Losses are on the held-out clips, in nats per token unless their name says otherwise."""

    loss: float  # at the step that was best on a validation part of the training clips
    unigram_loss: float  # of the training clips' code frequencies alone
    uniform_loss: float  # of guessing: log(codebook size)
    loss_per_second: float
    unigram_loss_per_second: float
    rate: float  # tokens per second
    train_tokens: int
    held_out_tokens: int
    best_step: int
    steps: list[int]  # the learning curve
    losses: list[float]


def learnability(
    train: Iterable[ArrayLike],
    held_out: Iterable[ArrayLike],
    size: int,
    rate: float,
    steps: int = Options.steps,
    seed: int = 0,
) -> Learnability:
    """Train a one-layer GRU on the CPU and score it on other speakers' clips.

    Each clip is a 1-D array from one codebook of `size` codes, at its own `rate` a second. The
    model starts as the unigram model, and stops early once it overfits.
    """
    train_clips, held_clips = ([checked_tokens(x, size) for x in xs] for xs in (train, held_out))
    train_tokens, held_tokens = (sum(map(len, clips)) for clips in (train_clips, held_clips))
    if train_tokens < MIN_TOKENS or not held_tokens:
        raise FasttokError(
            f"a language model needs at least {MIN_TOKENS} tokens to train on and some to score, "
            f"not {train_tokens} and {held_tokens}"
        )
    shuffled = [train_clips[i] for i in np.random.default_rng(seed).permutation(len(train_clips))]
    cut = train_tokens - min(round(train_tokens * VALIDATION_SHARE), MAX_VALIDATION_TOKENS)
    classes = _Classes(np.concatenate(shuffled)[:cut], size)
    pairs, held_pairs = classes.pairs(shuffled), classes.pairs(held_clips)
    rare_loss = classes.loss_within(np.concatenate(held_clips))

    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        curve, best_step = _fit(_Model(classes.shares), pairs[:cut], pairs[cut:], held_pairs, steps)
    curve = {step: loss + rare_loss for step, loss in curve.items()}
    return Learnability(
        loss=curve[best_step],
        unigram_loss=curve[0],
        uniform_loss=float(np.log(size)),
        loss_per_second=curve[best_step] * rate,
        unigram_loss_per_second=curve[0] * rate,
        rate=rate,
        train_tokens=cut,
        held_out_tokens=held_tokens,
        best_step=best_step,
        steps=list(curve),
        losses=list(curve.values()),
    )


def held_out_speakers(speakers: Sequence[str], seed: int = 0) -> set[str]:
    """Speakers with about 15% of the clips, given each clip's. The clips' order plays no part."""
    clips, chosen, taken = Counter(speakers), set(), 0
    for speaker in sorted(clips, key=lambda name: lot(name, seed)):
        if taken < HELD_OUT_SHARE * len(speakers) and 2 * (taken + clips[speaker]) <= len(speakers):
            chosen.add(speaker)
            taken += clips[speaker]
    return chosen


def lot(name: str, seed: int) -> int:
    """A random number that is the same for this name in every corpus and process."""
    return int.from_bytes(hashlib.blake2b(f"{seed}:{name}".encode(), digest_size=8).digest())


class _Classes:
    """What the model predicts: the commonest codes, and one class for all the others."""

    def __init__(self, tokens: NDArray[np.int32], size: int) -> None:
        counts = np.bincount(tokens, minlength=size) + PRIOR
        ranks = np.argsort(np.argsort(-counts, kind="stable"))
        self._of = np.minimum(ranks, min(MAX_CLASSES - 1, (counts > PRIOR).sum()))
        totals = np.bincount(self._of, counts)
        self._within = counts / totals[self._of]
        self.shares = torch.from_numpy(totals / totals.sum()).float()

    def loss_within(self, tokens: NDArray[np.int32]) -> float:
        return float(-np.log(self._within[tokens]).mean())

    def pairs(self, clips: list[NDArray[np.int32]]) -> Tensor:
        """[tokens, 2]: each token's predecessor, or a mark where a clip starts, and the token."""
        targets = self._of[np.concatenate(clips)]
        inputs = np.roll(targets, 1)
        inputs[np.cumsum([0, *map(len, clips)]) % len(targets)] = len(self.shares)
        return torch.from_numpy(np.stack([inputs, targets], axis=1))


class _Model(nn.Module):
    def __init__(self, shares: Tensor) -> None:
        super().__init__()
        self.embed = nn.Embedding(len(shares) + 1, WIDTH)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.drop = nn.Dropout(DROPOUT)
        self.head = nn.Parameter(torch.zeros(len(shares), WIDTH))
        self.unigram = shares.log()
        nn.init.normal_(self.embed.weight, std=0.1)

    def forward(self, pairs: Tensor) -> Tensor:
        """The summed loss of [rows, tokens, 2]."""
        hidden = self.drop(self.gru(self.drop(self.embed(pairs[..., 0].clamp(min=0))))[0])
        loss = torch.zeros(())
        # A step's worth at a time: larger logits are mapped afresh by the allocator on every call.
        pieces = (x.flatten(0, 1).split(BATCH * WINDOW) for x in (hidden, pairs[..., 1]))
        for states, targets in zip(*pieces, strict=True):
            logits = nn.functional.linear(states, self.head, self.unigram)
            loss = loss + nn.functional.cross_entropy(logits, targets, reduction="sum")
        return loss

    @torch.no_grad()
    def score(self, pairs: Tensor) -> float:
        padded = nn.functional.pad(pairs, (0, 0, 0, -len(pairs) % SCORED_WINDOW), value=_PADDING)
        self.eval()
        return sum(float(self(x)) for x in padded.view(-1, SCORED_WINDOW, 2).split(16)) / len(pairs)


def _fit(
    model: _Model, train: Tensor, validation: Tensor, held_out: Tensor, steps: int
) -> tuple[dict[int, float], int]:
    """The held-out loss by step, and the step with the lowest validation loss."""
    optimizer = torch.optim.AdamW(
        model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
    )
    curve: dict[int, float] = {}
    best, best_step, done = float("inf"), 0, 0
    for check in np.unique(np.linspace(0, steps, CHECKS + 1, dtype=int)).tolist():
        model.train()
        for _ in range(check - done):
            places = torch.randint(len(train), (BATCH, 1)) + torch.arange(WINDOW)
            optimizer.zero_grad()
            (model(train[places % len(train)]) / places.numel()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        done, curve[check] = check, model.score(held_out)
        if (loss := model.score(validation)) < best:
            best, best_step = loss, check
        elif sum(step > best_step for step in curve) == PATIENCE:
            break
    return curve, best_step
