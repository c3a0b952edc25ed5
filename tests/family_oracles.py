"""The other families' oracles, and seeded random checkpoints in their publishers' formats.

In those, every weight matters, activations have about unit variance on speech, and the codebooks
are really in use.
"""

import json
import re
import sys
import warnings
from importlib import import_module
from pathlib import Path
from unittest.mock import Mock

import torch
from torch import nn

import fasttok

RATE = 16_000
SAMPLE = Path(__file__).parents[1] / "samples/first.flac"
PRODUCTS = (nn.Conv1d, nn.ConvTranspose1d, nn.Linear)


def import_oracle(name):
    """Its package imports torchaudio, which cannot be imported beside a CPU build of torch, and
    a trainer. Neither takes part in what is compared, so they are blanks for the moment."""
    blanks = [x for x in ("torchaudio", "speechtokenizer.trainer.trainer") if x not in sys.modules]
    sys.modules.update(dict.fromkeys(blanks, Mock()))
    try:
        with warnings.catch_warnings(action="ignore"):
            return import_module(name)
    finally:
        for blank in blanks:
            del sys.modules[blank]


class Oracle:
    """`encode`: whole frames [B, samples] -> [B, codebooks, frames]. `decode`: and back."""

    hop = 320

    @classmethod
    @torch.no_grad()
    def save(cls, folder, full=False, **changes):
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        oracle = cls.__new__(cls)
        with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
            torch.manual_seed(0)
            oracle.settings = (cls.FULL if full else cls.TINY) | changes
            oracle.model = oracle.build().eval()
            wave = fasttok.load_audio(SAMPLE, RATE)[None, : 2 * RATE]
            randomize(oracle.model, lambda: oracle.calibrate(wave))
        oracle.write(folder)
        return folder

    def calibrate(self, wave):
        self.decode(self.encode(wave))


def randomize(model, run):
    """Draw every weight, then scale and centre each product's output as `run` reaches it."""
    for name, weight in model.named_parameters():
        if re.search(r"(weight_g|original0)$", name):
            weight.uniform_(0.5, 1.5)
        elif name.endswith(("alpha", "beta")):  # Snake's frequencies, or SnakeBeta's logarithms
            weight.uniform_(-0.5, 0.5).add_(weight.ndim > 1)
        elif weight.ndim > 1:
            weight.normal_(0, weight[0].numel() ** -0.5)
        elif "bias" in name:
            weight.normal_(0, 0.05)
        else:
            weight.uniform_(0.5, 1)

    def standardize(layer, inputs, y):
        y = y if isinstance(layer, nn.Linear) else y.mT
        weights = dict(layer.named_parameters())
        names = ("weight_g", "parametrizations.weight.original0", "weight")
        mean = y.flatten(0, -2).mean(0) if layer.bias is not None else 0
        scale = 1 / (y - mean).std()
        next(weights[name] for name in names if name in weights).mul_(scale)
        y = (y - mean) * scale
        if layer.bias is not None:
            offset = 0.1 * torch.randn_like(mean)
            layer.bias.sub_(mean).mul_(scale).add_(offset)
            y = y + offset
        return y if isinstance(layer, nn.Linear) else y.mT

    hooks = [
        x.register_forward_hook(standardize) for x in model.modules() if isinstance(x, PRODUCTS)
    ]
    run()
    for hook in hooks:
        hook.remove()


def fill_codebooks(books, rest):
    """Spread each of `books` over what the earlier ones leave of `rest` [frames, dim]."""
    for book in books:
        book.embed.copy_(rest.mean(0) + 0.5 * rest.std(0) * torch.randn_like(book.embed))
        book.inited.fill_(1)
        rest = rest - book.embed[torch.cdist(rest, book.embed).argmin(1)]


class TransformersOracle(Oracle):
    def __init__(self, folder):
        from transformers import AutoModel

        self.model = AutoModel.from_pretrained(folder).eval()

    def build(self):
        from transformers import AutoConfig, AutoModel

        settings = json.loads(json.dumps(self.settings))  # which transformers changes
        return AutoModel.from_config(AutoConfig.for_model(**settings))

    def write(self, folder):
        self.model.save_pretrained(folder)

    @property
    def conv_stack(self):
        return self.model.acoustic_encoder

    @torch.no_grad()
    def decode(self, codes):
        return self.model.decode(codes).audio_values[:, 0]


TINY_HUBERT = {
    "model_type": "hubert",
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "conv_dim": [8] * 7,
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
TINY_W2V_BERT = {
    "model_type": "wav2vec2-bert",
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


class Xcodec(TransformersOracle):
    FULL = {"model_type": "xcodec"}  # noqa: RUF012
    TINY = FULL | {
        "acoustic_model_config": {
            "model_type": "dac",
            "encoder_hidden_size": 3,
            "decoder_hidden_size": 48,
            "hidden_size": 8,
        },
        "semantic_model_config": TINY_HUBERT,
        "codebook_size": 32,
        "target_bandwidths": [0.5, 1],
    }

    def calibrate(self, wave):
        books = [layer.codebook for layer in self.model.quantizer.quantizers]
        hook = self.model.fc.register_forward_hook(lambda *call: fill_codebooks(books, call[2][0]))
        super().calibrate(wave)
        hook.remove()

    @torch.no_grad()
    def encode(self, waves):
        return self.model.encode(waves[:, None]).audio_codes


class Xcodec2(TransformersOracle):
    FULL = {"model_type": "xcodec2"}  # noqa: RUF012
    TINY = FULL | {
        "encoder_hidden_size": 2,
        "hidden_size": 64,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "head_dim": 8,
        "quantization_dim": 80,
        "semantic_model_config": TINY_W2V_BERT,
    }

    @torch.no_grad()
    def encode(self, waves):
        """With the filter bank that its authors use: transformers' own needs torchaudio."""
        from transformers import SeamlessM4TFeatureExtractor

        wider = list(nn.functional.pad(waves, (160, 160)).numpy())
        bands = SeamlessM4TFeatureExtractor()(wider, sampling_rate=RATE, return_tensors="pt")
        return self.model.encode(waves[:, None], bands.input_features).audio_codes.long()


class SpeechTokenizer(Oracle):
    FULL = {  # noqa: RUF012
        "n_filters": 64,
        "strides": [8, 5, 4, 2],
        "dimension": 1024,
        "semantic_dimension": 768,
        "bidirectional": True,
        "dilation_base": 2,
        "residual_kernel_size": 3,
        "n_residual_layers": 1,
        "lstm_layers": 2,
        "activation": "ELU",
        "codebook_size": 1024,
        "n_q": 8,
        "sample_rate": RATE,
    }
    TINY = FULL | {"n_filters": 4, "dimension": 24, "codebook_size": 32, "n_q": 4}

    def __init__(self, folder):
        paths = Path(folder, "config.json"), Path(folder, "SpeechTokenizer.pt")
        kind = import_oracle("speechtokenizer").SpeechTokenizer
        with warnings.catch_warnings(action="ignore"):
            self.model = kind.load_from_checkpoint(*paths).eval()

    def build(self):
        return import_oracle("speechtokenizer").SpeechTokenizer(self.settings)

    def calibrate(self, wave):
        books = [layer._codebook for layer in self.model.quantizer.vq.layers]
        latents = self.model.encoder(wave[:, None])
        fill_codebooks(books, latents[0].T)
        self.model.decode(self.model.quantizer.encode(latents))

    def write(self, folder):
        (folder / "config.json").write_text(json.dumps(self.settings))
        torch.save(self.model.state_dict(), folder / "SpeechTokenizer.pt")

    @property
    def conv_stack(self):
        return self.model.encoder

    @torch.no_grad()
    def encode(self, waves):
        return self.model.encode(waves[:, None]).transpose(0, 1)

    @torch.no_grad()
    def decode(self, codes):
        return self.model.decode(codes.transpose(0, 1))[:, 0]


class BigCodec(Oracle):
    hop = 200
    FULL = {"filters": 48, "dim": 1024, "channels": 1536, "codes": 8192, "lstm": True}  # noqa: RUF012
    TINY = FULL | {"filters": 2, "dim": 24, "channels": 96, "codes": 128}

    def __init__(self, folder):
        self.settings = json.loads(Path(folder, "oracle.json").read_text())
        self.model = self.build().eval()
        for name, state in torch.load(Path(folder, "bigcodec.pt")).items():
            self.model[name].load_state_dict(state)

    def build(self):
        package, s = import_oracle("bigcodec"), self.settings
        encoder = package.CodecEncoder(s["filters"], s["lstm"], out_channels=s["dim"])
        decoder = package.CodecDecoder(
            s["dim"], s["channels"], use_rnn=s["lstm"], vq_dim=s["dim"], codebook_size=s["codes"]
        )
        return nn.ModuleDict({"CodecEnc": encoder, "generator": decoder})

    def calibrate(self, wave):
        generator = self.model.generator
        generator(generator(self.model.CodecEnc(wave[:, None]))[0], vq=False)

    def write(self, folder):
        """Under the names of the old weight norm, which its authors use."""

        def old(name):
            name = name.replace("parametrizations.weight.original0", "weight_g")
            return name.replace("parametrizations.weight.original1", "weight_v")

        states = {
            side: {old(name): x for name, x in part.state_dict().items()}
            for side, part in self.model.items()
        }
        torch.save(states, folder / "bigcodec.pt")
        (folder / "oracle.json").write_text(json.dumps(self.settings))

    @property
    def conv_stack(self):
        return self.model.CodecEnc

    @torch.no_grad()
    def encode(self, waves):
        return self.model.generator(self.model.CodecEnc(waves[:, None]))[1].transpose(0, 1)

    @torch.no_grad()
    def decode(self, codes):
        return self.model.generator(self.model.generator.vq2emb(codes.mT).mT, vq=False)[:, 0]


ORACLES = {
    "xcodec": Xcodec,
    "xcodec2": Xcodec2,
    "speechtokenizer": SpeechTokenizer,
    "bigcodec": BigCodec,
}


def full_size_folder(family, root):
    """Written under `root` once, and kept."""
    folder = Path(root, family)
    if not folder.exists():
        ORACLES[family].save(Path(root, f"{family}.draft"), full=True).rename(folder)
    return folder
