"""Continuous latents on a GPU or on the stand-in."""

from copy import deepcopy

import torch
from oracle import babble, snr

from fasttok.codecs import trained
from fasttok.engine import backends, self_check
from fasttok.engine.cuda import CudaRunner, Tuning


def test_latents_match_the_cpu_engine_and_do_not_depend_on_the_step(gpu, monkeypatch):
    torch.manual_seed(0)
    sizes = {"num_filters": 4, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    backbone = sizes | {"num_attention_heads": 2, "upsampling_ratios": [8, 2], "upsample": True}
    posterior = trained.PosteriorConfig("sphere", 8, (2, 6), trained.AdapterConfig(1, 8, 1))
    codec = trained.build(trained.TrainedConfig("spherevae", backbone, posterior=posterior), None)
    wave = babble(30 * codec.frame_size)
    latents = codec.encode(wave)
    audio = codec.decode(latents)

    tuning = Tuning(max_frames=24, multiprocessors=2)
    monkeypatch.setattr(backends, "new_runner", lambda d, *_: CudaRunner(d, gpu, "exact", tuning))
    codec = deepcopy(codec).to(gpu.device)
    assert isinstance(codec.encode_runner(), CudaRunner)
    assert snr(latents, codec.encode(wave).cpu()) > 90
    assert snr(audio, codec.decode(latents).cpu()) > 90
    stream = codec.encode_stream()
    assert torch.equal(torch.cat([stream.push(x) for x in wave.split(45)], 1), codec.encode(wave))
    self_check.verify(codec.encode_runner(), codec.encode_direction(), "exact")
    self_check.verify(codec.decode_runner(), codec.decode_direction(), "exact")
