import shutil
import warnings

import pytest
from lm_corpora import POOLED, small_tokenizer, write_chapters

import fasttok


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """Hugging Face's cache must stay where it is, so its constants are read first."""
    import huggingface_hub.constants  # noqa: F401

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    """Its folder."""
    from transformers import PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("tokenizer")
    PreTrainedTokenizerFast(tokenizer_object=small_tokenizer()).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def pooled(tmp_path_factory):
    """Six chapters of five clips, whose first codebook is at half the others' rate."""
    return fasttok.open_tokens(write_chapters(tmp_path_factory.mktemp("lm") / "pooled", POOLED))


@pytest.fixture(scope="session")
def vocabulary(pooled, tokenizer):
    return fasttok.Vocabulary.of(pooled, tokenizer)


@pytest.fixture(scope="session")
def real_speech(tmp_path_factory, data_dir, real_model):
    """Mimi's tokens of LibriSpeech's three shortest utterances."""
    folder = tmp_path_factory.mktemp("utterances")
    files = sorted((data_dir / "librispeech").rglob("*.flac"), key=lambda x: x.stat().st_size)
    for file in files[:3]:
        for source in (file, *file.parent.glob("*.trans.txt")):
            shutil.copy(source, folder)
    out = tmp_path_factory.mktemp("real") / "tokens"
    return fasttok.tokenize_dir(folder, out=out, model=real_model, device="cpu", progress=False)


@pytest.fixture(scope="session")
def indexed():
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip("megatron.core.datasets.indexed_dataset")
