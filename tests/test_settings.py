"""Settings are parsed by their types, and a user's own choices hold."""

import json

import numpy as np
import pytest
import torch
import trees
from hypothesis import given
from hypothesis import strategies as st

from echodiffusion import EchoDepthPipeline, InputError, load_dataset, train
from echodiffusion.models.baselines import EchoNet
from echodiffusion.models.losses import l1_loss
from echodiffusion.models.presets import build_model
from echodiffusion.settings import Settings


def test_text_from_the_command_line_becomes_the_right_type(run, tiny):
    words = "--set noise=False --set size=32,64 --set wav2vec=None --set denoising_weight=1"
    assert run(f"train {tiny.folder} --preset paper-small --out m --epochs 1 {words}")[0] == 0
    config = EchoDepthPipeline.from_pretrained("m").model.config
    assert (config.noise, config.size, config.wav2vec) == (False, (32, 64), None)


@pytest.mark.parametrize(
    "words",
    [f"--set {setting}" for setting in ("steps=0", "blocks=-1", "width=100", "width=1000000", "width=1.5", "seed=1")]
    + [f"--preset paper --set {s}" for s in ("size=33,128", "size=128", "noise=maybe", "heads=64", "n_fft=48")]
    + ["--lr nan", "--minutes -1"],
)
def test_a_bad_setting_is_named_before_any_data_is_read(run, words):
    status, _, error = run(f"train nowhere {words}")
    name = words.split()[-1].partition("=")[0] if "=" in words else words.split()[0][2:]
    assert status == 1 and name in error and "nowhere" not in error and error.count("\n") == 1


@given(st.integers(-8, 200), st.integers(-1, 2), st.integers(-1, 3), st.integers(-1, 60))
def test_any_tof_settings_are_refused_or_work(width, blocks, filters, planes):
    try:
        model = build_model("tof", Settings(), width=width, blocks=blocks, filters=filters, planes=planes)
    except InputError:
        assert width % 32 or width <= 0 or min(blocks, filters, planes) < 0
    else:
        assert model.loss(torch.randn(2, 2, 2646), torch.ones(2, 128, 128)).isfinite()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda saved: saved["config"].update(width=1_000_000), "width cannot be 1000000"),
        (lambda saved: saved["settings"].update(window=10**9), "window cannot be"),
        (lambda saved: saved["settings"].update(camera=None), "camera"),
        (lambda saved: saved.pop("format_version"), "no format version"),
        (lambda saved: saved.pop("preset"), "preset is missing"),
        (lambda saved: saved.update(config=[]), "config cannot be"),
        (lambda saved: saved.update(trained="yes"), "trained cannot be"),
        (lambda saved: saved["config"].update(width=64), "do not belong together"),
    ],
)
def test_a_damaged_config_is_named(tmp_path, damage, cause):
    EchoDepthPipeline.from_preset("tof", width=32).save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    damage(saved)
    (tmp_path / "config.json").write_text(json.dumps(saved))
    with pytest.raises(InputError, match=cause):
        EchoDepthPipeline.from_pretrained(tmp_path)


def test_a_model_that_took_the_text_false_for_true_opens_as_it_was_trained(tmp_path):
    EchoDepthPipeline.from_preset("paper-small", wav2vec=None).save_pretrained(tmp_path)
    file = tmp_path / "config.json"
    file.write_text(file.read_text().replace('"noise": true', '"noise": "False"'))
    assert "False" in file.read_text() and EchoDepthPipeline.from_pretrained(tmp_path).model.config.noise is True


def test_a_recipe_fills_in_only_what_the_user_left_open(tiny):
    left, chosen = (EchoDepthPipeline.from_preset("paper-small", wav2vec=None, **c) for c in ({}, {"log": True}))
    for pipe in left, chosen:
        train(pipe, tiny, epochs=1, recipe="published")
    assert (left.model.config.log, chosen.model.config.log) == (False, True) and left.model.config.noise


@pytest.mark.filterwarnings("ignore:.*published scenes")
def test_a_subclass_is_trained_as_itself(tmp_path):
    class Mine(EchoNet):
        pass

    trees.matterport(tmp_path)  # at another rate, so the model has to be built again
    data, pipe = load_dataset(tmp_path), EchoDepthPipeline.from_preset("echonet")
    pipe.model = Mine(pipe.model.config, pipe.settings)
    train(pipe, data, epochs=1, recipe="published")
    assert type(pipe.model) is Mine and pipe.settings.rate == 16_000 and not pipe.model.config.level
    edited = EchoDepthPipeline.from_preset("echonet")
    edited.model.decoder.append(torch.nn.Tanh())
    with pytest.raises(InputError, match="undo your changes"):
        train(edited, data, epochs=1)


def test_ablating_the_noise_leaves_the_loss_at_its_size(tiny):
    seen = []
    for noise in True, False:
        model = build_model("paper-small", tiny.settings, wav2vec=None, noise=noise)
        model.loss(*map(torch.from_numpy, tiny["train"][:2]), lambda *maps: seen.append(maps[1]) or l1_loss(*maps))
    assert seen[0].shape == (2, 32, 32) and torch.equal(*seen)


def test_the_published_recipe_hears_batvision_v1s_whole_files(tmp_path):
    written = trees.batvision_v1(tmp_path)
    data, pipe, heard = load_dataset(tmp_path), EchoDepthPipeline.from_preset("echonet"), []
    train(pipe, data, epochs=1, recipe="published")
    audio = written["test"][0][0]
    np.testing.assert_allclose(data["test"].uncut()[0].echo, audio, atol=1e-6)
    assert (pipe.settings.window - 980) / 44_100 * 343 / 2 > 12
    pipe.model.register_forward_pre_hook(lambda _, inputs: heard.append(inputs[0][0].cpu().numpy()))
    pipe(audio, 44_100)
    np.testing.assert_allclose(heard[0], audio, atol=0.02)
