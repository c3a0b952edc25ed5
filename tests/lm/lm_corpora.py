"""Small corpora of random codes in the shapes of several codecs, and a tokenizer for their text."""

import numpy as np
from analysis.fake_corpus import write_tokens
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

WORDS = "the cat dog sat ran on by a mat log red big and then it was very old".split()  # noqa: SIM905
MIMI = [(2048, 12.5)] * 8
POOLED = [(20, 6.25), (12, 12.5), (16, 12.5)]
SINGLE = [(65_536, 50)]
MIXED = [(9, 50), (7, 6.25), (5, 12.5)]


def random_clip(rng, id, books, frames, words=4, **fields):
    slowest = min(rate for _, rate in books)
    codes = [rng.integers(size, size=frames * round(rate / slowest)) for size, rate in books]
    return {"id": id, "codes": codes, "text": " ".join(rng.choice(WORDS, words))} | fields


def chapters(books, count=6, clips=5, frames=(2, 9), seed=0):
    """Numbered utterances of `count` speakers, in random order."""
    rng = np.random.default_rng(seed)
    rows = [
        random_clip(rng, f"{n}/{n}-{i:04d}.flac", books, rng.integers(*frames), speaker=str(n))
        for n in range(count)
        for i in range(clips)
    ]
    return [rows[i] for i in rng.permutation(len(rows))]


def write_chapters(folder, books, **options):
    return write_tokens(folder, chapters(books, **options), books)


def small_tokenizer(pre_tokenizer=None, texts=None):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer or pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<|end|>"],
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts or [" ".join(WORDS * 2)], trainer)
    return tokenizer
