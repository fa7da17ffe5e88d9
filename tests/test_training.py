"""Budgets, best weights, and runs that are stopped in every way."""

import csv
import errno
import itertools
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch
import trees
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from echodiffusion import EchoDepthPipeline, InputError, evaluate, load_dataset, simulate_dataset, train
from echodiffusion.files import PARTIAL
from echodiffusion.models.paper import model as paper
from echodiffusion.models.presets import build_model, get_recipe
from echodiffusion.models.saved import to_bytes
from echodiffusion.reproduce import reproduce, summarise
from echodiffusion.training import loop as training
from echodiffusion.training.augment import stretch
from echodiffusion.training.batches import Batches, cache_features
from echodiffusion.training.checkpoints import read_run
from echodiffusion.training.optimisers import Muon
from echodiffusion.training.steps import Stepper

TRAINED = {"samples": 1, "validation": {"rmse": 1.0}}
CPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


def small():
    return EchoDepthPipeline.from_preset("tof", device="cpu", width=32, blocks=1, steps=1)


def same_weights(a, b):
    a, b = (load_file(folder / "model.safetensors") for folder in (a, b))
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def at_step(monkeypatch, step, action):
    "Do `action` once, before the step of that number, counted from now."
    original, steps = Stepper.__call__, itertools.count()
    monkeypatch.setattr(Stepper, "__call__", lambda *a: (next(steps) == step and action(), original(*a))[1])


def stopped(monkeypatch, step, *args, **options):
    "Train, and press Ctrl-C during `step`. Gives the message."
    at_step(monkeypatch, step, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt) as stop:
        train(*args, **options)
    return str(stop.value)


@pytest.fixture
def saving_often(monkeypatch):
    monkeypatch.setattr(training, "seconds_between_saves", lambda model: 0)


def test_the_best_weights_are_kept_not_the_last(rooms, tmp_path, monkeypatch):
    pipe = small()
    at_step(monkeypatch, 5, lambda: pipe.model.decoder[-2].bias.data.add_(1))
    run = train(pipe, rooms, tmp_path, epochs=3, tensorboard=True)
    rows = list(csv.DictReader((tmp_path / "history.csv").read_text().splitlines()))
    assert [float(row["epoch"]) for row in rows] == [1, 2, 3] and float(rows[-1]["rmse"]) > 1.5 * run.best
    for model in pipe, EchoDepthPipeline.from_pretrained(tmp_path):
        assert evaluate(model, rooms["val"])["rmse"] == pytest.approx(run.best, rel=1e-4)
    assert any((tmp_path / "tensorboard").iterdir())


def test_a_budget_in_minutes(rooms, monkeypatch):
    ticks = iter(range(10_000))
    monkeypatch.setattr(training, "time", type("Clock", (), {"monotonic": lambda: next(ticks)}))
    run = train(small(), rooms, minutes=0.25)
    assert (run.step, len(run.history)) == (15, 5)


def test_wav2vec_runs_once_for_each_sample(tmp_path, monkeypatch):
    trees.plain(tmp_path)
    monkeypatch.setenv("ECHODIFFUSION_CACHE", str(tmp_path / ".cache"))
    heard, listen = [], paper.listen
    monkeypatch.setattr(paper, "listen", lambda model, echo: heard.append(len(echo)) or listen(model, echo))
    for _ in range(2):
        train(EchoDepthPipeline.from_preset("paper-small"), load_dataset(tmp_path), epochs=2)
    assert sum(heard) == 8 + 4


def test_an_earlier_run_is_safe(tiny, tmp_path):
    train(small(), tiny, tmp_path, epochs=1)
    before = (tmp_path / "model.safetensors").read_bytes()
    with pytest.raises(InputError, match="earlier run"):
        train(small(), tiny, tmp_path, epochs=1)
    with pytest.raises(InputError, match="seed = 0, not 2"):
        train(small(), tiny, tmp_path, epochs=1, seed=2, resume=True)
    train(small(), tiny, tmp_path, epochs=1, resume=True)
    assert (tmp_path / "model.safetensors").read_bytes() == before
    train(small(), tiny, tmp_path, epochs=2, overwrite=True)
    assert (tmp_path / "model.safetensors").read_bytes() != before


@pytest.mark.parametrize(
    "make", [small, lambda: EchoDepthPipeline.from_preset("paper-small", device="cpu")], ids=["tof", "paper-small"]
)
def test_ctrl_c_saves_and_the_run_resumes_exactly(rooms, tmp_path, monkeypatch, make):
    train(make(), rooms, tmp_path / "whole", epochs=2, batch_size=32)
    at_step(monkeypatch, 5, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt, match="`resume=True`"):
        train(pipe := make(), rooms, tmp_path / "stopped", epochs=2, batch_size=32)
    assert read_run(tmp_path / "stopped")[0].step == 6
    train(pipe, rooms, tmp_path / "stopped", epochs=2, batch_size=32, resume=True)  # as a notebook's cell would
    assert same_weights(tmp_path / "whole", tmp_path / "stopped")


@pytest.mark.parametrize("same_pipe", [True, False])
def test_a_run_without_a_folder_goes_on_too(rooms, monkeypatch, same_pipe):
    whole, pipe = (EchoDepthPipeline.from_pretrained(device="cpu") for _ in range(2))
    monkeypatch.setattr(type(pipe.model), "calibrate", lambda *_: None)
    train(whole, rooms, epochs=2)
    assert stopped(monkeypatch, 1, pipe, rooms, epochs=2).endswith("at step 2; run it again to go on")
    at_step(monkeypatch, 2, lambda: pytest.fail("it started again"))
    train(pipe := pipe if same_pipe else EchoDepthPipeline.from_pretrained(device="cpu"), rooms, epochs=2)
    assert pipe.digest() == whole.digest()


@pytest.mark.parametrize("again", ["new", "same", "loaded"])
def test_a_finished_run_goes_on_with_more_epochs(tiny, tmp_path, monkeypatch, again):
    first = train(pipe := small(), tiny, tmp_path, epochs=2)
    pipe = {"new": small(), "same": pipe, "loaded": EchoDepthPipeline.from_pretrained(tmp_path, "cpu")}[again]
    at_step(monkeypatch, 3, lambda: pytest.fail("it started again"))
    more = train(pipe, tiny, tmp_path, epochs=5, resume=True)
    assert more.step == 5 and more.history[:2] == first.history and more.plan["lr"] == first.plan["lr"]
    assert train(small(), tiny, tmp_path, resume=True).step == 5  # with no budget, the run's own
    with pytest.raises(InputError, match="epochs = 5.0, not 4.0"):
        train(small(), tiny, tmp_path, epochs=4, resume=True)


def test_resuming_refuses_other_data_and_another_start(rooms, tmp_path, monkeypatch):
    for seed in 0, 1:
        EchoDepthPipeline(build_model("tof", rooms.settings, seed, width=32, steps=1), "tof", TRAINED).save_pretrained(
            tmp_path / str(seed)
        )
    first, second = (partial(EchoDepthPipeline.from_pretrained, tmp_path / name) for name in "01")
    stopped(monkeypatch, 0, first(), rooms, tmp_path / "run", epochs=1)
    with pytest.raises(InputError, match="started with init"):
        train(second(), rooms, tmp_path / "run", resume=True)
    changed = shutil.copytree(rooms.folder, tmp_path / "changed")
    np.load(changed / "depth.npy", mmap_mode="r+")[1, 5, 5] += 1
    with pytest.raises(InputError, match="started with dataset"):
        train(first(), load_dataset(changed), tmp_path / "run", resume=True)
    moved = load_dataset(shutil.copytree(rooms.folder, tmp_path / "moved"))
    assert train(first(), moved, tmp_path / "run", resume=True).step == 2


def test_two_trainings_cannot_share_a_folder(tiny, tmp_path, monkeypatch):
    def intrude():
        with pytest.raises(InputError, match="another run"):
            train(small(), tiny, tmp_path, epochs=1, overwrite=True)
        with pytest.raises(InputError, match="another run"):
            small().save_pretrained(tmp_path)

    at_step(monkeypatch, 1, intrude)
    train(pipe := small(), tiny, tmp_path, epochs=2)
    assert EchoDepthPipeline.from_pretrained(tmp_path).digest() == pipe.digest()


def test_a_run_saves_by_the_clock(tiny, tmp_path, monkeypatch):
    saves, ticks, write = [], itertools.count(0, 10), training.write_checkpoint
    monkeypatch.setattr(training, "time", type("Clock", (), {"monotonic": lambda: next(ticks)}))
    monkeypatch.setattr(training, "write_checkpoint", lambda *a: saves.append(a[1].seconds) or write(*a))
    assert len(train(small(), tiny, tmp_path, epochs=30).history) == 30 and saves == [120, 240, 300]
    large = torch.nn.Linear(6000, 6000, device="meta")  # as many weights as the paper's model has
    assert training.seconds_between_saves(large) == 1800


def test_reproduce_knows_its_data(tiny, tmp_path):
    options = {"epochs": 1, "seeds": 1, "only": ["echonet"]}
    reproduce(tiny, tmp_path / "out", **options)
    with pytest.raises(InputError, match="made with dataset"):
        reproduce(simulate_dataset(tmp_path / "other", 10, 13), tmp_path / "out", **options)


def test_a_run_of_format_1_resumes_with_its_own_layers(tiny, tmp_path, monkeypatch):
    old = EchoDepthPipeline.from_preset("tof", device="cpu", blocks=4, filters=0, planes=0)
    at_step(monkeypatch, 0, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(old, tiny, tmp_path, epochs=2)
    (run, _), path = read_run(tmp_path), tmp_path / "checkpoint.safetensors"
    run.plan["config"] = {"width": 128, "blocks": 4, "steps": 12}
    del run.plan["init"], run.plan["dataset"]
    path.write_bytes(to_bytes(load_file(path), {"run": json.dumps(vars(run)), "scaler": "{}"}))
    with pytest.raises(InputError, match="started with config"):
        train(small(), tiny, tmp_path, epochs=2, resume=True)
    pipe = EchoDepthPipeline.from_preset("tof", device="cpu")
    assert train(pipe, tiny, tmp_path, epochs=2, resume=True).step > run.step
    assert pipe.model.config == old.model.config


@given(st.integers(500, 5000), st.floats(0.8, 1.25))
def test_stretching_keeps_an_echo_and_its_depth_in_step(samples, factor):
    time = torch.arange(samples)
    pulse = (-(((time - samples // 2) / 4) ** 2)).exp().expand(1, 2, -1)
    echo, depth = stretch(pulse, torch.tensor([[[0.0, 1.0]]]), factor)
    assert echo.shape == pulse.shape and depth[0, 0, 0] == 0 and abs(depth[0, 0, 1] - factor) < 0.06
    assert abs(echo[0, 0].argmax() - samples // 2 * depth[0, 0, 1]) < 1


def test_ablating_ewde_leaves_the_augmentation_alone(tiny):
    model, heard = build_model("paper-small", tiny.settings, wav2vec=None), []
    model.loss = lambda echo, *rest, loss=model.loss: heard.append(echo) or loss(echo, *rest)
    Stepper(model, get_recipe("paper-small"))(Batches(model, tiny["train"])[:2], 0.0)
    first, second = torch.from_numpy(tiny["train"][:2].echo)
    assert torch.equal(heard[0], torch.stack([first.flip(0), second]))


def command(rooms, out, *launcher):
    words = (
        f"-m echodiffusion.cli train {rooms.folder} --out {out} --set width=32 --set blocks=1 --set steps=1 --resume"
    )
    return [sys.executable, *launcher, *words.split()]


@pytest.mark.slow
def test_killed_at_random_it_reaches_the_very_same_weights(rooms, tmp_path):
    subprocess.run([*command(rooms, tmp_path / "whole"), "--epochs", "60"], check=True, env=CPU)
    rng, out = random.Random(0), tmp_path / "killed"
    eager = "from echodiffusion import cli; from echodiffusion.training import loop; "
    eager += "loop.seconds_between_saves = lambda model: 0; cli.main()"
    for attempt in range(4):
        shutil.rmtree(out / PARTIAL, ignore_errors=True)
        child = subprocess.Popen([sys.executable, "-c", eager, *command(rooms, out)[3:], "--epochs", "60"], env=CPU)
        while not (out / PARTIAL / "checkpoint.safetensors").exists():
            assert child.poll() is None
        time.sleep(rng.uniform(0.2, 1) * (attempt % 2 == 0))  # every other time, in the middle of saving
        child.kill()
        child.wait()
    assert 0 < read_run(out)[0].step < 120
    subprocess.run([*command(rooms, out), "--epochs", "60"], check=True, env=CPU)
    assert same_weights(tmp_path / "whole", out)


def test_a_nan_loss_leaves_the_last_good_checkpoint(rooms, tmp_path, monkeypatch, saving_often):
    pipe = small()
    at_step(monkeypatch, 3, lambda: pipe.model.queries.data.fill_(float("nan")))
    with pytest.raises(InputError, match="NaN"):
        train(pipe, rooms, tmp_path, epochs=3)
    assert read_run(tmp_path)[0].step == 3
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "checkpoint.safetensors").values())


def full(path, data):
    path.write_text("half")
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_overwriting_keeps_the_old_model_until_there_is_a_new_one(rooms, tmp_path, monkeypatch):
    train(old := small(), rooms, tmp_path, epochs=1)
    wider = partial(EchoDepthPipeline.from_preset, "tof", width=64, blocks=1, steps=1)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=f"No space.*{tmp_path.name}"):
        patch.setattr(Path, "write_bytes", full)
        train(wider(), rooms, tmp_path, epochs=1, overwrite=True)
    assert read_run(tmp_path)[0].plan["config"]["width"] == 32
    stopped(monkeypatch, 0, wider(), rooms, tmp_path, epochs=1, overwrite=True)
    assert EchoDepthPipeline.from_pretrained(tmp_path).digest() == old.digest()
    train(new := wider(), rooms, tmp_path, resume=True)
    assert EchoDepthPipeline.from_pretrained(tmp_path).digest() == new.digest()


def test_a_full_cache_is_an_error_that_names_it(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("ECHODIFFUSION_CACHE", str(tmp_path))
    model = build_model("paper-small", tiny.settings)
    path = cache_features(model, tiny["val"])
    path.unlink()
    path.with_name(f".partial-{path.name}").symlink_to("/dev/full")
    with pytest.raises(OSError, match=f"No space.*{tmp_path.name}"):
        Batches(model, tiny["val"])
    assert Batches(model, tiny["val"])[:][2].any()


def test_a_full_disk_leaves_the_last_good_checkpoint(rooms, tmp_path, monkeypatch, saving_often):
    at_step(monkeypatch, 3, lambda: monkeypatch.setattr(Path, "write_bytes", full))
    with pytest.raises(OSError, match="No space"):
        train(small(), rooms, tmp_path, epochs=3)
    monkeypatch.undo()
    assert read_run(tmp_path)[0].step == 3 and not (tmp_path / PARTIAL).exists()
    assert train(small(), rooms, tmp_path, epochs=3, resume=True).step == 6


@pytest.mark.slow
def test_two_processes_train_and_agree_with_one_on_the_metrics(rooms, tmp_path):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    subprocess.run([*command(rooms, tmp_path, *launcher), "--epochs", "2"], check=True, env=CPU, timeout=300)
    assert read_run(tmp_path)[0].samples == 2 * len(rooms["train"])
    words = f"-m echodiffusion.cli evaluate {tmp_path} --data {rooms.folder} --split train --json".split()
    two = json.loads(subprocess.check_output([sys.executable, *launcher, *words], env=CPU, timeout=300))
    one = evaluate(EchoDepthPipeline.from_pretrained(tmp_path, "cpu"), rooms["train"])
    assert two["samples"] == len(rooms["train"]) and two["scores"][str(tmp_path)] == pytest.approx(
        one.metrics, abs=1e-5
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_fine_tuning_keeps_the_models_ears_and_takes_the_datas_range(tmp_path):
    trees.batvision_v2(tmp_path)
    pipe, data = EchoDepthPipeline.from_pretrained(), load_dataset(tmp_path)
    before = evaluate(pipe, data["train"])["rmse"]
    train(pipe, data, epochs=1, lr=1e-5)
    assert (pipe.settings.window, pipe.settings.max_depth) == (2646, 30) and "simulated rooms, then BatVision" in repr(
        pipe
    )
    assert evaluate(pipe, data["train"])["rmse"] == pytest.approx(before, rel=0.1)  # it did not start afresh


def test_muon_matches_pytorchs_on_a_matrix():
    ours, theirs = (torch.nn.Parameter(torch.zeros(24, 40)) for _ in range(2))
    optimizers = (
        Muon([ours], 0.01, 0.1),
        torch.optim.Muon([theirs], 0.01, 0.1, 0.9, adjust_lr_fn="match_rms_adamw"),
    )
    for gradient in torch.randn(3, 24, 40, generator=torch.Generator().manual_seed(0)):
        for weight, optimizer in zip((ours, theirs), optimizers):
            weight.grad = gradient.clone()
            optimizer.step()
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*published scenes")
def test_the_replica_notebook_reaches_table_one_and_can_go_on(tmp_path, capsys):
    trees.visualechoes(tmp_path / "data/replica")
    cells = nbformat.read(Path(__file__).parent.parent / "nbs/beyond/08_replica.ipynb", 4).cells
    imports, _, *rest = [cell.source for cell in cells if cell.cell_type == "code" and "#| hide" not in cell.source]
    names = {
        "start": True,
        "download": tmp_path / "data/replica",
        "out": tmp_path / "runs",
        "epochs": 1,
        "seeds": 1,
    }  # in place of the cell of settings
    exec("\n".join([imports, *rest]), names)
    assert "4 runs to go: about" in capsys.readouterr().out
    data, out, rows = names["data"], names["out"], [*names["rows"], "tof"]
    for row, noise in ("paper", True), ("released-code", False):
        assert json.loads((out / f"{row}-0/config.json").read_text())["config"]["noise"] is noise
    results = reproduce(data, out, recipe="published", epochs=1, seeds=1, only=rows)
    assert "1 runs to go" in capsys.readouterr().out and len(summarise(results).splitlines()) == 8
    with pytest.raises(InputError, match="recipe = published"):
        reproduce(data, out, epochs=1)
