"""`fasttok train`."""

from typing import Annotated

import typer


def train(
    recipe: Annotated[
        str,
        typer.Argument(
            metavar="RECIPE", help="A name such as ardds-mimi, a TOML file or a run's recipe.json."
        ),
    ],
    data: Annotated[str, typer.Argument(metavar="DATA", help="Anything that `tokenize` reads.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder for the model and the run.")],
    steps: Annotated[int | None, typer.Option(help="Short for --set run.steps=N.")] = None,
    overlay: Annotated[
        list[str] | None, typer.Option(help="A TOML file, or a name such as no-ar or vae.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Such as weights.ar=0.5; repeat it."),
    ] = None,
    cache: Annotated[
        str | None, typer.Option(help="For the prepared corpus. [default: DIR/cache]")
    ] = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Show no progress.")] = False,
) -> None:
    """Train a tokenizer. Run it again to resume."""
    from fasttok.train import require_extra

    require_extra()

    from fasttok.train.recipe_files import read_recipe

    overrides = [*(overrides or []), *([] if steps is None else [f"run.steps={steps}"])]
    settings = read_recipe(recipe, overlay or [], overrides)

    from fasttok.train import run

    run.train(settings, data, out, cache=cache, progress=not quiet)
