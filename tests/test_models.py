"""One contract for every preset, and what is particular to the paper's."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor
from hypothesis import given
from hypothesis import strategies as st

from echodiffusion import EchoDepthPipeline, InputError, evaluate, train
from echodiffusion.audio import RATE
from echodiffusion.models.diffusion import noise_schedule
from echodiffusion.models.paper.backbone import Backbone
from echodiffusion.models.presets import PRESETS, build_model
from echodiffusion.models.saved import find_model
from echodiffusion.reproduce import ABLATIONS
from echodiffusion.runtime.devices import autocast
from echodiffusion.training.batches import Batches
from echodiffusion.training.metrics import image_metrics, mean_depth_map

VARIANTS = [(name, {}) for name in PRESETS] + [("paper-small", config) for config in ABLATIONS.values()]
VARIANTS += [("paper-small", {"train_wav2vec": True})]


@pytest.mark.parametrize(("preset", "config"), VARIANTS, ids=str)
def test_every_trainable_tensor_gets_a_gradient(rooms, preset, config):
    model = build_model(preset, rooms.settings, **config).train()
    model.loss(*map(torch.from_numpy, rooms["train"][:32:8])).backward()
    assert [
        name for name, p in model.named_parameters() if p.requires_grad and (p.grad is None or not p.grad.any())
    ] == []


@pytest.mark.parametrize("preset", PRESETS)
def test_it_trains_reloads_and_ignores_its_batch(tiny, tmp_path, preset):
    pipe, echoes = EchoDepthPipeline.from_preset(preset), tiny["train"][:3].echo
    untrained = pipe(echoes, RATE).depth
    train(pipe, tiny, tmp_path, epochs=1, batch_size=4)
    depth = pipe(echoes, RATE).depth
    assert depth.shape == (3, 128, 128) and depth.min() > 0 and depth.max() <= 10 and not np.allclose(depth, untrained)
    np.testing.assert_array_equal(EchoDepthPipeline.from_pretrained(tmp_path)(echoes, RATE).depth, depth)
    np.testing.assert_allclose(pipe(echoes[1], RATE).depth, depth[1], atol=1e-4)
    assert not any("wav2vec" in name for name in pipe.model.state_dict())


@torch.no_grad()
def test_the_papers_shapes_and_its_condition(rooms):
    model, echo = build_model("paper", rooms.settings), torch.from_numpy(rooms["train"][:16:8].echo)
    z, features = model.latent(echo), model.embed(echo)
    maps = model.denoise(z, model.condition(echo))[1]
    assert z.shape[1:] == (128, 32, 32) and model.condition(echo).shape[1:] == (2, 768)
    assert [m.shape[1:] for m in maps] == [(32, 32, 32), (64, 16, 16), (128, 8, 8), (128, 4, 4)]
    assert model.regressor.decoder(model.gather(maps)).shape[1:] == (64, 32, 32)
    assert torch.equal(model(echo, features), model(echo))
    assert not torch.equal(model(echo, features.flip(0)), model(echo))


@given(st.integers(0, 999))
def test_noising_follows_the_closed_form(t):
    signal = np.cumprod(1 - np.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2)[t]
    z, noise = torch.randn(2, 1, 4, 8, 8)
    expected = signal**0.5 * z + (1 - signal) ** 0.5 * noise
    torch.testing.assert_close(noise_schedule().add_noise(z, noise, torch.tensor([t])), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_the_model_really_noises_its_latent(rooms):
    model, seen = build_model("paper-small", rooms.settings, steps=4, start=200), []
    model.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs))
    echo = torch.from_numpy(rooms["train"][:1].echo)
    model(echo)
    signal = model.scheduler.alphas_cumprod[200]
    assert [t.item() for _, t, _ in seen] == [200, 150, 100, 50]
    torch.testing.assert_close(seen[0][0], signal.sqrt() * model.latent(echo) + (1 - signal).sqrt() * model.fixed_noise)


def test_training_collapses_neither_the_latent_nor_the_embedder(rooms):
    pipe = EchoDepthPipeline.from_preset("paper-small", device="cpu")
    train(pipe, rooms, epochs=20, batch_size=16)
    model, echo = pipe.model, torch.from_numpy(rooms["test"][:].echo)
    with torch.no_grad():
        z, kinds = model.latent(echo), model.ewde.embedder.probabilities(model.embed(echo))
    assert z.std() > 0.5 and z.std(0).mean() > 0.2
    assert len(kinds.argmax(-1).unique()) > 5 and kinds.amax(-1).mean() < 0.5


@pytest.mark.parametrize("steps", [1, 2])
@torch.no_grad()
def test_the_trained_model_denoises_better_than_rescaling_and_heeds_its_condition(rooms, steps):
    model = EchoDepthPipeline.from_pretrained(Path(__file__).parent.parent / "data/paper-small", "cpu").model
    model.configure(steps=steps)
    echo = torch.from_numpy(rooms["train"][::4].echo)
    z, features = model.latent(echo), model.embed(echo)
    noisy = model.scheduler.add_noise(z, model.fixed_noise, torch.tensor([model.config.start]))
    rescaled = noisy * (noisy * z).sum((0, 2, 3), keepdim=True) / noisy.square().sum((0, 2, 3), keepdim=True)
    denoised = model.denoise(z, model.condition(echo, features))[0]
    assert (denoised - z).square().mean() < 0.9 * (rescaled - z).square().mean()
    assert (model(echo, features.roll(8, 0)) - model(echo, features)).abs().mean() > 0.002


@torch.no_grad()
def test_our_attention_equals_diffusers():
    ours = Backbone().eval()
    theirs, inputs = copy.deepcopy(ours), (torch.randn(1, 128, 32, 32), torch.tensor([9]), torch.randn(1, 2, 768))
    theirs.unet.set_attn_processor(AttnProcessor())
    torch.testing.assert_close(ours(*inputs)[0], theirs(*inputs)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("preset", ["tof", "paper-small", "echonet"])
@torch.no_grad()
def test_the_fast_path_agrees_with_the_plain_one(rooms, preset):
    model = (
        EchoDepthPipeline.from_pretrained(device="cpu").model
        if preset == "tof"
        else build_model(preset, rooms.settings)
    )
    echo, _, cached = Batches(model, rooms["val"])[:8]
    with autocast(echo.device, torch.bfloat16):
        fast = model(echo, cached)
    assert (fast / model(echo) - 1).abs().mean() < 0.02


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("preset", PRESETS)
def test_cuda_agrees_with_the_cpu(rooms, preset):
    pipe, echoes = EchoDepthPipeline.from_preset(preset, device="cuda"), rooms["test"][:4].echo
    train(pipe, rooms, epochs=1)
    np.testing.assert_allclose(pipe.predict(echoes), pipe.to("cpu").predict(echoes), rtol=0.02)


def test_samples_are_seeded_and_ignore_the_batch(rooms):
    pipe, echoes = EchoDepthPipeline.from_pretrained(), rooms["test"][:2].echo
    both, alone = (pipe(x, RATE, num_samples=4, seed=1) for x in (echoes, echoes[1]))
    assert (
        both.samples.shape == (2, 4, 128, 128)
        and alone.uncertainty.shape == (128, 128)
        and alone.uncertainty.mean() > 0.01
    )
    np.testing.assert_allclose(both.samples[1], alone.samples, atol=1e-3)
    assert abs(pipe(echoes[1], RATE, num_samples=4, seed=2).samples - alone.samples).mean() > 0.01
    with pytest.raises(InputError, match="one estimate only"):
        EchoDepthPipeline.from_preset("echonet")(echoes, RATE, num_samples=4)


def test_the_shipped_model_hears_and_says_where_it_learned(rooms):
    pipe = EchoDepthPipeline.from_pretrained()
    result, (echo, depth) = evaluate(pipe, rooms["train"]), rooms["train"][:]
    assert (
        result["rmse"]
        < 0.6 * result.baseline["rmse"]
        < 0.6 * image_metrics(pipe.predict(np.roll(echo, 64, 0)), depth)[:, 0].mean()
    )
    for text in (repr(result), repr(pipe(echo[0], RATE))):
        assert "simulated" in text and "90 degrees" in text


@given(st.integers(0, 1000))
def test_metrics_follow_the_papers_protocol(seed):
    rng = np.random.default_rng(seed)
    predicted, depth = rng.uniform(0.3, 5, (2, 3, 8, 8))
    depth[rng.random(depth.shape) < 0.3], depth[2] = 0, 0
    for scores, p, d in zip(image_metrics(predicted, depth), predicted[:2], depth[:2]):
        p, d = p[d > 0], d[d > 0]
        expected = [np.sqrt(np.mean((p - d) ** 2)), np.mean(abs(p - d) / d), np.mean(abs(np.log10(p / d)))]
        assert scores == pytest.approx(expected + [np.mean(np.maximum(p / d, d / p) < 1.25**k) for k in (1, 2, 3)])
    assert np.isnan(image_metrics(predicted, depth)[2]).all()
    with pytest.raises(InputError, match="NaN"):
        image_metrics(predicted * np.nan, depth)


def test_the_mean_map_comes_from_the_training_split(rooms):
    expected = rooms["train"][:].depth.mean(0)
    np.testing.assert_allclose(mean_depth_map(rooms["train"]), expected, rtol=1e-4)
    baseline = evaluate(EchoDepthPipeline.from_preset("tof"), rooms["test"]).baseline["rmse"]
    assert baseline == pytest.approx(image_metrics(expected, rooms["test"][:].depth)[:, 0].mean(), rel=1e-4)


def test_a_model_of_format_1_predicts_what_it_did(tmp_path):
    assert json.loads((find_model(None) / "config.json").read_text())["format_version"] == 1
    EchoDepthPipeline.from_pretrained().save_pretrained(tmp_path)
    then = [1.816, 2.17, 2.078, 1.979, 3.367, 2.443, 1.156, 1.631, 1.64]  # from release 0.1.0
    for folder in None, tmp_path:
        depth = EchoDepthPipeline.from_pretrained(folder, "cpu")(
            Path(__file__).parent.parent / "data/example.wav"
        ).depth
        np.testing.assert_allclose(depth[16::48, 16::48].ravel(), then, atol=0.002)


def test_a_bad_model_folder_names_its_cause(tmp_path):
    EchoDepthPipeline.from_preset("tof").save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="damaged"):
        EchoDepthPipeline.from_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"format": "echodiffusion-model", "format_version": 3}))
    with pytest.raises(InputError, match="upgrade"):
        EchoDepthPipeline.from_pretrained(tmp_path)
    with pytest.raises(InputError, match="no such folder"):
        EchoDepthPipeline.from_pretrained("runs/typo")


def test_a_hub_id_fetches_only_the_two_files(tmp_path, monkeypatch):
    EchoDepthPipeline.from_preset("tof", width=64).save_pretrained(tmp_path)
    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *a, **k: asked.append((a, k)) or str(tmp_path))
    assert EchoDepthPipeline.from_pretrained("lab/model").model.config.width == 64
    assert asked == [(("lab/model",), {"allow_patterns": ["config.json", "model.safetensors"]})]


def test_packed_weights_never_go_stale(rooms):
    pipe, echoes = EchoDepthPipeline.from_preset("paper-small", wav2vec=None), rooms["test"][:2].echo
    other = EchoDepthPipeline.from_preset("paper-small", seed=1, wav2vec=None)
    first, weights = pipe.predict(echoes), copy.deepcopy(pipe.model.state_dict())
    for name, tensor in pipe.model.state_dict(keep_vars=True).items():
        tensor.data.copy_(other.model.state_dict()[name])  # PyTorch does not count this change
    np.testing.assert_array_equal(pipe.predict(echoes), other.predict(echoes))
    pipe.model.load_state_dict(weights)
    np.testing.assert_array_equal(pipe.predict(echoes), first)
    with torch.no_grad():
        np.testing.assert_allclose(first, pipe.model(torch.from_numpy(echoes).to(pipe.device)).cpu(), rtol=0.02)
