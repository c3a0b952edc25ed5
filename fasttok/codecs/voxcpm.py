"""A continuous codec in the place of VoxCPM's audio autoencoder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fasttok.codecs.latent_codec import LatentCodec
from fasttok.errors import FasttokError


class VoxCPMAutoencoder(nn.Module):
    """Give it to VoxCPM's models and training code as `audio_vae`.

    The codec follows the model from device to device, but is no submodule of it: the model's
    casts to half precision, optimiser and checkpoints leave the codec alone.
    """

    codec: LatentCodec

    def __init__(self, codec: LatentCodec) -> None:
        super().__init__()
        if not isinstance(codec, LatentCodec):
            raise FasttokError(
                "VoxCPM needs continuous latents; give what fasttok.load returns for a continuous "
                "model, such as one trained from the sphere-mimi recipe"
            )
        self.__dict__["codec"] = codec
        self.sample_rate, self.latent_dim = codec.sample_rate, codec.latent_dim
        self.hop_length = self.chunk_size = round(codec.sample_rate / codec.frame_rate)

    def encode(self, audio_data: Tensor, sample_rate: int | None = None) -> Tensor:
        """[batch, 1, samples] or [batch, samples] -> the means, [batch, latent_dim, frames]."""
        wave = audio_data.squeeze(1) if audio_data.ndim == 3 else audio_data
        latents = self.codec.encode(wave, sample_rate)
        if sample_rate in (None, self.sample_rate):  # the codec may pad to several latents
            latents = latents[..., : -(-wave.shape[-1] // self.hop_length)]
        return latents.contiguous()

    def decode(self, z: Tensor) -> Tensor:
        """[batch, latent_dim, frames] -> [batch, 1, samples]. It projects `z` onto the sphere."""
        return self.codec.decode(self.codec.project(z.float())).unsqueeze(-2)

    @contextmanager
    def streaming_decode(self) -> Iterator["ChunkDecoder"]:
        yield ChunkDecoder(self.codec)

    def reproject(self, model: nn.Module) -> RemovableHandle:
        """Make `model` put each patch that it samples on the sphere, before it is fed back."""
        sampler = model.get_submodule("feat_decoder")  # gives [batch, latent_dim, patch_size]
        return sampler.register_forward_hook(lambda _, __, patch: self.codec.project(patch))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What `to`, `cuda` and `half` call. Only the device is taken from them."""
        self.codec.to(fn(torch.empty(0, device=self.codec.device)).device)
        return self


class ChunkDecoder:
    def __init__(self, codec: LatentCodec) -> None:
        self._codec, self._stream = codec, codec.decode_stream()

    def decode_chunk(self, z_chunk: Tensor) -> Tensor:
        """The audio that follows the last chunk's, as `decode` gives it for all of them at once."""
        steps = self._codec.frame_tokens[0]
        if z_chunk.shape[-1] % steps:  # VoxCPM never flushes, so what waited would be lost
            raise FasttokError(
                f"this codec decodes {steps} latents at a time, and the chunk has "
                f"{z_chunk.shape[-1]}; make VoxCPM's patch_size a multiple of {steps}"
            )
        return self._stream.push(self._codec.project(z_chunk.float())).unsqueeze(-2)
