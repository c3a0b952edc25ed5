"""Chooses the back end for a device, and says what is available."""

import warnings
from functools import cache

import torch

from fasttok.engine import cuda, native, self_check
from fasttok.engine.pieces import PieceRunner, TorchStage
from fasttok.engine.reference import TorchRunner
from fasttok.engine.runner import Direction, Runner
from fasttok.engine.stages import native_stage
from fasttok.errors import FasttokError

BACKENDS = ("native", "torch")
PRECISIONS = ("exact", "fast")


def why_no_engine(device: torch.device) -> str | None:
    if device.type == "cuda":
        return cuda.why_unusable(device)
    if device.type != "cpu":
        return f"the native engine has no back end for {device.type}"
    try:
        native.instruction_sets()
    except ImportError as error:
        return f"the CPU engine is not built ({error}); run `pip install .` in fasttok's folder"
    return None


def choose(backend: str | None, device: torch.device, precision: str, causal: bool = True) -> str:
    """The name of the back end that will run; one that was asked for and is missing is an error."""
    if backend not in (None, *BACKENDS):
        raise FasttokError(f"backend is {backend!r}; it must be one of {', '.join(BACKENDS)}")
    if precision not in PRECISIONS:
        raise FasttokError(f"precision is {precision!r}; it must be one of {', '.join(PRECISIONS)}")
    if not causal and device.type == "cuda":
        if backend == "native" or precision == "fast":
            raise FasttokError(
                "the CUDA engine runs causal codecs only; this one runs on a GPU with "
                'backend="torch" and precision="exact"'
            )
        return "torch"
    if backend != "torch" and (reason := why_no_engine(device)):
        if backend == "native" or device.type == "cpu" or precision == "fast":
            raise FasttokError(reason)
        if device.type == "cuda":
            _say_once(f"using the slower torch back end, because {reason}")
        backend = "torch"
    backend = backend or "native"
    if precision == "fast" and (backend, device.type) != ("native", "cuda"):
        raise FasttokError('precision="fast" needs the native engine on a CUDA device')
    return backend


@cache
def _say_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def device_kind(backend: str, device: torch.device) -> str:
    """The engine gives the same bits on all devices of one kind."""
    if device.type == "cuda":
        return "cuda sm_{}{}".format(*torch.cuda.get_device_capability(device))
    if backend == "native" and native.instruction_set() == "sse2":
        return "cpu without fma"
    return device.type


def new_runner(direction: Direction, backend: str, precision: str) -> Runner:
    if direction.piece_frames is not None:
        stage = native_stage(direction) if backend == "native" else TorchStage(direction.layers)
        return PieceRunner(direction, stage)
    if backend == "torch":
        return TorchRunner(direction)
    device = next(direction.layers.parameters()).device
    if device.type == "cpu":
        return native.CpuRunner(direction)
    runner = cuda.CudaRunner(direction, cuda.Gpu(device), precision)
    self_check.verify(runner, direction, precision)
    return runner


def report() -> dict[str, str]:
    """A line on each back end, for `fasttok info`."""
    if reason := why_no_engine(torch.device("cpu")):
        cpu = f"missing: {reason}"
    else:
        cpu = f"ready: {native.instruction_set()}, {native.engine_threads()} threads"
    if reason := why_no_engine(torch.device("cuda")):
        gpu = f"missing: {reason}"
    else:
        gpu = f"ready: {torch.cuda.get_device_name()}"
    return {
        "native cpu": cpu,
        "native cuda": gpu,
        "torch": f"ready: torch {torch.__version__}",
    }
