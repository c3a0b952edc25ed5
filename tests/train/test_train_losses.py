"""The objective's parts against other people's implementations, and where their gradients go."""

import pytest
import torch
from bigvgan import loss as bigvgan
from oracle import babble, load_oracle
from tiny_recipes import adapted, scratch
from transformers import Wav2Vec2Model
from vector_quantize_pytorch import ResidualVQ

import fasttok
from fasttok.nn.mel import MelDistance
from fasttok.train import recipe
from fasttok.train.discriminators import Discriminators
from fasttok.train.run import new_objective
from fasttok.train.token_losses import TokenLosses

CPU = torch.device("cpu")


def waves(seed, samples=5120):
    return babble(2 * samples, seed).view(2, -1)


def reached(module):
    return any(p.grad is not None and p.grad.any() for p in module.parameters())


@pytest.mark.parametrize("rate", [16_000, 24_000])
def test_the_mel_loss_and_its_gradient_are_bigvgans(rate):
    fake, real = waves(0).requires_grad_(), waves(1)
    real[1, :3000] = 0  # reaches the floor
    ours = MelDistance(rate)(fake, real)
    theirs = bigvgan.MultiScaleMelSpectrogramLoss(rate)(fake[:, None], real[:, None])
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(loss, fake)[0] for loss in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-6)


def test_the_gan_losses_are_bigvgans():
    judges = Discriminators(recipe.Discriminators((2, 7), (4, 8), (256, 64), 4))
    fake, real = waves(0), waves(1)
    ours, on_fake, on_real = judges.losses(fake, real), judges(fake), judges(real)
    fake_scores, real_scores = ([layers[-1] for layers in x] for x in (on_fake, on_real))
    theirs = {
        "adversarial": bigvgan.generator_loss(fake_scores)[0],
        "features": bigvgan.feature_loss(on_real, on_fake) / 2,  # it includes its weight
        "discriminator": bigvgan.discriminator_loss(real_scores, fake_scores)[0],
    }
    torch.testing.assert_close(ours, theirs)


def test_the_codebook_and_commitment_losses_are_the_halves_of_residual_vqs():
    torch.manual_seed(0)
    options = {"dim": 8, "num_quantizers": 3, "codebook_size": 16, "learnable_codebook": True}
    theirs, ours = ResidualVQ(**options, ema_update=False), fasttok.SoftRVQ(**options)
    ours.load_state_dict(theirs.state_dict())
    tokens, x = TokenLosses(ours, scratch("weights.ar=0")), torch.randn(2, 20, 8).requires_grad_()
    ours(x)
    losses, expected = tokens({"codebook", "commitment"}), theirs(x)[2].sum()
    torch.testing.assert_close(losses, {"codebook": expected, "commitment": expected})

    to_x, *to_books = torch.autograd.grad(expected, [x, *theirs.parameters()])
    to_books = torch.cat(to_books)
    halves = {"commitment": (to_x, 0 * to_books), "codebook": (0 * to_x, to_books)}
    for name, wanted in halves.items():
        options = {"retain_graph": True, "materialize_grads": True}
        got = torch.autograd.grad(losses[name], [x, ours.codebooks], **options)
        torch.testing.assert_close(got, wanted)


def test_each_loss_trains_its_own_parts(teacher):
    torch.manual_seed(0)
    settings = scratch("weights.distillation=1", f"teacher.model={teacher}", "teacher.layer=1")
    objective = new_objective(settings, CPU)
    objective({"wave": waves(1, 40_960)}, {"commitment"})  # the codebooks start from other audio
    parts = {
        "encoder": objective.codec.encoder,
        "decoder": objective.codec.decoder,
        "judges": objective.discriminators,
        "regulariser": objective.tokens,
        "head": objective.to_teacher,
    }
    trained = {}
    for name, loss in objective({"wave": waves(0, 20_480)}, settings.weights.used()).items():
        objective.zero_grad()
        loss.backward(retain_graph=True)
        trained[name] = {part for part, module in parts.items() if reached(module)}
    assert trained == {
        "mel": {"encoder", "decoder"},
        "adversarial": {"encoder", "decoder"},
        "features": {"encoder", "decoder"},
        "discriminator": {"judges"},
        "commitment": {"encoder"},
        "codebook": set(),
        "ar": {"encoder", "regulariser"},
        "distillation": {"encoder", "head"},
    }
    assert not any("teacher." in name for name in objective.state_dict() if "to_" not in name)


def test_distillation_is_the_cosine_to_the_teachers_pooled_layer(teacher):
    settings = scratch("weights.distillation=1", f"teacher.model={teacher}", "teacher.layer=1")
    objective, wave = new_objective(settings, CPU), waves(0)
    loss = objective({"wave": wave}, {"distillation"})["distillation"]
    normalised = torch.nn.functional.layer_norm(wave, wave.shape[1:], eps=1e-7)
    states = Wav2Vec2Model.from_pretrained(teacher)(normalised, output_hidden_states=True)
    layer = states.hidden_states[1]  # 15 frames, for the first stream's two
    target = torch.cat([layer[:, :8].mean(1, True), layer[:, 7:].mean(1, True)], 1).flatten(0, 1)
    guess = objective.to_teacher(objective.tokens.first_stream()).flatten(0, 1)
    expected = torch.nn.CosineEmbeddingLoss()(guess, target, torch.ones(4))
    torch.testing.assert_close(loss, expected, rtol=1e-3, atol=1e-4)


def test_the_latent_loss_is_the_error_of_the_codec_that_is_saved(tiny_model):
    objective, wave = new_objective(adapted(tiny_model), CPU), babble(24 * 1920)
    batch = {name: x[None] for name, x in objective.features.compute(wave).items()}
    objective(batch, {"latent"})
    torch.nn.init.normal_(objective.adapter[0].down.weight, std=0.1)
    loss = objective.eval()(batch, {"latent"})["latent"]

    oracle, codec = load_oracle(tiny_model), objective.codec.eval()
    target = oracle.quantizer.decode(oracle.encode(wave[None, None]).audio_codes)[0].T
    output = codec.decoder.adapter(codec.bottleneck(codec.encoder(wave[None, :, None]))[0])[0]
    torch.testing.assert_close(loss, (output - target).square().mean() / target.var(0).mean())


def test_a_fresh_codec_starts_with_speech_above_its_biases():
    objective, wave = new_objective(scratch(), CPU), 0.1 * waves(0, 20_480)
    objective.start({"wave": wave})
    assert objective.codec.encoder(wave[..., None]).std(1).mean() > 0.5
    assert 0.5 < objective.codec(wave).audio.std() / wave.std() < 2
