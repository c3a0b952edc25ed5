"""The adapter inside the `voxcpm` package's own models and packer, at a tiny size."""

import copy
import runpy
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from manual import ROOT, blocks
from oracle import babble

import fasttok
from fasttok import FasttokError
from fasttok.codecs.voxcpm import VoxCPMAutoencoder

PROMPT = str(ROOT / "samples" / "second.wav")
HOP, PATCH, STEPS = 960, 2, 4
SMALL = {"hidden_dim": 16, "ffn_dim": 16, "num_heads": 2, "num_layers": 1, "kv_channels": 8}
CONFIG = {
    "lm_config": dict.fromkeys(("hidden_size", "intermediate_size", "dim_model_base"), 16)
    | dict.fromkeys(("num_hidden_layers", "bos_token_id", "scale_emb", "scale_depth"), 1)
    | dict.fromkeys(("num_attention_heads", "num_key_value_heads", "eos_token_id"), 2)
    | dict.fromkeys(("vocab_size", "max_position_embeddings", "rope_theta"), 256)
    | {
        "rms_norm_eps": 1e-5,
        "rope_scaling": {"type": "longrope", "original_max_position_embeddings": 256}
        | dict.fromkeys(("long_factor", "short_factor"), (1,) * 4),
    },
    "encoder_config": SMALL,
    "dit_config": SMALL | {"cfm_config": {}},
    "patch_size": PATCH,
    "feat_dim": 8,
    "residual_lm_num_layers": 1,
    "scalar_quantization_latent_dim": 8,
    "max_length": 256,
    "device": "cpu",
    "dtype": "float32",
}
TOKENIZER = SimpleNamespace(vocab={}, tokenize=list, convert_tokens_to_ids=lambda x: [3] * len(x))


@pytest.fixture(scope="module")
def package():
    """VoxCPM takes torchaudio and librosa only to read a prompt, so two readers stand in."""
    if not (spec := find_spec("voxcpm")):
        pytest.skip("pip install --no-deps voxcpm")
    from transformers import LlamaTokenizerFast, PreTrainedTokenizer  # noqa: F401 (they look first)

    readers = {
        "torchaudio": lambda path: (fasttok.load_audio(path, 24_000)[None], 24_000),
        "librosa": lambda path, sr, mono: (fasttok.load_audio(path, sr).numpy(), sr),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, load in readers.items():
            patch.setitem(sys.modules, name, module_from_spec(ModuleSpec(name, None)))
            sys.modules[name].load = load
        import_module("voxcpm")
    return Path(spec.origin).parent


@pytest.fixture
def codec(sphere_model):
    return fasttok.load(sphere_model)


@pytest.fixture(params=[("voxcpm", "VoxCPMModel"), ("voxcpm2", "VoxCPM2Model")], ids=["1", "2"])
def model(request, package, codec):
    module = import_module(f"voxcpm.model.{request.param[0]}")
    torch.manual_seed(0)
    config = module.VoxCPMConfig.model_validate(CONFIG)
    return getattr(module, request.param[1])(config, TOKENIZER, VoxCPMAutoencoder(codec))


def generated(model, method="generate", **prompt):
    """The audio, and the patches that the model sampled: [1, dim, frames]."""
    patches = []
    torch.manual_seed(1)
    with model.feat_decoder.register_forward_hook(lambda _, __, patch: patches.append(patch)):
        limits = {"min_len": STEPS, "max_len": STEPS, "inference_timesteps": 2}
        result = getattr(model.eval(), method)("hello", **limits, **prompt)
        audio = result if method == "generate" else torch.cat(list(result), -1)
    return audio, torch.cat(patches, -1)


def test_a_training_step_on_packed_audio(model, package, codec):
    # Alone, since its folder's other files import what only VoxCPM's data loading needs.
    packer = runpy.run_path(package / "training" / "packers.py")["AudioFeatureProcessingPacker"]
    audio = torch.stack([babble(5 * PATCH * HOP), babble(5 * PATCH * HOP, 1)])
    audio[1, 3001:] = -100
    ones = torch.ones(2, dtype=torch.long)
    pack = packer(1, 256, PATCH, 8, model.audio_vae)
    with torch.autocast("cpu", torch.bfloat16):
        batch = pack(audio, torch.full((2, 3), 5), ones, 0 * ones, [False] * 2)
    for feats, mask, wave in zip(batch["audio_feats"], batch["audio_mask"], audio, strict=True):
        assert torch.equal(feats[mask.bool()].flatten(0, 1).T, codec.encode(wave[wave != -100]))
    names = "text_tokens text_mask audio_feats audio_mask loss_mask position_ids labels"
    result = model(*(batch[name] for name in names.split()))
    (result["loss/diff"] + result["loss/stop"]).backward()
    gradient = model.feat_encoder.in_proj.weight.grad
    assert gradient.isfinite().all()
    assert gradient.any()
    norms = codec.project(result["feat_gt"]).norm(dim=1).round(decimals=3)
    assert norms.unique().tolist() == pytest.approx([0, 8**0.5], abs=1e-3)


def test_generation_is_the_codecs_audio_whole_and_streamed(model, codec):
    audio, latents = generated(model)
    assert audio.shape == (1, STEPS * PATCH * HOP)
    assert torch.equal(audio, codec.decode(codec.project(latents)))
    streamed, _ = generated(model, "generate_streaming")
    # VoxCPM 1 decodes each patch afresh after the two before it, so only three patches are whole.
    same = (STEPS if "2" in type(model).__name__ else 3) * PATCH * HOP
    assert streamed.shape == audio.shape
    assert torch.equal(audio[:, :same], streamed[:, :same])


def test_a_prompt_reaches_the_model_as_the_codecs_latents(model, codec):
    seen = []
    model.feat_encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    for method in ("generate", "generate_streaming"):
        audio, _ = generated(model, method, prompt_text="hi", prompt_wav_path=PROMPT)
        assert audio.shape[1] >= STEPS * PATCH * HOP
    wave = fasttok.load_audio(PROMPT, 24_000)
    expected = codec.encode(torch.nn.functional.pad(wave, (-len(wave) % (PATCH * HOP), 0)))
    assert torch.equal(seen[0].flatten(0, 2)[-expected.shape[1] :].T, expected)


def test_reprojection_puts_what_is_fed_back_on_the_sphere(model):
    seen = []
    model.feat_encoder.register_forward_pre_hook(lambda _, x: seen.append(x[0].norm(dim=-1)))
    with model.audio_vae.reproject(model):
        generated(model)
    assert torch.cat(seen[1:]).allclose(torch.tensor(8**0.5))
    generated(model)
    assert not seen[-1].allclose(torch.tensor(8**0.5))


def test_the_codec_follows_the_models_device_and_nothing_else(model, codec):
    weights = codec.describe()["weights"]
    model.to(torch.bfloat16).train()
    assert (codec.describe()["weights"], codec.training) == (weights, False)
    assert not any("audio_vae" in name for name in model.state_dict())
    assert copy.deepcopy(model.audio_vae).to("meta").codec.device.type == "meta"
    assert codec.device.type == "cpu"


def test_shapes_are_those_of_voxcpms_own_autoencoder(package, codec):
    module = import_module("voxcpm.modules.audiovae")
    rates = {"encoder_rates": [4, 4, 6, 10], "decoder_rates": [10, 6, 4, 4], "sample_rate": 24_000}
    config = module.AudioVAEConfig(encoder_dim=2, decoder_dim=16, latent_dim=8, **rates)
    theirs, ours = module.AudioVAE(config), VoxCPMAutoencoder(codec)
    for name in ("sample_rate", "latent_dim", "hop_length", "chunk_size"):
        assert getattr(ours, name) == getattr(theirs, name)
    for shape in ((2, 1), (1, 1, HOP), (2, 2 * HOP + 1)):
        latents = [vae.encode(torch.zeros(shape), 24_000) for vae in (ours, theirs)]
        assert latents[0].shape == latents[1].shape
        assert ours.decode(latents[0]).shape == theirs.decode(latents[0]).shape


def test_what_cannot_work_is_refused(codec, tiny_model):
    with pytest.raises(FasttokError, match="needs continuous latents"):
        VoxCPMAutoencoder(fasttok.load(tiny_model))
    vae = VoxCPMAutoencoder(codec)
    with pytest.raises(FasttokError, match="mono"):
        vae.encode(torch.zeros(1, 2, HOP), 24_000)
    with vae.streaming_decode() as decoder, pytest.raises(FasttokError, match="multiple of 2"):
        decoder.decode_chunk(torch.ones(1, 8, 3))


def test_the_example_of_the_docs_runs(package, sphere_model):
    config = import_module("voxcpm.model.voxcpm2").VoxCPMConfig.model_validate(CONFIG)
    names = {"config": config, "tokenizer": TOKENIZER, "codec_folder": sphere_model}
    exec(blocks("voxcpm.md")[0], names)
    assert names["audio"].any()
