"""What several test files share."""

import runpy
import shutil
from pathlib import Path

import nbformat
import numpy as np
import soundfile

from echodiffusion.sim.furnishing import random_room
from echodiffusion.sim.rigs import Rig, record
from echodiffusion.sim.rooms import render_depth, sample_poses


def simulated(seed, rig=None):
    "A recording (2, samples) that peaks at one half, and its depth."
    rng = np.random.default_rng([seed, 77])
    room = random_room(rng)
    [pose] = sample_poses(room, 1, rng)
    audio = record(room, pose, rig or Rig(), rng)
    return audio / abs(audio).max() / 2, render_depth(room, pose).clip(0, 10)


def write(path, audio, rate=44_100, subtype=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.transpose(audio), rate, subtype)
    return path


def copy_project(folder):
    "The project's own files in `folder`, without the datasets and runs of whoever works in this checkout."
    root = Path(__file__).parent.parent
    for name in "nbs", "echodiffusion", "data/paper-small":
        shutil.copytree(root / name, folder / name, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    for name in "data/example.wav", "data/example.npy", "settings.ini", "setup.py", "pyproject.toml", "README.md":
        shutil.copy(root / name, folder / name)
    return folder


def lessons_network(folder):
    "The network of the lesson 'Your own model', written to mynet.py as that lesson says."
    cells = nbformat.read(Path(__file__).parent.parent / "nbs/beyond/06_your_own_model.ipynb", 4).cells
    wanted = [cell.source for cell in cells if cell.source.startswith(("from ", "import ", "class MyNet"))]
    (folder / "mynet.py").write_text("\n".join(wanted))
    return runpy.run_path(str(folder / "mynet.py"))["MyNet"]
