"""A Hugging Face tokenizer, as transcripts need it."""

import hashlib
import json
import os
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fasttok.errors import FasttokError
from fasttok.lm.extra import require_extra

FILES = ("*.json", "*.model", "merges.txt", "vocab.txt")
KEPT_WORDS = 1 << 17
# LLaMA 3's and Qwen's patterns. Like GPT-2's, they never match a space after another character.
_BEFORE_DIGITS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_AFTER_DIGITS = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_WORD_SPLITS = [
    {
        "type": "Split",
        "pattern": {"Regex": _BEFORE_DIGITS + digits + _AFTER_DIGITS},
        "behavior": "Isolated",
        "invert": False,
    }
    for digits in (r"\p{N}{1,3}", r"\p{N}")
]


@dataclass(frozen=True)
class TextTokenizer:
    """Names a tokenizer, and loads it when it is first used."""

    name: str = field(compare=False)
    size: int
    hash: str  # of the tokens and their ids
    lowercase: bool

    @classmethod
    def of(cls, source: Any, lowercase: bool = False) -> "TextTokenizer":
        """From a Hugging Face id, a folder, or a tokenizer of transformers or tokenizers."""
        tokenizer = _loaded(source)
        ids = sorted((id, token) for token, id in tokenizer.get_vocab().items())
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        if len(ids) <= len(tokenizer.all_special_ids):  # what transformers makes of no files
            raise FasttokError(f"{name or 'the tokenizer'} holds no text vocabulary")
        digest = "sha256:" + hashlib.sha256(json.dumps(ids).encode()).hexdigest()
        text = cls(name or tokenizer.name_or_path, ids[-1][0] + 1, digest, lowercase)
        text.__dict__["tokenizer"] = tokenizer
        return text

    def found_at(self, source: Any) -> "TextTokenizer":
        """The same tokenizer from another place."""
        other = self.of(source, self.lowercase)
        if other != self:
            raise FasttokError(
                f"the text tokenizer {other.name} ({other.size:,} tokens) is not the "
                f"vocabulary's, {self.name} ({self.size:,} tokens)"
            )
        text = replace(self)
        text.__dict__["tokenizer"] = other.tokenizer
        return text

    @cached_property
    def tokenizer(self) -> Any:
        if not self.name:
            raise FasttokError("the vocabulary does not say where its text tokenizer is; give it")
        return self.found_at(self.name).tokenizer

    @cached_property
    def rules(self) -> str:
        """All that ids depend on."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        return backend.to_str() if backend else f"{type(self.tokenizer)} {self.hash}"

    def encode(self, text: str) -> NDArray[np.int32]:
        """Words count as if single spaces parted them. A special token's name stays text."""
        return np.frombuffer(self.encode_bytes(text), np.int32)

    def encode_bytes(self, text: str, after_space: bool = False) -> bytes:
        words = (text.lower() if self.lowercase else text).split()
        return self._encode_words(words, after_space) if words else b""

    def decode(self, ids: Sequence[int] | NDArray[Any]) -> str:
        return str(self.tokenizer.decode([*map(int, ids)])).strip()

    def __getstate__(self) -> dict[str, Any]:
        return {key: x for key, x in self.__dict__.items() if key not in ("_encode_words", "rules")}

    @cached_property
    def _encode_words(self) -> Callable[[list[str], bool], bytes]:
        whole = self._encoder()
        if not (self.rules.startswith("{") and _splits_at_spaces(json.loads(self.rules))):
            return lambda words, after_space: whole(" " * after_space + " ".join(words))
        # Looking words up is ten times as fast as the tokenizer, which would bound an export.
        first = lru_cache(KEPT_WORDS)(whole)
        later = lru_cache(KEPT_WORDS)(lambda word: whole(f" {word}"))
        return lambda words, after_space: (
            (later if after_space else first)(words[0]) + b"".join(map(later, words[1:]))
        )

    def _encoder(self) -> Callable[[str], bytes]:
        if not self.rules.startswith("{"):  # written in Python
            settings = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
            tokenizer = self.tokenizer
            return lambda text: array("i", tokenizer.encode(text, **settings)).tobytes()
        from tokenizers import Tokenizer

        own = Tokenizer.from_str(self.rules)  # the caller's keeps its settings
        own.no_padding()
        own.no_truncation()
        own.encode_special_tokens = True
        return lambda text: array("i", own.encode(text, add_special_tokens=False).ids).tobytes()


def _loaded(source: Any) -> Any:
    require_extra("a text tokenizer")

    from tokenizers import Tokenizer
    from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

    from fasttok.analysis.models import loading, model_folder

    if isinstance(source, PreTrainedTokenizerBase):
        return source
    if isinstance(source, Tokenizer):
        return PreTrainedTokenizerFast(tokenizer_object=source)
    with loading(f"the text tokenizer {source}"):
        if os.path.isfile(name := os.fspath(source)):
            return PreTrainedTokenizerFast(tokenizer_file=name)
        return AutoTokenizer.from_pretrained(model_folder(name, *FILES), trust_remote_code=False)


def _splits_at_spaces(rules: dict[str, Any]) -> bool:
    """Whether a word's ids are sure to be the same in any sentence."""
    splitter = rules["pre_tokenizer"] or {}
    *earlier, last = splitter.get("pretokenizers") or [splitter]
    if last.get("type") != "ByteLevel" or last["add_prefix_space"]:
        return False
    splits = [step for step in earlier if step["type"] != "Digits"]
    added = [token for token in rules["added_tokens"] if not token["special"]]
    return (
        bool(splits or last["use_regex"])
        and all(step in _WORD_SPLITS for step in splits)
        and rules["normalizer"] in (None, {"type": "NFC"})
        and not rules["model"].get("dropout")
        and not any(x["lstrip"] or x["rstrip"] or " " in x["content"] for x in added)
    )
