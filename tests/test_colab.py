"""The lessons on Colab's Python and package versions, installed by their own set-up cell."""

import json
import os
import re
import shutil
import subprocess
from configparser import ConfigParser
from pathlib import Path

import nbformat
import pytest
from helpers import copy_project

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent
KERNEL = "pip ipykernel ipython nbclient protobuf grpcio-status tensorboard"  # grpcio-status holds protobuf under 6


@pytest.fixture(scope="module")
def colab(shared, tmp_path_factory):
    "Runs Python in an environment with Colab's versions of the packages that we use, and none that it lacks."
    if not shutil.which("micromamba"):
        pytest.skip("micromamba is needed to fetch Colab's Python")
    home = tmp_path_factory.mktemp("colab")
    subprocess.run(
        ["micromamba", "create", "-yq", "-p", home / "env", "-c", "conda-forge", "python=3.13", "pip"], check=True
    )
    pins = dict(re.findall(r"^([\w.-]+)==([^+\s]+)", (shared.parent / "colab-pins.txt").read_text(), re.M))
    (home / "pins.txt").write_text(
        "".join(f"{name}=={version}\n" for name, version in pins.items() if not re.match("nvidia|cuda", name))
    )
    (settings := ConfigParser()).read(ROOT / "settings.ini")
    ours = " ".join(settings["DEFAULT"][f"{part}requirements"] for part in ("", "course_", "onnx_"))
    wanted = set(re.findall(r"(?<!\S)[\w-]+", f"{ours} {KERNEL}")) & set(pins)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PATH"] = f"{home / 'env/bin'}{os.pathsep}{environment['PATH']}"

    def python(*words):
        return subprocess.check_output([home / "env/bin/python", *words], cwd=home, env=environment, text=True)

    python("-m", "pip", "install", "-q", "--no-compile", "-c", "pins.txt", *wanted)
    yield python, copy_project(home / "echodiffusion")
    shutil.rmtree(home)  # gigabytes


def versions(python):
    return {row["name"]: row["version"] for row in json.loads(python("-m", "pip", "list", "--format=json"))}


@pytest.mark.parametrize("lesson", ["beyond/07_explorer", "course/11_training", "internals/tools_export"])
def test_a_notebook_installs_and_runs_without_changing_colabs_packages(colab, lesson):
    (python, project), notebook = colab, nbformat.read(ROOT / "nbs" / f"{lesson}.ipynb", 4)
    for cell in notebook.cells:
        cell.source = cell.source.replace("/content/echodiffusion", str(project))
        cell.source = cell.source.replace("str(get_ipython())", '"google.colab._shell.Shell"')
        if "run = train(" in cell.source:
            stand_in = (
                f"import sys; sys.path.append({str(ROOT / 'tests')!r}); from standins import t4\nwith t4(): run ="
            )
            cell.source = cell.source.replace("run =", stand_in)
    nbformat.write(notebook, project.parent / "lesson.ipynb")
    before = versions(python)
    python("-m", "jupyter", "execute", "--timeout=900", "lesson.ipynb")
    after = versions(python)
    assert before.items() <= after.items() and after["ipywidgets"].startswith("7.") and "echodiffusion" in after
    python("-m", "pip", "check")
