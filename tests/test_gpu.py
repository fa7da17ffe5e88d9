"""What a GPU needs, tested without one."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from standins import Float16, Waits, t4

from echodiffusion import EchoDepthPipeline, InputError, train
from echodiffusion.models.paper.wav2vec import listen, load_wav2vec
from echodiffusion.models.presets import PRESETS, build_model, get_recipe
from echodiffusion.spectrograms import normalise
from echodiffusion.training.batches import Batches
from echodiffusion.training.steps import Stepper


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_trains_and_predicts_in_float16(tiny, preset):
    pipe = EchoDepthPipeline.from_preset(preset, device="cpu")
    before = {name: weight.clone() for name, weight in pipe.model.named_parameters()}
    with t4() as mode:
        run = train(pipe, tiny, epochs=1, batch_size=2)
        depth = pipe.predict(tiny["test"][:].echo)
    assert mode.products > 0 and np.isfinite(run.history[-1]["loss"]) and 0 < depth.min() <= depth.max() <= 10
    assert np.mean([not torch.equal(weight, before[name]) for name, weight in pipe.model.named_parameters()]) > 0.9


@torch.no_grad()
def test_wav2vec_hears_the_same_in_any_precision(rooms):
    model, split = build_model("paper-small", rooms.settings), rooms["train"].select(slice(0, 128, 8))
    plain, echo = load_wav2vec(model.frozen), torch.from_numpy(split[:].echo)
    expected = listen(plain, normalise(echo))
    with Float16(), torch.autocast("cpu", torch.float16):
        plain.set_attn_implementation("eager")
        assert plain(normalise(echo).flatten(0, 1)).last_hidden_state.isnan().any()  # the stand-in shows the fault
        halved = model.embed(echo)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model.embed(echo)
    for features in halved, mixed, Batches(model, split)[:][2]:
        assert (features - expected).std() < 0.002 * expected.std(0).mean()


def test_bad_features_are_not_cached(rooms, monkeypatch):
    model, split = build_model("paper-small", rooms.settings), rooms["train"].select([1, 2])
    with monkeypatch.context() as patch, pytest.raises(InputError, match="wav2vec.*NaN"):
        patch.setattr(model, "embed", lambda echo: torch.full((len(echo), 2, 768), torch.nan))
        Batches(model, split)
    assert Batches(model, split)[:][2].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("culprit", ["queries", "unfold.weight"])  # one of AdamW's, and one of Muon's
def test_one_bad_gradient_skips_the_whole_update(tiny, dtype, culprit):
    model = build_model("tof", tiny.settings, width=32, blocks=1)
    step, batches = Stepper(model, get_recipe("tof"), dtype), Batches(model, tiny["train"])

    def moved():
        before = [weight.clone() for weight in model.parameters()]
        with Float16():
            step(batches[:2], 0.5)
        assert all(weight.isfinite().all() for weight in model.parameters())
        return not all(map(torch.equal, before, model.parameters()))

    with model.get_parameter(culprit).register_hook(lambda gradient: gradient * torch.nan):
        assert not moved()
    assert any(moved() for _ in range(8)) and np.isfinite(step.collect()).all()


def test_a_run_that_never_updates_is_stopped(tiny):
    pipe = EchoDepthPipeline.from_preset("tof", width=32, blocks=1)
    pipe.model.queries.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(InputError, match="gradients stay NaN"):
        train(pipe, tiny, epochs=15, batch_size=2)


@pytest.mark.parametrize(
    ("preset", "config"),
    [("tof", {}), ("echonet", {}), ("paper-small", {}), ("paper-small", {"noise": False})],
    ids=str,
)
def test_an_ordinary_step_never_waits_for_the_device(tiny, preset, config):
    model = build_model(preset, tiny.settings, **config)
    step, batches = Stepper(model, get_recipe(preset), torch.float16), Batches(model, tiny["train"])
    with Float16():
        step(batches[:4], 0.1)
        batch = batches[:4]
        with Waits() as waits:
            step(batch, 0.2)
        assert waits.seen == []
        with Waits() as waits:
            step.collect()
        assert waits.seen


@pytest.mark.parametrize("preset", ["tof", "paper-small"])
@torch.no_grad()
def test_a_model_leaves_nothing_behind_on_the_device_that_it_trained_on(tiny, preset, monkeypatch):
    "The meta device plays the GPU: its tensors cannot be mixed with the CPU's, or read."
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    model, (echo, depth) = build_model(preset, tiny.settings), map(torch.from_numpy, tiny["train"][:2])
    draw = (lambda: model.sample(echo, 2)) if model.draws_samples else (lambda: model(echo))
    before, weights = draw(), {name: tensor.clone() for name, tensor in model.named_buffers()}
    weights |= {name: tensor.clone() for name, tensor in model.named_parameters()}
    model.to("meta").loss(echo.to("meta"), depth.to("meta"), features=torch.empty(2, 2, 768, device="meta"))
    model.to_empty(device="cpu")
    for name, tensor in [*model.named_buffers(), *model.named_parameters()]:
        tensor.copy_(weights[name])
    torch.testing.assert_close(draw(), before)


def test_an_accelerate_config_does_not_choose_our_precision(tiny, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    model, seen = build_model("tof", tiny.settings, width=32, blocks=1), []
    model.unfold.register_forward_hook(lambda _, __, out: seen.append(out.dtype))
    Stepper(model, get_recipe("tof"), torch.float32)(Batches(model, tiny["train"])[:2], 0.0)
    assert seen == [torch.float32]


def test_batches_are_read_before_they_are_needed(tiny):
    asked = []
    rows = (asked.append(i) or np.array([i]) for i in range(8))
    batches = Batches(build_model("tof", tiny.settings), tiny["train"]).ahead(rows)
    first = next(batches)
    assert len(asked) > 2
    np.testing.assert_array_equal(torch.cat([first[0], *(batch[0] for batch in batches)]).cpu(), tiny["train"][:].echo)
