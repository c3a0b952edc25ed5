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
