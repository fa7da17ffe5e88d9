"""A researcher's own network, loss, metrics and recipe."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import lessons_network
from standins import t4
from test_training import CPU, at_step, free_port, same_weights
from torch import nn

from echodiffusion import EchoDepthPipeline, InputError, Recipe, compare, evaluate, train
from echodiffusion.models.baselines import EchoNet
from echodiffusion.reproduce import reproduce
from echodiffusion.training.checkpoints import read_run


class Odd(nn.Module):
    "Tied weights, a layer that is never used, and an output that can be negative."

    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = (nn.Linear(8, 8) for _ in range(3))
        self.second.weight = self.first.weight

    def forward(self, echo):
        return self.second(self.first(echo[:, 0, 100:108])).sum(1)[:, None, None].expand(-1, 128, 128)


def new(kind, seed=0):
    torch.manual_seed(seed)
    return EchoDepthPipeline.from_model(kind(), "cpu")


def test_the_lessons_model_from_a_stopped_run_to_its_table(rooms, tmp_path, monkeypatch):
    net = lessons_network(tmp_path)
    train(new(net), rooms, tmp_path / "whole", epochs=3)
    at_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(new(net), rooms, tmp_path / "mine", epochs=3)
    train(pipe := new(net, seed=1), rooms, tmp_path / "mine", epochs=3, resume=True)
    assert same_weights(tmp_path / "whole", tmp_path / "mine")
    with pytest.raises(InputError, match=r"your own class MyNet; give it, as in `model=MyNet\(\)`"):
        EchoDepthPipeline.from_pretrained(tmp_path / "mine")
    with pytest.raises(InputError, match="not that class's"):
        EchoDepthPipeline.from_pretrained(tmp_path / "mine", model=Odd())
    mine = EchoDepthPipeline.from_pretrained(tmp_path / "mine", "cpu", model=net())
    assert evaluate(mine, rooms).metrics == evaluate(pipe, rooms).metrics and "MyNet, trained on" in repr(mine)
    assert r"my\_net & 0." in compare({"my_net": mine, "tof": EchoDepthPipeline.from_pretrained()}, rooms).to_latex()


EXTRAS = """
from echodiffusion import Recipe
RECIPE = Recipe(lr=1e-3, batch_size=16, optimizer="muon")
def squared(predicted, truth): return (predicted - truth).square().mean()
def worst(predicted, truth): return abs(predicted - truth).max()
"""
KILL = """
import os, signal
from echodiffusion import cli
from echodiffusion.training import loop
loop.seconds_between_saves, save = lambda model: 0, loop._Training.save
loop._Training.save = lambda self: (save(self), self.run.step == 5 and os.kill(os.getpid(), signal.SIGKILL))
cli.main()
"""


def test_the_same_on_the_command_line_with_a_killed_run(run, rooms, tmp_path):
    lessons_network(tmp_path)
    Path("extras.py").write_text(EXTRAS)
    own = "--class mynet.py:MyNet"
    line = f"train {rooms.folder} {own} --device cpu --epochs 1 --resume --metric extras.py:worst"
    line += " --loss extras.py:squared --recipe extras.py:RECIPE --out"
    assert run(f"{line} whole")[0] == 0
    assert subprocess.run([sys.executable, "-c", KILL, *line.split(), "mine"]).returncode == -signal.SIGKILL
    assert read_run(Path("mine"))[0].step == 5 and "Going on from step 5" in run(f"{line} mine")[2]
    assert same_weights(Path("whole"), Path("mine")) and "worst" in Path("mine/history.csv").read_text()
    assert "started with loss = squared" in run(f"{line} mine".replace("--loss extras.py:squared", ""))[2]
    assert "--class FILE.py:MyNet" in run("predict echo.wav --model mine")[2] and "MyNet" in run("inspect mine")[1]
    assert run(f"predict echo.wav --model mine {own}")[0] == 0
    data = f"--data {rooms.folder}"
    scores = json.loads(run(f"evaluate mine {own} {data} --json --save mine.npy --per-sample rows.csv")[1])["scores"]
    assert json.loads(run(f"evaluate mine.npy {data} --json")[1])["scores"]["mine.npy"] == scores["mine"]
    assert len(Path("rows.csv").read_text().splitlines()) == 1 + len(rooms["test"])
    for _ in range(2):
        status, out, _ = run(f"compare mine shipped mine.npy {own} {data} --controls --csv t.csv --latex t.tex")
        assert status == 0 and "mine, shuffled echoes" in out and f"{scores['mine']['rmse']:.3f} ±" in out
    assert "shipped, swapped ears" in Path("t.tex").read_text() and "difference_low" in Path("t.csv").read_text()
    assert "| MyNet | 2 |" in run(f"reproduce {rooms.folder} {own} --only MyNet --out tables --epochs 1 --seeds 2")[1]


@pytest.mark.parametrize(
    ("name", "cause"), [("gone.py:A", "no such file"), ("json:Gone", "nothing called"), ("MyNet", "must name a file")]
)
def test_a_class_that_is_not_there(run, name, cause):
    assert cause in run(f"train nowhere --class {name}")[2]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_an_odd_module_trains_in_float16_and_reloads(tiny, tmp_path, optimizer):
    pipe = new(Odd)
    before = pipe.digest()
    with t4():
        train(pipe, tiny, tmp_path, epochs=8, recipe=Recipe(1e-2, 4, optimizer=optimizer))
    assert EchoDepthPipeline.from_pretrained(tmp_path, model=Odd()).digest() == pipe.digest() != before


def test_a_new_network_without_a_folder_goes_on_from_where_it_stopped(tiny, monkeypatch, capsys):
    at_step(monkeypatch, 1, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(new(Odd), tiny, epochs=4)
    train(new(Odd, seed=1), tiny, epochs=4)
    assert "Going on from step 2" in capsys.readouterr().err


def test_a_recordings_level_is_nothing_to_a_network_that_does_not_normalise(rooms):
    pipe, echoes = new(Odd), rooms["test"][:2].echo
    np.testing.assert_allclose(pipe.predict(echoes * 30), pipe.predict(echoes), rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (lambda: nn.Conv1d(2, 1, 1), {}, r"Conv1d gave \(2, 1, 2646\).*\(2, 128, 128\)"),
        (lambda: nn.GRU(2646, 4), {}, "GRU gave a tuple"),
        (lambda: Odd, {}, "an instance of nn.Module"),
        (lambda: Odd().requires_grad_(False), {}, "no weights to train"),
        (Odd, {"loss": nn.L1Loss(reduction="none")}, "L1Loss must give one number"),
        (Odd, {"loss": lambda predicted, truth: torch.tensor(1.0)}, "made from the prediction"),
        (Odd, {"recipe": Recipe(1e-3, 4, optimizer="sgd")}, "optimizer cannot be 'sgd'"),
        (Odd, {"metrics": {"rmse": max}}, "already called"),
    ],
)
def test_a_slip_is_named(tiny, make, options, cause):
    with pytest.raises(InputError, match=cause):
        train(new(make), tiny, epochs=1, **options)
    with pytest.raises(InputError, match="from_model"):
        train(Odd(), tiny)


def test_a_subclass_of_a_preset_is_not_reloaded_as_the_stock_model(tmp_path):
    class Mine(EchoNet):
        pass

    pipe = EchoDepthPipeline.from_preset("echonet")
    pipe.model = Mine(pipe.model.config, pipe.settings)
    pipe.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="own class Mine"):
        EchoDepthPipeline.from_pretrained(tmp_path)
    again = EchoDepthPipeline.from_pretrained(tmp_path, model=Mine(pipe.model.config, pipe.settings))
    assert type(again.model) is Mine and again.digest() == pipe.digest()


def test_reproduce_seeds_a_users_class(tiny, tmp_path):
    options = {"epochs": 1, "seeds": 2, "only": ["odd"], "models": {"odd": Odd}}
    first, second = (
        [row["rmse"] for row in reproduce(tiny, tmp_path / n, **options)["rows"]["odd"].values()] for n in "ab"
    )
    assert first == second and first[0] != first[1]


@pytest.mark.slow
def test_two_processes_train_a_users_class_and_save_its_predictions_in_order(rooms, tmp_path):
    (tmp_path / "odd.py").write_text("from test_own_model import Odd")
    launcher = f"-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={free_port()}"
    environment = CPU | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])}
    for line in (
        f"train {rooms.folder} --out m --epochs 2",
        f"evaluate m --data {rooms.folder} --split train --save p.npy",
    ):
        words = f"{launcher} -m echodiffusion.cli {line} --class odd.py:Odd".split()
        subprocess.run([sys.executable, *words], cwd=tmp_path, env=environment, check=True, timeout=300)
    mine = EchoDepthPipeline.from_pretrained(tmp_path / "m", "cpu", Odd())
    np.testing.assert_allclose(np.load(tmp_path / "p.npy"), mine.predict(rooms["train"][:].echo), atol=1e-5)
