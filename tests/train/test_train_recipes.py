import pytest
import torch
from tiny_recipes import adapted, scratch

from fasttok import FasttokError
from fasttok.train.recipe import value_at
from fasttok.train.recipe_files import OVERLAYS, read_recipe
from fasttok.train.run import new_objective


@pytest.mark.parametrize("name", ["ardds", "ardds-mimi", "ardds-small"])
def test_every_recipe_takes_every_ablation(name):
    def halves(recipe):
        return "ar" in recipe.weights.used(), recipe.quantizer.windows == (2,)

    assert halves(read_recipe(name)) == (True, True)
    assert {f.stem: halves(read_recipe(name, [f.stem])) for f in OVERLAYS.glob("no-*.toml")} == {
        "no-ar": (False, True),
        "no-downsampling": (True, False),
        "no-ardds": (False, False),
    }


def test_the_paper_recipe_has_the_papers_rates_and_regulariser():
    with torch.device("meta"):
        objective = new_objective(read_recipe("ardds"), torch.device("meta"))
    codec, model = objective.codec, objective.tokens.regularizer.model
    assert (codec.sample_rate, codec.frame_rate) == (16_000, 12.5)
    assert codec.frame_tokens == [1, 2, 2, 2, 2, 2, 2, 2]
    attention = model[0].attention.attend
    assert (len(model), attention.query.in_features, attention.heads) == (6, 2048, 16)


def test_a_file_builds_on_its_base_and_overrides_come_last(tmp_path):
    (tmp_path / "team.toml").write_text('base = "ardds-mimi"\nrun.seed = 5\ndata.batch = 3')
    text = '\ufeffbase = "team.toml"\r\n\r\n[run]\r\nsteps = 7\r\n'  # as Notepad saves it
    (tmp_path / "mine.toml").write_bytes(text.encode())
    overrides = ["data.batch=9", "weights.ar = 2", "run.precision=bf16"]
    recipe = read_recipe(tmp_path / "mine.toml", ["no-ar"], overrides)
    assert (recipe.run.seed, recipe.run.steps, recipe.run.precision) == (5, 7, "bf16")
    assert (recipe.data.batch, recipe.weights.ar) == (9, 2)
    assert recipe.quantizer == read_recipe("ardds-mimi").quantizer


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("weights.lambda=1", "unknown key `lambda` - at `weights`"),
        ("optimiser.rate=1", "unknown key `optimiser`"),
        ("data.batch=0", r">= 1 - at `data.batch`"),
        ("data.batch=many", "Expected `int`, got `str`"),
        ("weights.ar=nan", "at `weights.ar`"),
        ("weights.ar=[[0.5, 1], [0.1, 0]]", "in order"),
        ("regularizer.temperature=[[0, 1], [1, 0]]", "above zero"),
        ("model.kept_codebooks=2", "needs a `pretrained`"),
        ("model.gain=2", "needs a `pretrained`"),
        ("steps", "must look like"),
        ("model.backbone.filters=3", "backbone.filters is 3; that key is unknown"),
        ("model.family=dac", "fasttok trains bigcodec, mimi"),
        ("quantizer.windows=[3, 2]", "must divide the longest"),
        ("weights.latent=1", "weights.latent must be 0"),
    ],
)
def test_a_bad_key_or_value_is_named(override, message):
    with pytest.raises(FasttokError, match=message):
        new_objective(scratch(override), torch.device("cpu"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("weights.mel=1", "weights.mel must be 0"),
        ("model.kept_codebooks=8", "has 7 acoustic"),
        ("quantizer.dim=17", "have 16 dimensions"),
    ],
)
def test_what_a_pretrained_model_cannot_do_is_named(tiny_model, override, message):
    with pytest.raises(FasttokError, match=message):
        new_objective(adapted(tiny_model, override), torch.device("cpu"))


@pytest.mark.parametrize(
    ("text", "message"),
    [('base = "a.toml"', "its own base"), ('base = "nope"', "one of ardds"), ("a: 1", "not TOML")],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(FasttokError, match=message):
        read_recipe(tmp_path / "a.toml")


def test_a_schedule_joins_its_points_and_holds_its_ends():
    weights = scratch("weights.ar=[[0.25, 0], [0.75, 2]]").weights
    assert [value_at(weights.ar, share) for share in (0, 0.25, 0.5, 1)] == [0, 0, 1, 2]
    assert "ar" in weights.used()
    assert "ar" not in weights.at(0.1)
