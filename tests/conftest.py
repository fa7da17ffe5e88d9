import os
from pathlib import Path

import matplotlib
import pytest
from hypothesis import settings

matplotlib.use("Agg")
settings.register_profile("quick", max_examples=15, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["ECHODIFFUSION_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    "Runs a command line in an empty folder that holds echo.wav, and gives its status, output and errors."
    from helpers import simulated, write

    from echodiffusion.cli import main

    monkeypatch.chdir(tmp_path)
    write(tmp_path / "echo.wav", simulated(0)[0])

    def call(line):
        capsys.readouterr()
        return main(line.split()), *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public reference files are not in ../shared/data (see nbs/guides/contributing.ipynb)")
    return folder


@pytest.fixture(scope="session")
def rooms(tmp_path_factory):
    from echodiffusion.sim.simulation import simulate_dataset

    return simulate_dataset(tmp_path_factory.mktemp("data") / "rooms", samples=160, seed=11)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from echodiffusion.sim.simulation import simulate_dataset

    return simulate_dataset(tmp_path_factory.mktemp("data") / "tiny", samples=10, seed=12)
