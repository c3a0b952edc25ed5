"""Overrides that shrink the shipped recipes to a fraction of a second a step."""

from fasttok.train.recipe_files import read_recipe

RUN = ["data.batch=2", "data.seconds=0.32", "data.validation_batches=1", "run.steps=4"]
SCRATCH = [
    *RUN,
    "model.backbone.num_filters=2",
    "model.backbone.hidden_size=16",
    "quantizer={sizes=[4, 8], dim=8}",
    "discriminators={periods=[3], period_channels=[2], windows=[128], window_channels=2}",
]


def scratch(*overrides):
    return read_recipe("ardds-small", [], [*SCRATCH, *overrides])


def adapted_overrides(model):
    sizes = "quantizer={sizes=[8, 6], dim=8}", "model={kept_codebooks=3, adapter={layers=1}}"
    return [*RUN, f"model.pretrained={model}", *sizes, "data.seconds=0.96"]


def adapted(model, *overrides):
    return read_recipe("ardds-mimi", [], [*adapted_overrides(model), *overrides])
