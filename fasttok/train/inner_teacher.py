"""The speech model inside a codec such as XCodec: where it comes from, and the loss it sets."""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import mse_loss

from fasttok.codecs.codec import Codec
from fasttok.errors import FasttokError
from fasttok.nn.speech_models import SpeechModel
from fasttok.train import recipe
from fasttok.train.teacher import pretrained


class InnerTeacher:
    """The pretrained model that a recipe names. `usual` is the family's default settings of it."""

    def __init__(self, config: recipe.Teacher, usual: dict[str, Any]) -> None:
        reads_one_layer = usual["model_type"] == "wav2vec2-bert"
        if reads_one_layer == (config.layer == "mean"):
            needed = "the number of a layer" if reads_one_layer else '"mean"'
            raise FasttokError(f"teacher.layer is {config.layer!r}; this family needs {needed}")
        self._name, self._model = config.model, pretrained(config)
        self.settings: dict[str, Any] = self._model.config.to_dict()
        if isinstance(config.layer, int):
            depth = self.settings["num_hidden_layers"]
            self.settings["num_hidden_layers"] = config.layer % (depth + 1)

    def copy_into(self, codec: Codec) -> None:
        model = speech_model(codec).model
        weights = SpeechModel(self._model).model.state_dict()
        model.load_state_dict({name: weights[name] for name in model.state_dict()})


class SemanticLoss(nn.Module):
    """The squared error between the speech model's features and their decoding from tokens."""

    def __init__(self, decoder: nn.Module) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, quantized: Tensor, features: Tensor) -> Tensor:
        return mse_loss(self.decoder(quantized).float(), features.float())


def speech_model(codec: Codec) -> SpeechModel:
    return next(layer for layer in codec.encoder.modules() if isinstance(layer, SpeechModel))
