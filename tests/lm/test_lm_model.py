import copy
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from analysis.fake_corpus import write_tokens
from lm_corpora import MIXED, POOLED, random_clip, small_tokenizer, write_chapters

import fasttok
from fasttok import FasttokError, SpeechDataset, SpeechLM, Vocabulary
from fasttok.lm.evaluation import asr_error_rates, loss_per_second, story_cloze, tts_error_rates
from fasttok.lm.generation import CutShortWarning
from fasttok.lm.sequences import Document, decode, encode

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 330}
UTTERANCES = 3


def text_model(kind="Llama", **config):
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**SIZES | config)
    return transformers.AutoModelForCausalLM.from_config(config)


def trainer(model, dataset, out, steps, **options):
    options = {
        "learning_rate": 1e-2,
        "per_device_train_batch_size": 1,
        "save_strategy": "no",
    } | options
    arguments = transformers.TrainingArguments(
        out, max_steps=steps, use_cpu=True, disable_tqdm=True, report_to=[], **options
    )
    return transformers.Trainer(model, arguments, train_dataset=dataset)


def batch_of(rows):
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


@pytest.fixture(scope="module")
def fresh(pooled, vocabulary):
    """Its weights are large, so that every input matters."""
    model = SpeechLM.wrap(text_model(initializer_range=0.2, tie_word_embeddings=True), vocabulary)
    for head in (*model.audio_heads, model.marker_head):
        torch.nn.init.normal_(head.weight, std=0.2)
    return model


@pytest.fixture(scope="module")
def overfitted(real_speech, tmp_path_factory):
    folder = tmp_path_factory.mktemp("overfitted")
    tokenizer = small_tokenizer(texts=[record.text.lower() for record in real_speech.values()])
    model = SpeechLM.wrap(text_model(), real_speech, tokenizer, lowercase=True)
    mix = {"asr": 1, "tts": 1}
    dataset = SpeechDataset(real_speech, model.vocabulary, 72, mix=mix, cache=folder)
    run = trainer(model, dataset, folder, 120, per_device_train_batch_size=3, warmup_steps=10)
    run.train()
    run.save_model()
    return SpeechLM.from_pretrained(folder)


def test_a_small_llama_transcribes_and_speaks_what_it_overfitted(overfitted, real_speech):
    records = list(real_speech.values())
    texts = [record.text.lower() for record in records]
    assert len(set(texts)) == UTTERANCES
    assert overfitted.transcribe(records) == texts
    assert overfitted.transcribe(torch.tensor(records[0].codes)) == texts[0]
    for codes, record in zip(overfitted.speak(texts, temperature=0), records, strict=True):
        np.testing.assert_array_equal(codes, record.codes)
    rates = asr_error_rates(overfitted, real_speech)
    assert (rates.wer, rates.cer) == (0, 0)
    assert rates.words >= 3 * UTTERANCES


def test_speech_streams_into_the_codec_as_it_is_made(overfitted, real_speech, real_model):
    codec, record = fasttok.load(real_model), next(iter(real_speech.values()))
    steps, waves, steps_before = [], [], []
    with overfitted.language_model.model.register_forward_hook(lambda *_: steps.append(1)):
        for wave in overfitted.speak_stream(record.text, codec, temperature=0):
            waves.append(wave)
            steps_before.append(len(steps))
    assert steps_before == list(range(8, 8 + record.codes.shape[1]))
    torch.testing.assert_close(torch.cat(waves), codec.decode(record.codes), atol=1e-5, rtol=0)

    class Listener:
        spellings = None

        def transcribe(self, heard, sample_rate, language):
            assert (len(heard[0]), sample_rate) == (sum(map(len, waves)), 24_000)
            return [f"{record.text} more"]

    rates = tts_error_rates(overfitted, [record.text], codec, Listener(), temperature=0)
    assert rates.wer == pytest.approx(1 / rates.words)


@pytest.mark.parametrize(("books", "lead"), [(MIXED, 2), ([(300, 50)], None)])
def test_other_codecs_and_a_lead_are_learned(tmp_path, tokenizer, books, lead):
    rng = np.random.default_rng(0)
    clips = [random_clip(rng, name, books, 2 + n) for n, name in enumerate("ab")]
    corpus = fasttok.open_tokens(write_tokens(tmp_path / "tokens", clips, books))
    model = SpeechLM.wrap(text_model(num_hidden_layers=1), corpus, tokenizer, lead=lead)
    dataset = SpeechDataset(corpus, model.vocabulary, 64, mix={"tts": 1})
    trainer(model, dataset, tmp_path, 80).train()
    spoken = model.speak([clip["text"] for clip in clips], temperature=0)
    assert [x.tolist() for x in spoken] == [x.codes.tolist() for x in corpus.values()]
    # A voice is continued: here, the first word and the first frame.
    (first, rest), frame = clips[1]["text"].split(" ", 1), model.vocabulary.frame_columns
    more = model.speak(rest, voice=(first, spoken[1][:, :frame]), temperature=0)
    assert torch.equal(more, spoken[1][:, frame:])


@pytest.mark.parametrize("kind", ["Llama", "Qwen2", "Mistral"])
def test_wrapping_leaves_the_text_logits_alone(pooled, tokenizer, kind):
    base, ids = text_model(kind).eval(), torch.randint(300, (2, 9))
    before = base(ids).logits
    model = SpeechLM.wrap(base, pooled, tokenizer)
    assert torch.equal(model(ids).logits, before)
    assert torch.equal(base(ids).logits, before)


def test_unfit_models_and_inputs_are_refused(fresh, pooled, tokenizer, tiny_model, tmp_path):
    text_model().save_pretrained(tmp_path)
    flat = Vocabulary.of(pooled, tokenizer, layout="flat")
    for call, message in [
        (
            lambda: SpeechLM.wrap(text_model("Granite", logits_scaling=2.0), pooled, tokenizer),
            "LLaMA kind",
        ),
        (lambda: SpeechLM.wrap(text_model(vocab_size=99), pooled, tokenizer), "the model 99"),
        (lambda: SpeechLM.wrap(text_model(), flat), "delay layout"),
        (lambda: SpeechLM.wrap(tmp_path / "missing", pooled), "not a folder"),
        (lambda: SpeechLM.from_pretrained(tmp_path), "no SpeechLM"),
        (lambda: fresh(torch.tensor([[1, flat.offset]])), "delay layout"),
        (lambda: fresh.transcribe(np.zeros((8, 4), int)), "3 codebooks"),
        (lambda: fresh.transcribe(np.full((3, 4), 13)), "codebook 1 has codes"),
        (lambda: fresh.speak(" "), "text to speak"),
        (lambda: fresh.speak("a", voice="me"), "a voice is"),
        (lambda: fresh.speak("a", temperature=-1), "temperature"),
        (lambda: fresh.speak_stream("a", fasttok.load(tiny_model)), "another codec"),
        (lambda: asr_error_rates(fresh, write_chapters(tmp_path / "b", MIXED)), "another codec"),
    ]:
        with pytest.raises(FasttokError, match=message):
            call()


def test_packed_documents_do_not_see_each_other(fresh, pooled, vocabulary):
    row = max(
        SpeechDataset(
            pooled, vocabulary, 96, mix={"asr": 1, "tts": 1, "interleaved": 1}
        ).one_pass(),
        key=lambda row: (row["position_ids"] == 0).sum(),
    )
    output, alone = fresh(**batch_of([row])), []
    for document in decode(row["input_ids"], vocabulary):
        ids, mask, _ = encode([document], vocabulary)
        ids = torch.tensor(ids).long()[None]
        alone.append(fresh(ids, ids.where(torch.tensor(mask), -100)).losses)
    assert len(alone) > 2
    alone = torch.cat(alone, -1)
    torch.testing.assert_close(output.losses[..., : alone.shape[-1]], alone, atol=1e-4, rtol=0)
    torch.testing.assert_close(output.loss, alone.sum() / (row["labels"] != -100).sum())


def test_scores_are_the_logits_log_probabilities(fresh, pooled, vocabulary):
    context, ending, other = (record.codes for record in list(pooled.values())[:3])
    ids = torch.tensor(encode([Document("", [context, ending])], vocabulary).ids).long()
    logits, start = fresh(ids[None]).audio_logits, 1 + context.shape[1] + 2 + 1
    terms = [
        logits[book][0, start + column + book - 1].log_softmax(0)[ending[book, column]].item()
        for book, step in enumerate([2, 1, 1])
        for column in range(0, ending.shape[1], step)
    ]
    assert fresh.score(context, [other, ending])[1] == pytest.approx(np.mean(terms), abs=1e-4)
    assert fresh.score(context, [ending], mean=False) == pytest.approx(sum(terms), abs=1e-3)
    better, worse = sorted([ending, other], key=lambda x: -fresh.score(context, [x]))
    stories = [(context, better, worse)] * 2 + [(context, worse, better), ("the cat", other, other)]
    assert story_cloze(fresh, stories) == 2.5 / 4


def test_loss_per_second_counts_each_token_once(pooled, vocabulary):
    model = SpeechLM.wrap(text_model(), vocabulary)
    for head in model.audio_heads:
        torch.nn.init.zeros_(head.weight)
    guessing = [rate * math.log(size + (k == 0)) for k, (size, rate) in enumerate(POOLED)]
    assert loss_per_second(model, pooled.values()) == pytest.approx(guessing)


@pytest.mark.filterwarnings("ignore::fasttok.lm.generation.CutShortWarning")
def test_the_cache_and_batches_change_nothing(fresh, pooled, vocabulary):
    texts, options = ["the cat", "a very old dog sat on it"], {"temperature": 0, "max_seconds": 0.8}
    together = fresh.speak(texts, **options)
    for text, codes in zip(texts, together, strict=True):
        assert torch.equal(fresh.speak(text, **options), codes)
        ids = encode(
            [Document("tts", [vocabulary.text.encode(text), codes.numpy()])], vocabulary
        ).ids
        logits, start = (
            fresh(torch.tensor(ids).long()[None]).audio_logits,
            (ids[1] < ids[1, 0]).argmax(),
        )
        for book in (1, 2):
            assert torch.equal(
                logits[book][0, start + book - 1 :][: codes.shape[1]].argmax(1), codes[book]
            )
    records = list(pooled.values())[:3]
    with pytest.warns(CutShortWarning):
        assert fresh.transcribe(records, max_tokens=5) == fresh.transcribe(
            records, max_tokens=5, batch=1
        )
    sampled = [
        fresh.continue_speech(records[0], seed=n, max_seconds=0.8).tolist() for n in (1, 1, 2)
    ]
    assert sampled[0] == sampled[1] != sampled[2]
    vocabulary.checked_codes(sampled[2])
    assert fresh.training


def test_training_resumes_and_accumulates_exactly(fresh, pooled, vocabulary, tmp_path):
    def trained(out, resume=None, **options):
        model, dataset = copy.deepcopy(fresh), SpeechDataset(pooled, vocabulary, 48)
        run = trainer(model, dataset, tmp_path / out, 4, optim="sgd", max_grad_norm=0, **options)
        run.train(resume)
        assert math.isfinite(run.evaluate(dataset.one_pass()[:2])["eval_loss"])
        return model

    whole = trained("a", per_device_train_batch_size=2, save_strategy="steps", save_steps=2)
    checkpoint = str(tmp_path / "a/checkpoint-2")
    for other in (
        trained("b", checkpoint, per_device_train_batch_size=2),
        trained("c", gradient_accumulation_steps=2, activation_checkpointing=True),
    ):
        torch.testing.assert_close(other.state_dict(), whole.state_dict())
    assert not torch.equal(whole.audio_embeddings.weight, fresh.audio_embeddings.weight)
    loaded = SpeechLM.from_pretrained(
        Path(shutil.move(tmp_path / "a/checkpoint-4", tmp_path / "moved"))
    )
    torch.testing.assert_close(loaded.state_dict(), whole.state_dict(), atol=0, rtol=0)
    assert loaded.language_model.lm_head.weight is loaded.get_input_embeddings().weight
    assert loaded.vocabulary == vocabulary
    torch.testing.assert_close(loaded.score("the", ["cat"]), whole.score("the", ["cat"]))
