"""The one training loop."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import Tensor
from torch.utils.data import DataLoader

from fasttok.errors import FasttokError
from fasttok.train.batches import Tape, TrainingBatches, even_batches, starting_batch
from fasttok.train.display import Display
from fasttok.train.folder import Progress, RunFolder
from fasttok.train.objective import Objective
from fasttok.train.recipe import BaseRecipe, value_at
from fasttok.train.store import Batch

MAX_SKIPPED = 25  # steps in a row; fp16's loss scale can need 16 to settle
HEARD_CLIPS = 2

Placed = TypeVar("Placed")


class Loop:
    def __init__(
        self,
        objective: Objective,
        recipe: BaseRecipe,
        tapes: tuple[Tape, Tape],
        folder: RunFolder,
        progress: Progress,
        accelerator: Accelerator,
    ) -> None:
        self.objective, self.recipe = objective.to(accelerator.device).train(), recipe
        self.folder, self.progress, self.accelerator = folder, progress, accelerator
        self.training, self.validation = tapes
        groups = [list(child.parameters()) for child in objective.children()]
        optimizer = torch.optim.AdamW(
            [{"params": group} for group in groups if group],
            betas=recipe.optimizer.betas,
            weight_decay=recipe.optimizer.weight_decay,
            fused=True,
        )
        if progress.step:
            folder.restore(objective, optimizer)
        else:
            objective.start(self._placed(starting_batch(self.training, recipe.data)))
        if accelerator.scaler and progress.scaler:
            accelerator.scaler.load_state_dict(progress.scaler)
        self.model, self.optimizer = accelerator.prepare(objective, optimizer)

    def run(self, display: Display | None) -> None:
        """Only the main process has a display, and only it validates and writes."""
        run, progress, accelerator = self.recipe.run, self.progress, self.accelerator
        loader = DataLoader(
            TrainingBatches(
                self.training, self.recipe, accelerator.process_index, accelerator.num_processes
            ),
            batch_size=None,
            sampler=range(progress.step, run.steps),
            num_workers=self.recipe.data.workers,
            pin_memory=accelerator.device.type == "cuda",
        )
        if display and progress.step:  # it may have died between the checkpoint and the model
            self.folder.export(self.objective, progress)
        for batches in loader:
            losses = self._step(batches)
            progress.step += 1
            if progress.skipped >= min(MAX_SKIPPED, run.steps):
                raise FasttokError(
                    f"the loss or its gradient was not finite for {progress.skipped} steps in a "
                    f"row, up to step {progress.step}; try a lower optimizer.rate"
                )
            if display:
                self._report(display, losses)
        accelerator.wait_for_everyone()

    def _step(self, batches: Sequence[Batch]) -> dict[str, float]:
        accelerator, run = self.accelerator, self.recipe.run
        share = (self.progress.step + 0.5) / run.steps
        # All chance comes from the step's number, so a resumed run needs no generator's state.
        entropy = [run.seed, self.progress.step, accelerator.process_index]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
        self.objective.set_progress(share)
        for group in self.optimizer.param_groups:
            group["lr"] = value_at(self.recipe.optimizer.rate, share)
        if not (weights := self.recipe.weights.at(share)):
            raise FasttokError(f"every loss has a weight of zero at step {self.progress.step}")

        rows = []
        for batch in batches:
            with accelerator.accumulate(self.model):
                losses: dict[str, Tensor] = self.model(self._placed(batch), set(weights))
                accelerator.backward(sum(weights.get(k, 1) * loss for k, loss in losses.items()))
            rows.append(torch.stack([loss.detach() for loss in losses.values()]))
        means = accelerator.reduce(torch.stack(rows).mean(0), "mean").tolist()
        updated = math.isfinite(sum(means)) and self._update()
        self.optimizer.zero_grad()
        self.progress.skipped = 0 if updated else self.progress.skipped + 1
        return dict(zip(losses, means, strict=True))

    def _update(self) -> bool:
        self.accelerator.unscale_gradients()
        groups, limit = self.optimizer.param_groups, self.recipe.optimizer.clip
        norms = [torch.nn.utils.clip_grad_norm_(group["params"], limit) for group in groups]
        finite = all(map(math.isfinite, norms))
        if finite or self.accelerator.scaler:  # which skips the step itself, and lowers its scale
            self.optimizer.step()
        return finite

    def _report(self, display: Display, losses: dict[str, float]) -> None:
        run, progress, step = self.recipe.run, self.progress, self.progress.step
        display.stepped(step, losses)
        if progress.skipped:
            display.say(f"step {step:,} was skipped: its loss or gradient was not finite")
        elif step % run.log_every == 0:
            display.plot(step, "training", losses)
            share = (step - 0.5) / run.steps
            schedules = {"rate": value_at(self.recipe.optimizer.rate, share)}
            schedules |= self.objective.schedules()
            display.plot(step, "schedule", schedules | self.recipe.weights.at(share))
        if step % run.validate_every == 0 or step == run.steps:
            self._validate(display)
        if step % run.checkpoint_every == 0 or step == run.steps:
            self._save()

    def _save(self) -> None:
        """Finite weights can still give a loss that is not, so they are tried first."""
        progress, scaler = self.progress, self.accelerator.scaler
        batch = self._placed(even_batches(self.training, self.recipe.data, 1))
        figures = self.objective.eval().validate(batch, self.recipe.weights.used())
        self.objective.train()
        if not math.isfinite(sum(figures.values())):
            raise FasttokError(
                f"the loss at step {progress.step} is not finite, so it was not saved; "
                "try a lower optimizer.rate"
            )
        progress.scaler = scaler.state_dict() if scaler else {}
        self.folder.save(self.objective, self.optimizer, progress)

    @torch.no_grad()
    def _validate(self, display: Display) -> None:
        data, step, objective = self.recipe.data, self.progress.step, self.objective.eval()
        batches = self._placed(even_batches(self.validation, data, data.validation_batches))
        figures = objective.validate(batches, self.recipe.weights.used())
        heard = objective.listen({name: x[:HEARD_CLIPS] for name, x in batches[0].items()})
        objective.train()
        self.progress.validations.append({"step": step, **figures})
        display.validated(step, figures)
        for name, waves in zip(("target", "reconstruction"), heard, strict=True):
            display.play(step, name, waves, objective.codec.sample_rate)

    def _placed(self, batch: Placed) -> Placed:
        return send_to_device(batch, self.accelerator.device, non_blocking=True)
