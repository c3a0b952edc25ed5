"""What a recipe can say. docs/training.md describes each key."""

from itertools import pairwise
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, convert, field, structs

from fasttok.codecs.family import Layers, Positive, Size
from fasttok.codecs.trained import AdapterConfig, BranchConfig, PosteriorConfig, Table

Count = Annotated[int, Meta(ge=1)]
Amount = Annotated[float, Meta(ge=0, le=1e9)]
Share = Annotated[float, Meta(ge=0, le=1)]
Decay = Annotated[float, Meta(ge=0, lt=1)]
# A constant, or [share of the run, value] points that straight lines join.
Schedule = Amount | Annotated[tuple[tuple[Share, Amount], ...], Meta(min_length=1)]


def value_at(schedule: Schedule, progress: float) -> float:
    if not isinstance(schedule, tuple):
        return schedule
    shares, values = zip(*schedule, strict=True)
    return float(np.interp(progress, shares, values))


def values_of(schedule: Schedule) -> list[float]:
    return [value for _, value in schedule] if isinstance(schedule, tuple) else [schedule]


def _check_order(**schedules: Schedule) -> None:
    for name, points in schedules.items():
        if isinstance(points, tuple) and any(a[0] >= b[0] for a, b in pairwise(points)):
            raise ValueError(f"the points of `{name}` must come in order of the share of the run")


class Model(Table, frozen=True):
    family: str = "mimi"
    backbone: dict[str, Any] = field(default_factory=dict)  # the family's config.json keys
    pretrained: str | None = None  # its encoder and decoder stay frozen
    kept_codebooks: Layers = 0  # of its acoustic ones, which stay frozen too
    gain: Annotated[float, Meta(gt=0, le=10)] = 1.0  # of the new codebooks' way into its decoder
    adapter: AdapterConfig = AdapterConfig()

    def __post_init__(self) -> None:
        if self.gain != 1 and not self.pretrained:
            raise ValueError("`gain` needs a `pretrained` model")
        if self.pretrained and self.backbone:
            raise ValueError("a pretrained model brings its own `backbone`")
        if self.kept_codebooks and not self.pretrained:
            raise ValueError("`kept_codebooks` needs a `pretrained` model")


class Codebooks(Table, frozen=True):
    decay: Decay = 0.99
    dead_ratio: Decay = 0.02
    rotation_trick: bool = False


class Regularizer(Table, frozen=True):
    model: Literal["transformer", "gru"] = "transformer"
    streams: Count = 1
    dim: Size = 512
    layers: Count = 4
    heads: Count = 8
    temperature: Schedule = 0.1
    relative_temperature: bool = True
    soft_targets: bool = False  # the gradient also reaches the token that is predicted

    def __post_init__(self) -> None:
        _check_order(temperature=self.temperature)
        if min(values_of(self.temperature)) == 0:
            raise ValueError("`temperature` must stay above zero")


class Discriminators(Table, frozen=True):
    periods: tuple[Count, ...] = (2, 3, 5, 7, 11)
    period_channels: Annotated[tuple[Size, ...], Meta(min_length=1)] = (32, 128, 512, 1024)
    windows: tuple[Annotated[int, Meta(ge=16)], ...] = (2048, 1024, 512, 256, 128)
    window_channels: Size = 32
    hop_share: Annotated[float, Meta(ge=1 / 16, le=1)] = 0.25  # of each STFT window
    slope: Share = 0.2  # of the STFT discriminators' leaky ReLU
    scales: Annotated[int, Meta(ge=0, le=8)] = 0  # on the waveform, at rates that halve
    scale_channels: Annotated[int, Meta(ge=8, le=4096, multiple_of=8)] = 128

    def __post_init__(self) -> None:
        if not (self.periods or self.windows or self.scales):
            raise ValueError("give `periods` or `windows`; weights of zero turn the GAN off")


class Teacher(Table, frozen=True):
    model: str = "facebook/hubert-base-ls960"
    layer: int | Literal["mean"] = 9
    axis: Literal["channels", "time"] = "channels"  # of the distillation's cosine


class Mel(Table, frozen=True):
    # A window, its bands and its weight. With none, it is `MelDistance`.
    scales: tuple[tuple[Annotated[int, Meta(ge=16, le=1 << 16)], Size, Positive], ...] = ()


class Weights(Table, frozen=True):
    mel: Schedule = 0.0
    stft: Schedule = 0.0
    waveform: Schedule = 0.0
    adversarial: Schedule = 0.0
    features: Schedule = 0.0
    latent: Schedule = 0.0
    distillation: Schedule = 0.0
    anchor: Schedule = 0.0
    semantic: Schedule = 0.0
    codebook: Schedule = 0.0
    commitment: Schedule = 0.0
    ar: Schedule = 0.0
    kl: Schedule = 0.0

    def __post_init__(self) -> None:
        _check_order(**structs.asdict(self))
        if not self.used():
            raise ValueError("every loss has a weight of zero")

    def used(self) -> set[str]:
        return {name for name, weight in structs.asdict(self).items() if any(values_of(weight))}

    def at(self, progress: float) -> dict[str, float]:
        """The losses that count at this point of the run."""
        weights = {name: value_at(w, progress) for name, w in structs.asdict(self).items()}
        return {name: weight for name, weight in weights.items() if weight}


class Optimizer(Table, frozen=True):
    rate: Schedule = 1e-4
    betas: tuple[Decay, Decay] = (0.8, 0.99)
    weight_decay: Amount = 0.01
    clip: Positive = 1000.0

    def __post_init__(self) -> None:
        _check_order(rate=self.rate)


class Data(Table, frozen=True):
    batch: Count = 8
    seconds: Annotated[float, Meta(gt=0, le=600)] = 4.0
    validation_share: Annotated[float, Meta(gt=0, le=0.5)] = 0.05
    validation_speakers: tuple[str | int, ...] = ()
    excluded_speakers: tuple[str | int, ...] = ()
    validation_batches: Count = 8
    workers: Annotated[int, Meta(ge=0)] = 0


class Run(Table, frozen=True):
    steps: Count = 1000
    accumulate: Count = 1
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    seed: Annotated[int, Meta(ge=0, lt=1 << 32)] = 0
    log_every: Count = 10
    validate_every: Count = 1000
    checkpoint_every: Count = 1000


class BaseRecipe(Table, frozen=True, kw_only=True):
    weights: Weights
    model: Model = Model()
    mel: Mel = Mel()
    discriminators: Discriminators = Discriminators()
    teacher: Teacher = Teacher()
    optimizer: Optimizer = Optimizer()
    data: Data = Data()
    run: Run = Run()


class Recipe(BaseRecipe, frozen=True, kw_only=True):
    """For tokens."""

    quantizer: BranchConfig
    codebooks: Codebooks = Codebooks()
    regularizer: Regularizer = Regularizer()


class ContinuousRecipe(BaseRecipe, frozen=True, kw_only=True):
    latents: PosteriorConfig
    initial_noise: Positive | None = None  # against a mean of unit variance; None leaves it fresh


def recipe_of(table: dict[str, Any]) -> BaseRecipe:
    """Raises msgspec's ValidationError."""
    return convert(table, ContinuousRecipe if "latents" in table else Recipe)
