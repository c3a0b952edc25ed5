"""A small autoregressive model of continuous latents, which samples as a speech model does."""

from collections.abc import Callable, Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn

from fasttok.errors import FasttokError

WIDTH, COMPONENTS = 128, 4
DROPOUT = 0.1
LEARNING_RATE, WEIGHT_DECAY = 8e-3, 0.1
ROWS, WINDOW = 48, 32  # frames in a step; a row's state goes on from one step to the next
CHECKS = 10
FLOOR = 1e-3  # of the mean variance, added to each direction's: unused ones are not blown up
SPREAD = 1.5
RIDGE = 1e-3
PRIOR_SECONDS = 3  # of the corpus's mean, with which the mean of a clip so far starts
LIMIT = 1e4  # standard deviations: a run that explodes stays finite
LOG_SCALES = -3.0, 2.0

State = tuple[Tensor, Tensor]


class LatentPredictor(nn.Module):
    """The next latent is a linear prediction, plus an error drawn from an LSTM's Gaussian mixture.

    The linear part reads the last latent, and the mean of all so far, which carries the voice. It
    is fitted to `clips` of [frames, dim]. All is whitened, so the space's scale plays no part.
    """

    def __init__(self, clips: Sequence[Tensor], rate: float) -> None:
        super().__init__()
        frames, self.prior = torch.cat(list(clips)), PRIOR_SECONDS * rate
        self.centre, dim = frames.mean(0), frames.shape[1]
        self.whiten = _whitening(frames - self.centre)
        self.colour = self.whiten.inverse()
        past = torch.cat([self._past(self._whitened(clip[:-1])) for clip in clips])
        following = torch.cat([self._whitened(clip[1:]) for clip in clips])
        ridge = RIDGE * len(past) * torch.eye(2 * dim)
        self.linear = torch.linalg.solve(past.T @ past + ridge, past.T @ following)
        self.whiten_error = _whitening(following - past @ self.linear)
        self.colour_error = self.whiten_error.inverse()
        self.lstm = nn.LSTM(dim, WIDTH, batch_first=True)
        self.drop = nn.Dropout(DROPOUT)
        self.head = nn.Linear(WIDTH, COMPONENTS * (1 + 2 * dim))
        # Components that start alike stay alike for long, so their means start apart.
        offsets = torch.linspace(-SPREAD, SPREAD, COMPONENTS)[
            torch.rand(COMPONENTS, dim).argsort(0)
        ]
        self.head.bias.data[COMPONENTS : COMPONENTS * (1 + dim)] = offsets.flatten() / dim**0.5

    def examples(self, latents: Tensor) -> Tensor:
        """[..., frames, dim] -> [..., frames - 1, 2 dim]: the LSTM's input, and its target."""
        x = self._whitened(latents)
        errors = x[..., 1:, :] - self._past(x[..., :-1, :]) @ self.linear
        return torch.cat([x[..., :-1, :], errors @ self.whiten_error], -1)

    def forward(self, examples: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """The loss of rows of examples, in nats a value up to a constant."""
        x, errors = examples.chunk(2, -1)
        (weights, means, log_scales), state = self._mixture(x, state)
        scores = (errors[:, :, None] - means) * (-log_scales).exp()
        densities = weights - scores.square().sum(-1) / 2 - log_scales.sum(-1)
        return -densities.logsumexp(-1).mean() / x.shape[-1], state

    @torch.no_grad()
    def expected(self, latents: Tensor) -> Tensor:
        """The mean of the latent after each of [rows, frames, dim]."""
        x = self._whitened(latents)
        (weights, means, _), _ = self._mixture(x, None)
        return self._following(self._past(x), (weights.exp()[..., None] * means).sum(-2))

    @torch.no_grad()
    def run(
        self,
        prompts: Tensor,
        frames: int,
        seed: int,
        project: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """`frames` samples after each of [rows, frames, dim]. Each is projected, then fed back."""
        generator, rows = torch.Generator().manual_seed(seed), torch.arange(len(prompts))
        latents, total, state, drawn = prompts, torch.zeros_like(prompts[:, 0]), None, []
        for seen in range(prompts.shape[1], prompts.shape[1] + frames):
            x = self._whitened(latents).clamp(-LIMIT, LIMIT)
            total += x.sum(1)
            mixture, state = self._mixture(x, state)
            weights, means, log_scales = (part[:, -1] for part in mixture)
            chosen = torch.multinomial(weights.exp(), 1, generator=generator)[:, 0]
            noise = torch.randn(total.shape, generator=generator)
            errors = means[rows, chosen] + log_scales[rows, chosen].exp() * noise
            past = torch.cat([x[:, -1], total / (seen + self.prior)], -1)
            latents = self._following(past, errors)[:, None]
            drawn.append(latents := project(latents) if project else latents)
        return torch.cat(drawn, 1)

    def _whitened(self, latents: Tensor) -> Tensor:
        return (latents - self.centre) @ self.whiten

    def _past(self, x: Tensor) -> Tensor:
        seen = torch.arange(1, x.shape[-2] + 1)[:, None]
        return torch.cat([x, x.cumsum(-2) / (seen + self.prior)], -1)

    def _following(self, past: Tensor, errors: Tensor) -> Tensor:
        return (past @ self.linear + errors @ self.colour_error) @ self.colour + self.centre

    def _mixture(self, x: Tensor, state: State | None) -> tuple[tuple[Tensor, ...], State]:
        """Log weights [rows, frames, components], then means and log scales [..., dim]."""
        hidden, following = self.lstm(x, state)
        size = COMPONENTS * x.shape[-1]
        weights, *parts = self.head(self.drop(hidden)).split([COMPONENTS, size, size], -1)
        means, log_scales = (part.unflatten(-1, (COMPONENTS, -1)) for part in parts)
        return (weights.log_softmax(-1), means, log_scales.clamp(*LOG_SCALES)), following


def train_predictor(
    clips: Sequence[Tensor], validation: Tensor, rate: float, steps: int, seed: int
) -> LatentPredictor:
    """The model at its best check on `validation`. Clips are [frames, dim]."""
    if all((clip == clips[0][0]).all() for clip in clips):
        raise FasttokError("the latents to train on do not vary")
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        model = LatentPredictor(clips, rate)
        batches = _Batches([model.examples(clip) for clip in clips])
        optimizer = torch.optim.AdamW(
            model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
        )
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        best, lowest, state = model, torch.inf, (torch.zeros(1, ROWS, WIDTH),) * 2
        for step in range(1, steps + 1):
            examples, goes_on = batches.take()
            loss, state = model.train()(examples, tuple(x.detach() * goes_on for x in state))
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            if step * CHECKS % steps < CHECKS:
                with torch.no_grad():
                    if (score := float(model.eval()(model.examples(validation))[0])) < lowest:
                        best, lowest = deepcopy(model), score
    return best.eval()


class _Batches:
    """Each row reads on through a clip, and jumps to a random place when that ends."""

    def __init__(self, clips: Sequence[Tensor]) -> None:
        self._examples, self._window = torch.cat(list(clips)), min(WINDOW, *map(len, clips))
        left = torch.cat([torch.arange(len(clip), 0, -1) for clip in clips])  # in each one's clip
        self._starts = (left >= self._window).nonzero()[:, 0]
        self._has_next = left >= 2 * self._window
        self._places = torch.full((ROWS,), len(left) - 1)

    def take(self) -> tuple[Tensor, Tensor]:
        """[rows, window, width], and [rows, 1]: whether each row follows its last window."""
        goes_on = self._has_next[self._places]
        fresh = self._starts[torch.randint(len(self._starts), (ROWS,))]
        self._places = (self._places + self._window).where(goes_on, fresh)
        return self._examples[self._places[:, None] + torch.arange(self._window)], goes_on[:, None]


def _whitening(centred: Tensor) -> Tensor:
    variances, axes = torch.linalg.eigh((centred.T @ centred).double() / len(centred))
    return (axes / (variances.clamp(min=0) + FLOOR * variances.mean()).sqrt()).float()
