import copy
import io
import math

import pytest
import torch
from manual import blocks
from torch.testing import assert_close

import fasttok
from fasttok import FSQ, ARRegularizer, FasttokError, SoftRVQ

TINY = {"dim": 32, "layers": 1, "heads": 2}
QUANTIZERS = {
    "rvq": lambda: SoftRVQ(dim=8, num_quantizers=3, codebook_size=16, windows=(2,)),
    "fsq": lambda: FSQ([5, 4], dim=8, num_codebooks=3),
    "large fsq": lambda: FSQ([4] * 8, dim=8, num_codebooks=3),
}


@pytest.mark.parametrize("model", ["transformer", "gru"])
@pytest.mark.parametrize("kind", QUANTIZERS)
def test_the_loss_reaches_the_encoder_and_every_parameter(device, kind, model):
    quantizer = QUANTIZERS[kind]().to(device)
    regularizer = ARRegularizer(quantizer, streams=3, model=model, **TINY).to(device)
    x = torch.randn(2, 20, 8, device=device, requires_grad=True)
    quantizer(x)
    loss = regularizer()
    assert abs(loss - math.log(quantizer.codebook_size)) < 0.6
    grads = torch.autograd.grad(loss, [x, *regularizer.parameters()])
    assert all(grad.abs().max() > 0 for grad in grads)


def test_a_later_layer_alone_reaches_the_encoder(backend):
    quantizer = QUANTIZERS["rvq"]().to(backend.device)
    x = torch.randn(1, 8, 8, device=backend.device, requires_grad=True)
    embedded = quantizer.assign(x)[2].embed(torch.randn(16, 4, device=backend.device))
    assert torch.autograd.grad(embedded.sum(), x)[0].abs().max() > 0.01
    assert backend.ran("listed_backward")


@pytest.mark.parametrize("model", ["transformer", "gru"])
def test_it_learns_a_cycle_and_cannot_see_ahead(device, model):
    """The pooled stream counts up; the other is noise, which only a leak could predict."""
    codebooks = torch.stack([10 * torch.eye(8)[:4], torch.eye(8)[4:]]).to(device)
    quantizer = SoftRVQ(
        dim=8, num_quantizers=2, codebook_size=4, windows=(2,), freeze_codebook=True
    )
    quantizer.to(device).set_codebooks(codebooks)
    regularizer = ARRegularizer(quantizer, streams=2, model=model, **TINY).to(device)
    optimizer = torch.optim.Adam(regularizer.parameters(), 0.01)
    for _ in range(40):
        cycle = (torch.randint(4, (32, 1)) + torch.arange(12) // 2) % 4
        quantizer(codebooks[0, cycle] + codebooks[1, torch.randint(4, (32, 12))])
        loss = regularizer()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss.item() == pytest.approx(math.log(4) * 11 / 16, abs=0.05)  # 5 + 11 targets a row


def test_an_ema_update_does_not_change_the_gradient(device):
    moving = QUANTIZERS["rvq"]()
    moving = torch.nn.ModuleList([moving, ARRegularizer(moving, streams=3, **TINY)]).to(device)
    x, results = torch.randn(2, 20, 8, device=device, requires_grad=True), []
    for (quantizer, regularizer), frozen in (copy.deepcopy(moving), True), (moving, False):
        quantized, _, losses = quantizer(x, freeze_codebook=frozen)
        results.append(torch.autograd.grad(quantized.sum() + losses.sum() + regularizer(), x))
    assert_close(*results)


def test_dropped_layers_and_single_frames_give_no_loss(device):
    quantizer = SoftRVQ(dim=8, num_quantizers=3, codebook_size=16, quantize_dropout=True).to(device)
    regularizer = ARRegularizer(quantizer, streams=3, **TINY).to(device)
    x = torch.randn(2, 9, 8, device=device)
    quantized, indices, _ = quantizer(x, freeze_codebook=True, rand_quantize_dropout_fixed_seed=1)
    assert (indices[..., 1:] == -1).all()
    assert_close(quantized, quantizer.get_output_from_indices(indices))
    regularizer().backward()
    # Zeros rather than nothing, or DDP would wait for these.
    assert [bool(table.grad.any()) for table in regularizer.tables] == [True, False, False]
    quantizer(x[:, :1])
    assert regularizer() == 0


def test_a_model_can_be_copied_and_saved_in_mid_step():
    quantizer = QUANTIZERS["rvq"]()
    model = torch.nn.ModuleList([quantizer, ARRegularizer(quantizer, **TINY)])
    x = torch.randn(2, 9, 8, requires_grad=True)
    quantizer(x)
    torch.save(model, io.BytesIO())
    twin = copy.deepcopy(model)
    assert model[1]() > 0
    twin[0](x)
    assert twin[1]() > 0
    with pytest.raises(FasttokError, match="call the quantizer"):
        model[1]()


@pytest.fixture(scope="module")
def semantic(real_model, data_dir):
    """Mimi's semantic features of a few clips, and its semantic codebook."""
    codec = fasttok.load(real_model, codebooks=1, backend="torch")
    branch = codec.bottleneck["semantic"]
    files = sorted((data_dir / "librispeech").rglob("*.flac"))[::80]
    wave = torch.cat([fasttok.load_audio(file, 24_000)[:96_000] for file in files])
    with torch.no_grad():
        latents = codec.encoder(wave[None, : len(wave) // 1920 * 1920, None])
        return branch.project_in(latents), branch.codebooks


def share_with_gradient(x, codebook, **options):
    """Frames that are not one-hot to within 1%, and whose gradient is not lost in rounding."""
    quantizer = SoftRVQ(dim=256, num_quantizers=1, codebook_size=2048, **options)
    quantizer.set_codebooks(codebook)
    regularizer = ARRegularizer(quantizer, **TINY)
    x = x.clone().requires_grad_()
    quantizer(x)
    soft = quantizer.tap.assignments[0].weights().amax(2) < 0.99
    size = torch.autograd.grad(regularizer(), x)[0].norm(dim=2)
    return (soft & (size > 1e-3 * size.max())).float().mean()


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_a_fifth_of_real_frames_carry_gradient_at_any_scale(semantic, scale):
    x, codebook = semantic
    assert share_with_gradient(x * scale, codebook * scale) >= 0.2
    assert share_with_gradient(x * max(scale, 0.5), codebook) >= 0.2


def test_the_papers_temperature_saturates_on_real_frames(semantic):
    assert share_with_gradient(*semantic, relative_temperature=False) < 0.02


def test_the_temperature_follows_the_scale(device):
    quantizer = SoftRVQ(dim=8, num_quantizers=1, codebook_size=64, freeze_codebook=True).to(device)
    ARRegularizer(quantizer, **TINY)
    x = torch.randn(1, 256, 8, device=device)
    for scale, steps in (1, 1), (0.01, 90):
        quantizer.codebooks *= scale
        for _ in range(steps):
            quantizer(x * scale)
        two = torch.cdist(x[0] * scale, quantizer.codebooks[0]).square().topk(2, largest=False)[0]
        assert_close(quantizer.distance_scale[0], two.diff().mean(), rtol=0.01, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"streams": 4}, "has 3"), ({"model": "lstm"}, "'gru'"), ({"dim": 20}, "twice the heads")],
)
def test_bad_options(options, message):
    with pytest.raises(FasttokError, match=message):
        ARRegularizer(QUANTIZERS["rvq"](), **options)


def test_the_manuals_examples_run():
    names = {}
    for block in blocks("quantizers.md"):
        exec(block, names)
    assert names["regularizer"].tables[0].grad.any()
    assert names["x"].grad.any()


def test_soft_targets_add_the_gradient_of_the_expected_cost_and_keep_the_loss(device):
    """A head that ignores its input leaves only that gradient. Code 2 costs the cap, log 3."""
    shares, mask = torch.tensor([0.6, 0.39, 0.01]), torch.arange(6) < torch.tensor([[6], [4]])
    quantizer = SoftRVQ(
        dim=4, num_quantizers=1, codebook_size=3, temperature=2, relative_temperature=False
    ).to(device)
    regularizer = ARRegularizer(quantizer, soft_targets=True, **TINY).to(device)
    regularizer.heads[0].load_state_dict({"weight": torch.zeros(3, 32), "bias": shares.log()})
    x = torch.randn(2, 6, 4, device=device, requires_grad=True)
    shares, mask = shares.to(device), mask.to(device)
    loss = regularizer(quantizer.assign(x, mask))

    distances = (x[:, 1:, None] - quantizer.codebooks[0]).square().sum(3)[mask[:, 1:]]
    expected = ((-distances / 2).softmax(1) @ -shares.clamp(min=1 / 3).log()).mean()
    assert_close(loss, -shares[distances.argmin(1)].log().mean())
    assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(expected, x))


def test_soft_targets_keep_the_loss_of_several_streams(device):
    quantizer = QUANTIZERS["rvq"]().to(device)
    soft, hard = (ARRegularizer(quantizer, streams=3, soft_targets=s, **TINY) for s in (1, 0))
    hard.load_state_dict(soft.state_dict())
    assignments = quantizer.assign(torch.randn(2, 9, 8, device=device))
    assert_close(soft.to(device)(assignments), hard.to(device)(assignments))
    with pytest.raises(FasttokError, match="soft_targets needs a SoftRVQ"):
        ARRegularizer(QUANTIZERS["fsq"](), soft_targets=True)
