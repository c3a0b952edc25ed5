"""`fasttok train`: sets a run up, or picks it up where it stopped."""

import os
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs

from fasttok.corpus import storage
from fasttok.errors import FasttokError
from fasttok.train.audio_objective import AudioObjective
from fasttok.train.batches import split
from fasttok.train.continuous_objective import ContinuousObjective
from fasttok.train.display import Display, counted
from fasttok.train.folder import CLIPS, RECIPE, Progress, RunFolder
from fasttok.train.frozen_continuous_objective import FrozenContinuousObjective
from fasttok.train.latent_objective import LatentObjective
from fasttok.train.loop import Loop
from fasttok.train.objective import Objective
from fasttok.train.recipe import BaseRecipe, ContinuousRecipe, Recipe
from fasttok.train.store import Store

Location = str | os.PathLike[str]

PATIENCE = timedelta(hours=24)  # of the other processes, while the first reads the corpus


def train(
    recipe: BaseRecipe,
    data: Location,
    out: Location,
    *,
    cache: Location | None = None,
    progress: bool = True,
) -> list[dict[str, float | None]]:
    """Train on any corpus that `tokenize_dir` reads, and give the figures of each validation.

    `out` becomes a model that `fasttok.load` opens. The same call resumes an unfinished run.
    `cache` holds the prepared corpus, and runs may share it; it defaults to a folder in `out`.
    """
    accelerator, folder = _accelerator(recipe), RunFolder(Path(out).expanduser())
    main = accelerator.is_main_process
    torch.manual_seed(recipe.run.seed)
    objective = new_objective(recipe, accelerator.device)
    store = Store(Path(cache or folder.path / "cache").expanduser(), objective.features)

    with ExitStack() as stack:
        if main:
            stack.enter_context(folder.claimed())
        with accelerator.main_process_first():
            state = folder.progress(recipe, storage.absolute(data), objective.features.name)
            if main:
                folder.write_json(RECIPE, recipe)
                _prepare(store, folder, state, progress)
        tapes = split(store, folder.clips(), recipe.data)
        loop, display = Loop(objective, recipe, tapes, folder, state, accelerator), None
        if main:
            display = Display(folder.path / "logs", state.step, recipe.run.steps, progress)
            stack.enter_context(display)
            minutes = [tape.rows / store.features.rows_per_second / 60 for tape in tapes]
            display.say("{:,.1f} min of audio to train on, {:,.1f} min held out".format(*minutes))
            if state.step:
                display.say(f"resuming after step {state.step:,}")
        loop.run(display)
        if display:
            display.say(f"{folder.path} holds the model after {state.step:,} steps")
    accelerator.end_training()
    return state.validations


def new_objective(recipe: BaseRecipe, device: torch.device) -> Objective:
    if isinstance(recipe, ContinuousRecipe):
        if recipe.model.pretrained:
            return FrozenContinuousObjective(recipe, device)
        return ContinuousObjective(recipe)
    assert isinstance(recipe, Recipe)
    return LatentObjective(recipe, device) if recipe.model.pretrained else AudioObjective(recipe)


def _accelerator(recipe: BaseRecipe) -> Accelerator:
    cpu, precision = not torch.cuda.is_available(), recipe.run.precision
    if cpu and precision == "fp16":
        raise FasttokError("run.precision is fp16, which needs a GPU; use bf16 or fp32")
    # Quantizers keep their own buffers equal, and a schedule can rest a part of the model.
    ddp = DistributedDataParallelKwargs(broadcast_buffers=False, find_unused_parameters=True)
    return Accelerator(
        cpu=cpu,
        mixed_precision="no" if precision == "fp32" else precision,
        gradient_accumulation_steps=recipe.run.accumulate,
        kwargs_handlers=[ddp, InitProcessGroupKwargs(timeout=PATIENCE)],
    )


def _prepare(store: Store, folder: RunFolder, state: Progress, shown: bool) -> None:
    """A resumed run keeps its list of clips, and reads the corpus only if the cache lacks some."""
    if state.step and all(store.path(clip.key).exists() for clip in folder.clips()):
        return
    clips = sorted(counted(store.add_corpus(state.data), "Reading clips", shown), key=str)
    if not clips:
        raise FasttokError(f"{state.data} holds no readable audio")
    if not state.step:
        folder.write_json(CLIPS, clips)
    elif lost := [clip.id for clip in folder.clips() if not store.path(clip.key).exists()]:
        raise FasttokError(f"cannot resume: {lost[0]} in {state.data} is gone or has changed")
