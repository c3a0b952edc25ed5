"""The LSTM at the slow end of a conv stack."""

from torch import Tensor, nn


class SkipLSTM(nn.LSTM):
    """Adds its input to each direction's output: [B, T, dim] -> [B, T, directions * dim]."""

    def __init__(self, dim: int, layers: int, bidirectional: bool = False) -> None:
        super().__init__(dim, dim, layers, batch_first=True, bidirectional=bidirectional)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x)[0] + x.repeat(1, 1, 1 + self.bidirectional)
