"""The families' recipes: their settings, their losses and a short run of each."""

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from family_oracles import TINY_HUBERT, TINY_W2V_BERT, import_oracle
from transformers import AutoConfig, AutoModel, Wav2Vec2FeatureExtractor
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

import fasttok
from fasttok import FasttokError
from fasttok.train.discriminators import ScaleDiscriminator
from fasttok.train.inner_teacher import speech_model
from fasttok.train.recipe_files import read_recipe
from fasttok.train.run import new_objective, train
from fasttok.train.spectral_losses import RESOLUTIONS, WeightedMelDistance, stft_distance

SHORT = ["data.batch=2", "data.seconds=0.48", "data.validation_batches=1", "run.steps=3"]
JUDGES = "discriminators={periods=[3], period_channels=[2], windows=[128], window_channels=2}"


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    def save(settings):
        folder = tmp_path_factory.mktemp("teacher")
        torch.manual_seed(0)
        AutoModel.from_config(AutoConfig.for_model(**settings)).save_pretrained(folder)
        Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(folder)
        return folder

    return {"hubert": save(TINY_HUBERT), "w2v": save(TINY_W2V_BERT | {"num_hidden_layers": 3})}


@pytest.fixture
def small(teachers):
    def read(family, *overrides):
        teacher = f"teacher.model={teachers['w2v' if family == 'xcodec2' else 'hubert']}"
        return read_recipe(f"ardds-{family}-small", [], [*SHORT, JUDGES, teacher, *overrides])

    yield read
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def batch(wave):
    return {"wave": wave[8000 : 8000 + 2 * 7680].view(2, -1)}


def started(recipe, batch):
    torch.manual_seed(0)
    objective = new_objective(recipe, torch.device("cpu")).train()
    objective.start(batch)
    objective.set_progress(0.5)
    return objective


def reached(module):
    return any(p.grad is not None and p.grad.any() for p in module.parameters())


def test_the_full_recipes_have_the_papers_rates_and_regulariser(family):
    recipe = read_recipe(f"ardds-{family}")
    r, pooled = recipe.regularizer, family in ("xcodec", "speechtokenizer")
    assert (r.layers, r.dim, r.heads, recipe.weights.ar) == (6, 2048, 16, 1)
    assert [50 / w for w in recipe.quantizer.windows] == ([6.25, *[12.5] * 7] if pooled else [])
    plain = read_recipe(f"ardds-{family}", ["no-ardds"])
    assert ("ar" in plain.weights.used(), plain.quantizer.windows) == (False, ())


def test_the_regularisers_gradient_reaches_the_encoder(family, small, batch):
    objective = started(small(family), batch)
    objective(batch, {"ar"})["ar"].backward()
    encoder = objective.codec.encoder
    for branch in getattr(encoder, "branches", [encoder]):
        assert next(p for p in branch.parameters() if p.requires_grad).grad.any()
    assert not reached(objective.codec.decoder)


@pytest.mark.filterwarnings("ignore:the corpus does not name two speakers")
def test_a_recipe_trains_a_model_that_tokenizes(family, small, clips, wave, tmp_path):
    recipe, model = small(family), tmp_path / "model"
    (figures,) = train(recipe, clips, model, progress=False)
    assert recipe.weights.used() <= figures.keys()
    corpus = fasttok.tokenize_dir(clips, out=tmp_path / "tokens", model=model, progress=False)
    rates = [book["rate"] for book in corpus.info["codebooks"]]
    assert rates == {"xcodec2": [50], "bigcodec": [80]}.get(family, [6.25, 12.5, 12.5, 12.5])
    assert corpus.info["piece_frames"] * corpus.info["frame_size"] == 40 * 16_000
    codes = torch.from_numpy(corpus["0.wav"].codes).long()
    assert (len(corpus), len(codes[0].unique()) > 3) == (8, True)
    with torch.no_grad():  # not its codes: so little audio leaves some entries equal
        result = (codec := fasttok.load(model))(wave)
    torch.testing.assert_close(codec.decode(codes)[: len(wave)], result.audio, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:the corpus does not name two speakers")
def test_a_sphere_can_take_the_place_of_a_familys_quantizer(small, clips, wave, tmp_path):
    model = "model.backbone={ngf=2, out_channels=16, upsample_initial_channel=64}"
    overrides = [*SHORT, "model.family=bigcodec", model, "latents.dim=4", JUDGES]
    train(read_recipe("spherevae", [], overrides), clips, tmp_path / "model", progress=False)
    codec = fasttok.load(tmp_path / "model")
    corpus = fasttok.tokenize_dir(clips, out=tmp_path / "latents", model=codec, progress=False)
    with torch.no_grad():
        result = codec(wave)
    np.testing.assert_allclose(corpus["0.wav"].latents, result.latents, atol=2e-3)
    audio = codec.decode(result.latents)[: len(wave)]
    torch.testing.assert_close(audio, result.audio, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["xcodec", "xcodec2"])
def test_the_speech_model_inside_is_the_pretrained_one_and_sets_a_loss(family, small, batch):
    recipe = small(family)
    objective, theirs = started(recipe, batch), AutoModel.from_pretrained(recipe.teacher.model)
    ours = speech_model(objective.codec)
    x = batch["wave"] if family == "xcodec" else torch.randn(1, 9, 160)
    states = theirs(x, output_hidden_states=True).hidden_states
    torch.testing.assert_close(ours.model(x).last_hidden_state, states[2])

    objective(batch, {"semantic"})["semantic"].backward()
    parts = objective.codec.encoder.branches.semantic.convs, objective.semantic, ours
    assert [reached(part) for part in (*parts, objective.codec.decoder)] == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("family", "override", "message"),
    [
        ("xcodec", "teacher.layer=1", 'needs "mean"'),
        ("xcodec2", "teacher.layer=mean", "needs the number of a layer"),
        ("xcodec", "model.backbone.acoustic_model_config.filters=2", "filters is 2; that key"),
        ("xcodec", "model.backbone.semantic_model_config.hidden_size=48", "from teacher.model"),
        ("xcodec2", "quantizer.windows=[2]", r"FSQ needs sizes = \[256\], dim = 4"),
        ("xcodec2", "weights.commitment=1", "an FSQ has no codebook"),
        ("bigcodec", "weights.semantic=1", "weights.semantic must be 0"),
    ],
)
def test_settings_that_a_family_cannot_use_are_named(small, family, override, message):
    with pytest.raises(FasttokError, match=message):
        new_objective(small(family, override), torch.device("cpu"))


def test_speechtokenizers_losses_are_its_authors(small, batch):
    theirs, recipe = import_oracle("speechtokenizer.trainer.loss"), small("speechtokenizer")
    objective, wave = started(recipe, batch).eval(), batch["wave"]
    ours = objective(batch, {"distillation", "waveform"})
    guess = objective.to_teacher(objective.tokens.first_stream())
    states = AutoModel.from_pretrained(recipe.teacher.model)(wave, output_hidden_states=True)
    target = torch.stack(states.hidden_states).mean(0)
    target = torch.nn.functional.adaptive_avg_pool1d(target.mT, guess.shape[1]).mT
    expected = {
        "distillation": theirs.d_axis_distill_loss(guess, target),
        "waveform": theirs.recon_loss(wave[:, None], objective.codec(wave).audio[:, None]),
    }
    torch.testing.assert_close(ours, expected)


def test_the_scale_discriminator_is_speechtokenizers(batch):
    with pytest.warns(FutureWarning, match="weight_norm"):
        theirs = import_oracle("speechtokenizer.discriminators").DiscriminatorS()
    ours, wave = ScaleDiscriminator(1, 128), batch["wave"][:, :1000]
    for mine, conv in zip(ours.convs, [*theirs.convs, theirs.conv_post], strict=True):
        mine.load_state_dict(conv.state_dict())
    torch.testing.assert_close(ours(wave), theirs(torch.nn.AvgPool1d(4, 2, 2)(wave[:, None]))[1])


def test_the_spectral_losses_follow_transformers_spectrograms(batch):
    fake, real = batch["wave"].split(1)

    def magnitudes(size, hop, length):
        window = window_function(length, frame_length=size)
        return (spectrogram(x.numpy(), window, size, hop) for x in batch["wave"])

    distances = []
    for sizes in RESOLUTIONS:
        a, b = (x.clip(1e-7**0.5) for x in magnitudes(*sizes))
        distances.append(np.linalg.norm(a - b) / np.linalg.norm(b) + abs(np.log(a / b)).mean())
    assert stft_distance(fake, real) == pytest.approx(np.mean(distances), rel=1e-4)

    total, scales = 0, [(1024, 80, 45), (256, 20, 1)]
    for size, bands, weight in scales:
        filters = mel_filter_bank(size // 2 + 1, bands, 0, 8000, 16_000, "slaney", "slaney").T
        a, b = ((filters @ x).clip(1e-5) for x in magnitudes(size, size // 4, size))
        total += weight * abs(np.log10(a / b)).mean()
    assert WeightedMelDistance(16_000, scales)(fake, real) == pytest.approx(total, rel=1e-4)
