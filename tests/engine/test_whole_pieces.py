"""The CPU engine's operations on whole pieces, against PyTorch in float64."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from torch import nn

from fasttok.engine import backends, native
from fasttok.engine.products import AssistedStage
from fasttok.engine.runner import Direction
from fasttok.engine.stages import EngineStage
from fasttok.errors import FasttokError
from fasttok.nn.conv import CausalConv, CentredConv, CentredUpsample, SEANet, dac_stack
from fasttok.nn.recurrent import SkipLSTM
from fasttok.nn.snake import Snake, SnakeBeta, anti_aliased_snake
from fasttok.nn.streaming import Chain, Concat, Residual, Sum

FRAMES = (1, 2, 3, 0, 4, 7, 29, 61, 400)
PIECE = 400


def reflected(**options):
    return SEANet(9, 6, (2, 3), padding="reflect", shortcut=True, dilations=(1, 2), **options)


# The input's rows a frame and its width, and the layers.
CASES = {
    "7 taps": (1, 19, lambda: [CentredConv(19, 17, 7)]),
    "7 taps, dilated": (3, 16, lambda: [CentredConv(16, 70, 7, dilation=9)]),
    "7 taps, deep": (1, 270, lambda: [CentredConv(270, 16, 7, dilation=3)]),
    "7 taps, too dilated to interleave": (2, 16, lambda: [CentredConv(16, 16, 7, dilation=11)]),
    "3 taps, dilated": (1, 20, lambda: [CentredConv(20, 33, 3, dilation=4, bias=False)]),
    "even taps": (2, 5, lambda: [CentredConv(5, 3, 4), CentredConv(3, 2, 2, reflect=True)]),
    "strided": (10, 7, lambda: [CentredConv(7, 20, 10, 5), CentredConv(20, 18, 4, 2)]),
    "strided, dilated": (2, 16, lambda: [CentredConv(16, 16, 4, 2, 3)]),
    "reflected": (1, 16, lambda: [nn.ELU(), CentredConv(16, 16, 7, dilation=3, reflect=True)]),
    "reflected, strided": (5, 9, lambda: [CentredConv(9, 16, 10, 5, reflect=True)]),
    "one channel out": (8, 5, lambda: [CentredConv(5, 1, 7, reflect=True), nn.Tanh()]),
    "transposed": (1, 21, lambda: [CentredUpsample(21, 11, 5), CentredUpsample(11, 3, 2)]),
    "Strassen": (1, 514, lambda: [nn.ReLU(), nn.Linear(514, 518)]),
    "snakes": (1, 61, lambda: [Snake(61), SnakeBeta(61), nn.Linear(61, 5)]),
    "anti-aliased": (1, 53, lambda: [anti_aliased_snake(53), CentredConv(53, 16, 7)]),
    "anti-aliased, reflected": (
        1,
        3,
        lambda: [anti_aliased_snake(3), CentredConv(3, 2, 5, reflect=True)],
    ),
    "activated skip": (1, 6, lambda: [nn.ReLU(), Residual(CentredConv(6, 6, 3)), nn.ELU()]),
    "sum": (1, 6, lambda: [Sum(nn.Tanh(), nn.Linear(6, 6), Chain(nn.ELU(), nn.Linear(6, 6)))]),
    "causal layers": (2, 4, lambda: [nn.ELU(), CausalConv(4, 6, 3), nn.LayerNorm(6)]),
    "LSTM": (2, 37, lambda: [SkipLSTM(37, 1)]),
    "LSTM, both ways": (1, 21, lambda: [nn.ELU(), SkipLSTM(21, 2, True), nn.Linear(42, 3)]),
    "SEANet encoder": (6, 1, lambda: reflected(lstm_layers=1, bidirectional=True).encoder()),
    "SEANet decoder": (1, 9, lambda: reflected(lstm_layers=1).decoder()),
    "DAC encoder": (10, 1, lambda: dac_stack(9, 16, (2, 5), anti_aliased_snake, 3).encoder()),
    "DAC decoder": (1, 9, lambda: dac_stack(9, 16, (2, 5), Snake, 7).decoder()),
}


@torch.no_grad()
def case_of(rows, width, make, frames=FRAMES, piece=PIECE):
    """A direction with seeded weights, clips, and what PyTorch gives for each piece alone."""
    torch.manual_seed(0)
    layers = Chain(*make())
    for name, weight in layers.named_parameters():
        if name.endswith(("alpha", "beta")):
            weight += 0.3 * torch.randn_like(weight).clamp(-2, 2)
    clips = [torch.randn(n, rows * width) for n in frames]
    reference = deepcopy(layers).double()
    expected = torch.cat(
        [
            reference(x.double().view(1, -1, width)).reshape(len(x), -1)
            for clip in clips
            for x in clip.split(piece)
            if len(x)
        ]
    )
    values = expected.shape[1]
    return (
        Direction(layers, rows, width, torch.float32, values, torch.float32, piece),
        clips,
        expected,
    )


def runner_of(direction, backend="native"):
    return backends.new_runner(direction, backend, "exact")


def run(direction, clips, backend="native"):
    return torch.cat(runner_of(direction, backend).run_clips(clips))


def kinds_of(stage):
    if hasattr(stage, "stages"):
        return [kind for inner in stage.stages for kind in kinds_of(inner)]
    return [type(stage)]


def assert_close(result, expected):
    assert (result - expected).abs().max() < 3e-5 * expected.abs().max()


@pytest.mark.parametrize("name", CASES)
def test_every_instruction_set_gives_pytorchs_values(name, monkeypatch):
    direction, clips, expected = case_of(*CASES[name])
    results = {}
    for isa in native.instruction_sets():
        monkeypatch.setenv("FASTTOK_ISA", isa)
        runner = runner_of(direction)
        assert set(kinds_of(runner.stage)) == {EngineStage}
        results[isa] = torch.cat(runner.run_clips(clips))
        assert_close(results[isa], expected)
    fused = [result for isa, result in results.items() if isa != "sse2"]
    assert all(torch.equal(result, fused[0]) for result in fused[1:])


@pytest.mark.parametrize("name", CASES)
def test_no_bit_depends_on_neighbours_order_or_threads(name, use_threads):
    direction, clips, _ = case_of(*CASES[name], frames=FRAMES[:-1])
    use_threads(1)
    runner = runner_of(direction)
    alone = [runner.run_clips([clip])[0] for clip in clips]
    use_threads(3)
    poison = torch.full_like(clips[1], torch.nan)
    together = runner.run_clips([x for clip in clips[::-1] for x in (clip, poison)])[::2]
    assert all(map(torch.equal, alone, together[::-1]))


def test_the_sine_holds_over_many_turns():
    x = torch.linspace(-300, 300, 40_000).view(400, -1)
    layer = Snake(100)
    direction = Direction(Chain(layer), 1, 100, torch.float32, 100, torch.float32, PIECE)
    exact = x.double() + x.double().sin().square()
    assert ((run(direction, [x]) - exact).abs() < 1.5e-7 * (1 + x.abs())).all()


class Centre(nn.Module):
    """A user's layer, which sees the whole piece and changes the width."""

    def forward(self, x):
        return (x - x.mean(1, keepdim=True)).repeat(1, 1, 2)


def mixed_layers():
    teacher = Chain(nn.Unflatten(1, (-1, 4)), nn.Flatten(2), Centre(), CentredConv(8, 300, 3))
    stack = dac_stack(6, 4, (2, 2), Snake, 3).encoder()
    half_known = Residual(nn.Linear(306, 306), nn.SiLU())
    return [Concat(stack, teacher), nn.Linear(306, 306), half_known, SkipLSTM(306, 1)]


def test_only_the_layers_that_the_engine_lacks_stay_in_pytorch():
    direction, clips, expected = case_of(4, 1, mixed_layers, (1, 5, 23), piece=10)
    runner = runner_of(direction)
    engine, pytorch = EngineStage, AssistedStage
    assert kinds_of(runner.stage) == [engine, pytorch, engine, engine, pytorch, engine]
    assert_close(torch.cat(runner.run_clips(clips)), expected)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_batch_1_on_one_thread_equals_batch_512_on_three(backend, use_threads):
    frames = [1 + n * n % 3 for n in range(510)] + [25, 97]
    torch.manual_seed(0)
    direction = case_of(4, 1, mixed_layers, (1,), piece=10)[0]
    clips = [torch.randn(n, 4) for n in frames]
    use_threads(3)
    runner = runner_of(direction, backend)
    slots = [runner.new_slot() for _ in clips]
    together = runner.step(slots, frames, torch.cat(clips)).split(frames)
    assert torch.get_num_threads() == 3
    use_threads(1)
    for index in [*range(0, 510, 37), 510, 511]:
        assert torch.equal(runner.run_clips([clips[index]])[0], together[index])


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_clip_goes_on_only_after_whole_pieces(backend):
    direction, (clip,), expected = case_of(*CASES["7 taps"], frames=(25,), piece=10)
    runner = runner_of(direction, backend)
    slot = runner.new_slot()
    assert runner.grain == 10
    parts = [runner.step([slot], [len(x)], x) for x in clip.split([10, 15])]
    assert_close(torch.cat(parts), expected)
    with pytest.raises(FasttokError, match="multiple of 10 frames"):
        runner.step([slot], [1], clip[:1])


def test_rows_that_fill_no_whole_frames_stay_in_pytorch():
    def layers():
        return [nn.ZeroPad2d((0, 0, 1, 0)), CentredConv(3, 3, 3), nn.ZeroPad2d((0, 0, 0, -1))]

    direction, clips, expected = case_of(1, 3, layers, (1, 8))
    assert kinds_of(runner_of(direction).stage) == [AssistedStage]
    assert_close(run(direction, clips), expected)


def test_weights_that_are_not_finite_are_refused():
    direction, _, _ = case_of(*CASES["snakes"], frames=(1,))
    direction.layers[0].alpha.data[0] = torch.nan
    with pytest.raises(FasttokError, match="NaN or infinite"):
        runner_of(direction)


def test_a_gpu_gets_the_torch_back_end():
    gpu = torch.device("cuda")
    assert backends.choose(None, gpu, "exact", causal=False) == "torch"
    for backend, precision in (("native", "exact"), (None, "fast")):
        with pytest.raises(FasttokError, match="causal codecs only"):
            backends.choose(backend, gpu, precision, causal=False)


def test_a_layer_may_run_a_runner_of_its_own(use_threads):
    direction, (clip,), expected = case_of(*CASES["7 taps"], frames=(5,))
    inner = runner_of(direction, "torch")

    class Wrapper(Chain):
        def forward(self, x, state=None):
            return inner.run_clips([x[0]])[0][None]

    use_threads(1)
    outer = replace(direction, layers=Chain(Wrapper(direction.layers)))
    assert_close(run(outer, [clip]), expected)
