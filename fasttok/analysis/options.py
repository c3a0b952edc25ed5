"""What a report can be asked for. The command line imports this, so it imports nothing slow."""

from dataclasses import dataclass

WHISPER = "openai/whisper-base"
SPEAKER_MODEL = "Xenova/wavlm-base-plus-sv/onnx/model.onnx"
UTMOS_MODEL = "TigreGotico/utmos-onnx@ff41b8f440cb12ecda18261f9ff7326d058275ce/utmos22_strong.onnx"
SEGMENT_SECONDS, SEGMENTS = 3, 9  # over which drift is followed


@dataclass(frozen=True)
class Options:
    """The options of `fasttok report`."""

    codebook: int = 0  # the one that is plotted and learned; all are counted
    steps: int = 400  # of the language model; 0 leaves it out
    text_tokenizer: str | None = None  # None counts words
    audio: str | None = None  # what was tokenized; None leaves reconstruction quality out
    clips: int = 32  # decoded and scored
    models: tuple[str, ...] = ()  # each corpus's codec, if they are not where they were
    whisper: str = WHISPER
    language: str | None = None  # None detects it in each original clip
    speaker_model: str = SPEAKER_MODEL
    utmos_model: str = UTMOS_MODEL
    device: str | None = None
    seed: int = 0
    drift_steps: int = 300  # of the predictor of latents; 0 leaves drift out
