"""`fasttok.wrap`: a user's own PyTorch modules as a codec."""

from torch import Tensor, nn

from fasttok.codecs.codec import Backbone, Codec
from fasttok.codecs.family import assemble
from fasttok.codecs.waveform import check_rate
from fasttok.errors import FasttokError
from fasttok.nn.drop_in import require_counts
from fasttok.nn.fsq import FSQ
from fasttok.nn.fsq_bottleneck import FSQBottleneck
from fasttok.nn.soft_rvq import SoftRVQ
from fasttok.nn.split_rvq import SplitRVQ
from fasttok.nn.streaming import Chain


class ChannelsFirst(nn.Module):
    """A module on [B, channels, T], as a layer on [B, T, channels]."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> Tensor:
        return self.module(x.mT).mT


def wrap(
    encoder: nn.Module, quantizer: SoftRVQ | FSQ, decoder: nn.Module, sample_rate: int, hop: int
) -> Codec:
    """A codec, in evaluation mode, that shares these modules and runs each clip alone.

    `encoder` takes [batch, 1, samples] to [batch, dim, samples / hop], and `decoder` goes back.
    """
    require_counts(sample_rate=sample_rate, hop=hop)
    check_rate(sample_rate)
    if isinstance(quantizer, SoftRVQ):
        bottleneck = SplitRVQ({"residual": quantizer})
    elif not isinstance(quantizer, FSQ):
        kind = f"{type(quantizer).__module__}.{type(quantizer).__name__}"
        raise FasttokError(f"the quantizer is a {kind}; load its weights into a SoftRVQ or an FSQ")
    elif quantizer.keep_num_codebooks_dim or quantizer.channel_first:
        raise FasttokError("a codec's FSQ has one codebook, without an axis, and channels last")
    elif quantizer.codebook_size >= 1 << 31:
        raise FasttokError("a codec's FSQ must have fewer than 2^31 codes")
    else:
        bottleneck = FSQBottleneck(quantizer)
    sides = Chain(ChannelsFirst(encoder)), Chain(ChannelsFirst(decoder))
    backbone = Backbone(*sides, quantizer.dim, sample_rate, hop, causal=False)
    return assemble(backbone, bottleneck).eval()
