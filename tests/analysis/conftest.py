import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from metric_models import save_speaker_model, save_utmos_model
from oracle import TINY

import fasttok
from fasttok.analysis.options import Options
from fasttok.codecs import trained
from fasttok.train.objective import recipe_error

SAMPLES = Path(__file__).parents[2] / "samples"


@pytest.fixture(scope="session")
def whisper_model():
    """The folder of the smallest published Whisper."""
    try:
        return snapshot_download("openai/whisper-tiny", allow_patterns=["*.json", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"cannot download Whisper: {error}")


@pytest.fixture(scope="session")
def markup():
    return '<script>document.title = "ran"</script> <img src=x onerror="document.title=1"> &amp;'


@pytest.fixture(scope="session")
def spoken(tmp_path_factory, tiny_model, markup):
    """Tokens of the sample speech, with markup in a transcript, an id and the folder's name,
    and options that measure their quality with no download."""
    root = tmp_path_factory.mktemp("spoken")
    audio = root / "audio"
    audio.mkdir()
    shutil.copy(SAMPLES / "first.flac", audio / '"><b>first.flac')
    shutil.copy(SAMPLES / "second.wav", audio)
    (audio / '"><b>first.txt').write_text(markup)
    out = root / "<b>$x^{$ 语音.tokens"
    corpus = fasttok.tokenize_dir(audio, out=out, model=tiny_model, device="cpu", progress=False)
    options = Options(
        audio=str(audio),
        whisper=str(root / "no whisper"),
        speaker_model=save_speaker_model(root / "speaker.onnx"),
        utmos_model=save_utmos_model(root / "utmos.onnx"),
        device="cpu",
        steps=2,
    )
    return corpus, options


@pytest.fixture(scope="session")
def sphere_model(tmp_path_factory):
    """The folder of a small random SphereVAE: 8 dimensions at 25 Hz."""
    folder = tmp_path_factory.mktemp("sphere-model")
    config = trained.TrainedConfig("spherevae", TINY, posterior=trained.PosteriorConfig(dim=8))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        trained.save(trained.build(config, recipe_error), config, recipe_error, folder)
    return str(folder)
