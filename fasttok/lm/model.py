"""A transformers causal model that also reads and writes audio tokens."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fasttok.errors import FasttokError
from fasttok.lm import generation, scoring
from fasttok.lm.batches import IGNORED, Speech, evaluating
from fasttok.lm.extra import require_extra
from fasttok.lm.generation import Sampling
from fasttok.lm.text import FILES
from fasttok.lm.vocabulary import Tokens, Vocabulary

require_extra("SpeechLM")

from transformers import (  # noqa: E402
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.configuration_utils import SubConfigSpec  # noqa: E402
from transformers.utils import ModelOutput  # noqa: E402

from fasttok.analysis.models import loading, model_folder  # noqa: E402

if TYPE_CHECKING:
    from fasttok.codecs.codec import Codec

WEIGHTS = ("model.safetensors", "model-*.safetensors")


class SpeechLMConfig(PreTrainedConfig):
    model_type = "fasttok_speech_lm"
    sub_configs_defaults: ClassVar = {"text_config": SubConfigSpec(AutoConfig, "llama")}

    text_config: Any = None
    vocabulary: dict[str, Any] | None = None


@dataclass
class SpeechLMOutput(ModelOutput):
    """With labels, the first two: each head then runs only where it has a target."""

    loss: Tensor | None = None  # the mean over all targets of all streams
    losses: Tensor | None = None  # [batch, streams, steps]: each label's, in nats, or 0
    logits: Tensor | None = None  # [batch, steps, text]: the wrapped model's own head
    marker_logits: Tensor | None = None  # [batch, steps, markers]: one softmax with `logits`
    audio_logits: tuple[Tensor, ...] | None = None  # the first has one more class, <stop>


class SpeechLM(PreTrainedModel):
    """A step's input is the sum of its streams' embeddings, and each codebook has its own head."""

    config: SpeechLMConfig
    base_model_prefix = "speech_lm"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True
    # The wrapped model decides.
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True

    def __init__(self, config: SpeechLMConfig) -> None:
        super().__init__(config)
        self.vocabulary = Vocabulary.from_dict(config.vocabulary)
        self._attach(AutoModelForCausalLM.from_config(config.text_config))
        self.post_init()

    @classmethod
    def wrap(
        cls,
        model: Any,
        tokens: Tokens | Vocabulary,
        tokenizer: Any = None,
        *,
        lead: int | None = None,
        lowercase: bool = False,
    ) -> "SpeechLM":
        """`model` is a causal model, which is not copied, or its Hugging Face id or folder.

        `tokens` names the codec. The `tokenizer` defaults to the one that came with the model.
        """
        is_named = isinstance(model, str | os.PathLike)
        source = os.fspath(model) if is_named else model.name_or_path
        if is_named:
            model = _load(AutoModelForCausalLM, source, dtype=torch.float32)
        rows = model.get_input_embeddings().num_embeddings
        if not isinstance(tokens, Vocabulary):
            tokenizer = (source or None) if tokenizer is None else tokenizer
            vocabulary = Vocabulary.of(tokens, tokenizer, lead=lead, lowercase=lowercase)
        elif tokenizer is not None or lead is not None or lowercase:
            raise FasttokError("a Vocabulary settles the tokenizer, lead and lowercase")
        else:
            vocabulary = tokens
        if vocabulary.layout != "delay":
            raise FasttokError("SpeechLM takes the delay layout; a flat one needs no wrapping")
        if vocabulary.text and vocabulary.text.size > rows:
            raise FasttokError(
                f"the text tokenizer has {vocabulary.text.size:,} tokens, and the model {rows:,}"
            )
        config = SpeechLMConfig(text_config=model.config, vocabulary=vocabulary.to_dict())
        attention = model.config._attn_implementation
        config._attn_implementation = {"": attention, "text_config": attention}
        with torch.device("meta"):  # initialising must not touch the real weights
            wrapped = cls(config)
        wrapped.vocabulary = vocabulary
        wrapped._attach(model)
        wrapped._require_plain_head()
        return wrapped.train(model.training)

    @classmethod
    def from_pretrained(cls, model: Any, **options: Any) -> Any:  # type: ignore[override]
        """What `save_pretrained` or a `Trainer` wrote: a folder, or a Hugging Face id."""
        with loading(name := os.fspath(model)):
            folder = model_folder(name, *FILES, *WEIGHTS)
            if PreTrainedConfig.get_config_dict(folder)[0].get("vocabulary") is None:
                raise FasttokError("it is no SpeechLM; SpeechLM.wrap makes one of a text model")
        loaded = _load(super(), str(folder), **options)
        if loaded.vocabulary.text:
            loaded.vocabulary = Vocabulary.from_dict(loaded.config.vocabulary, folder)
        return loaded

    def save_pretrained(self, save_directory: Any, *arguments: Any, **options: Any) -> None:
        """With the vocabulary and the text tokenizer."""
        super().save_pretrained(save_directory, *arguments, **options)
        if self.vocabulary.text and options.get("is_main_process", True):
            self.vocabulary.text.tokenizer.save_pretrained(save_directory)

    def forward(
        self,
        input_ids: Tensor,
        labels: Tensor | None = None,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
    ) -> SpeechLMOutput:
        """`input_ids` and `labels` are [batch, 1 + codebooks, steps], or [batch, steps] of text.

        Labels are not shifted. Attention does not cross a place where `position_ids` start again.
        """
        hidden = self.hidden_states(input_ids, position_ids, attention_mask)
        if labels is None:
            return SpeechLMOutput(
                logits=self.language_model.get_output_embeddings()(hidden),
                marker_logits=self.marker_head(hidden),
                audio_logits=tuple(head(hidden) for head in self.audio_heads),
            )
        labels = self._streams(labels, IGNORED)
        losses = self._losses(hidden, labels)
        if num_items_in_batch is None:
            num_items_in_batch = (labels[..., 1:] != IGNORED).sum()
        return SpeechLMOutput(
            losses.sum() / torch.as_tensor(num_items_in_batch).clamp(min=1), losses
        )

    def hidden_states(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: Any = None,
    ) -> Tensor:
        offset, pad = self.vocabulary.offset, self.vocabulary.markers.pad
        ids = self._streams(input_ids, pad).mT
        is_text = ids < offset
        text = self.get_input_embeddings()(ids[..., 0].where(is_text[..., 0], 0))
        others = self.audio_embeddings((ids.masked_fill(is_text, pad) - offset).flatten(0, 1))
        return self.language_model.base_model(
            inputs_embeds=text * is_text[..., :1] + others.view_as(text),
            position_ids=position_ids,
            attention_mask=attention_mask,
            cache=cache,
            use_cache=cache is not None,  # with a cache, transformers lets packed documents mix
        ).last_hidden_state

    def text_logits(self, hidden: Tensor) -> Tensor:
        """Stream 0's classes: the wrapped model's, then the markers."""
        text = self.language_model.get_output_embeddings()(hidden)
        return torch.cat([text, self.marker_head(hidden)], -1)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.language_model.get_input_embeddings()

    def transcribe(
        self, speech: Speech | list[Speech], *, max_tokens: int | None = None, batch: int = 16
    ) -> Any:
        """Codes [codebooks, frames] or a corpus's record -> text; or list to list."""
        clips = speech if isinstance(speech, list) else [speech]
        texts = generation.transcribe(self, clips, max_tokens, batch)
        return texts if clips is speech else texts[0]

    def speak(
        self, text: str | list[str], *, voice: Any = None, batch: int = 16, **sampling: Any
    ) -> Any:
        """Text -> codes [codebooks, frames]; or list to list. The options are `Sampling`'s.

        `voice` is a record, or a pair of a transcript and its codes, which the speech continues.
        """
        texts = [text] if isinstance(text, str) else text
        prompts = [generation.speech_prompt(self.vocabulary, x, voice) for x in texts]
        codes = generation.speak(self, prompts, Sampling(**sampling), batch)
        return codes[0] if isinstance(text, str) else codes

    def speak_stream(
        self, text: str, codec: "Codec", *, voice: Any = None, **sampling: Any
    ) -> Iterator[Tensor]:
        """As `speak`, but each frame's samples come as soon as its last codebook is known."""
        self.vocabulary.require_codec(codec.describe(), "the codec is")
        prompt = generation.speech_prompt(self.vocabulary, text, voice)
        return generation.stream(self, prompt, Sampling(**sampling), codec.decode_stream())

    def continue_speech(self, speech: Speech, **sampling: Any) -> Tensor:
        """The codes of what might be said next."""
        prompt = generation.continuation_prompt(self.vocabulary, speech)
        return generation.speak(self, [prompt], Sampling(**sampling), 1)[0]

    def score(
        self, context: Speech | str | None, endings: Sequence[Speech | str], *, mean: bool = True
    ) -> Tensor:
        """Each ending's log-probability after `context`: a token's mean, or else the sum."""
        return scoring.score(self, [(context, ending) for ending in endings], mean)

    def _attach(self, model: Any) -> None:
        """Take `model`, and make fresh embeddings and heads on its device."""
        text, vocabulary = model.get_input_embeddings().weight, self.vocabulary
        width, place = text.shape[1], {"device": text.device, "dtype": text.dtype}
        self.language_model = model
        self.audio_embeddings = nn.EmbeddingBag(  # of the markers too
            vocabulary.size - vocabulary.offset,
            width,
            mode="sum",
            padding_idx=vocabulary.markers.pad - vocabulary.offset,
            **place,
        )
        classes = [size + (book == 0) for book, size in enumerate(vocabulary.sizes)]
        self.audio_heads = nn.ModuleList(nn.Linear(width, size, **place) for size in classes)
        self.marker_head = nn.Linear(width, len(vocabulary.markers), **place)
        with torch.no_grad():  # a step of audio starts about as large as a text token
            self.audio_embeddings.weight.normal_().mul_(text.std() * len(classes) ** -0.5)
            for head in (*self.audio_heads, self.marker_head):
                head.weight.normal_(0, 0.1 * width**-0.5)
                head.bias.zero_()

    def _init_weights(self, module: nn.Module) -> None:
        """`_attach` has done it."""

    def _require_plain_head(self) -> None:
        """Some models scale or cap their logits outside the head, and would be changed."""
        ids = torch.arange(min(4, self.vocabulary.offset), device=self.device)[None]
        if ids.numel() and not ids.is_meta:
            with evaluating(self), torch.no_grad():
                ours, theirs = self(ids).logits, self.language_model(input_ids=ids).logits
            if not torch.equal(ours.float(), theirs.float()):
                raise FasttokError(
                    f"{type(self.language_model).__name__} is not of the LLaMA kind: "
                    "its logits are more than its head's output"
                )

    def _streams(self, ids: Tensor, fill: int) -> Tensor:
        books = len(self.audio_heads)
        if ids.ndim == 2 and not (ids >= self.vocabulary.offset).any():
            return F.pad(ids[:, None], (0, 0, 0, books), value=fill)
        if ids.ndim != 3 or ids.shape[1] != 1 + books:
            raise FasttokError(
                f"ids have shape {list(ids.shape)}; unless they are all text, they must be "
                f"[batch, {1 + books} streams, steps], in the delay layout of model.vocabulary"
            )
        return ids

    def _losses(self, hidden: Tensor, labels: Tensor) -> Tensor:
        vocabulary, hidden, losses = self.vocabulary, hidden[:, :-1], []
        markers, text_classes = vocabulary.markers, self.get_input_embeddings().num_embeddings
        for stream, targets in enumerate(labels[..., 1:].unbind(1)):
            wanted = targets != IGNORED
            ids = targets[wanted]
            if stream == 0:
                logits = self.text_logits(hidden[wanted])
                classes = ids.where(ids < markers.pad, ids - markers.pad + text_classes)
            else:
                logits = self.audio_heads[stream - 1](hidden[wanted])
                codes = ids - vocabulary.offsets[stream - 1]
                classes = codes.where(ids != markers.stop, vocabulary.sizes[0])
            loss = F.cross_entropy(logits.float(), classes, reduction="none")
            losses.append(loss.new_zeros(wanted.shape).masked_scatter(wanted, loss))
        return F.pad(torch.stack(losses, 1), (1, 0))


def _load(kind: Any, name: str, **options: Any) -> Any:
    """From a local folder, so that transformers never asks a service to convert weights."""
    with loading(name):
        folder = model_folder(name, *FILES, *WEIGHTS)
        model, report = kind.from_pretrained(
            folder,
            use_safetensors=True,
            output_loading_info=True,
            trust_remote_code=False,
            **options,
        )
        if report["missing_keys"]:  # transformers leaves them random
            raise FasttokError(f"it lacks weights, such as {min(report['missing_keys'])}")
    return model


AutoConfig.register(SpeechLMConfig.model_type, SpeechLMConfig, exist_ok=True)
