"""The project outside its checkout, and the commands in its documents."""

import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import nbformat
import pytest
import trees
import trimesh
from helpers import lessons_network

import echodiffusion
from echodiffusion.cli import main

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_install(tmp_path, source):
    venv.create(tmp_path / "env", with_pip=True)
    wanted = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run(["git", "clone", "-q", ROOT, tmp_path / "clone"], check=True)
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, tmp_path / "clone"], check=True)
        shutil.rmtree(tmp_path / "clone")
        [wanted] = tmp_path.glob("*.whl")
    subprocess.run([tmp_path / "env/bin/pip", "install", "-q", "--no-deps", wanted], check=True)
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # the dependencies are gigabytes

    def run(*words):
        return subprocess.check_output([tmp_path / "env/bin" / words[0], *words[1:]], cwd=tmp_path, text=True)

    assert str(packages) in run("python", "-c", "import echodiffusion; print(echodiffusion.__file__)")
    assert "mean depth map" in run("echodiffusion", "demo", "--samples", "100", "--minutes", "0.1")
    assert all(
        (tmp_path / "runs/demo" / name).exists() for name in ("depth.png", "tof/config.json", "paper-small/config.json")
    )
    assert "trained on simulated rooms" in run("echodiffusion", "predict", ROOT / "data/example.wav")


def test_make_demo(tmp_path):
    options = f"DEMO=--out {tmp_path} --samples 100 --minutes 0.1"
    assert "mean depth map" in subprocess.check_output(["make", "demo", options], cwd=ROOT, text=True)
    assert (tmp_path / "depth.png").exists()


def blocks(page, language):
    text = "\n".join(cell.source for cell in nbformat.read(ROOT / "nbs" / f"{page}.ipynb", 4).cells)
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def shrunk(text):
    "A document's commands with their budgets cut to seconds."
    text = re.sub(r"(samples[ =])[\d_]{4,}", r"\g<1>40", text)
    return re.sub(r"(minutes[ =])\d+", r"\g<1>0.02", re.sub(r"(epochs[ =])\d+", r"\g<1>1", text))


@pytest.mark.parametrize(
    "page", ["index", "guides/hardware", "guides/datasets", "guides/results", "beyond/06_your_own_model"]
)
def test_the_documented_commands_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for name in ("data/example.wav", "take.wav"):
        shutil.copy(ROOT / "data/example.wav", name)
    trees.plain(tmp_path / "mine")
    trees.visualechoes(tmp_path / "data/replica")  # so that `fetch` finds nothing left to download
    trimesh.creation.box((5, 2.6, 4)).export("scan.glb")
    lessons_network(tmp_path)
    if page.startswith("beyond"):
        echodiffusion.simulate_dataset("data/rooms", 40)
    lines = [
        line
        for block in blocks(page, "bash")
        for line in shrunk(block).replace("\\\n", "").splitlines()
        if line.startswith("echodiffusion")
    ]
    assert lines
    for line in lines:
        if "head.sofa" in line:
            shutil.copy(request.getfixturevalue("shared") / "hrtf/MIT_KEMAR_normal_pinna.sofa", "head.sofa")
        assert main(shlex.split(line, comments=True)[1:]) == 0, line
    shutil.rmtree("runs", ignore_errors=True)
    for line in re.findall("^accelerate .*", shrunk("".join(blocks(page, "bash"))), re.M):
        subprocess.run([sys.executable, "-m", "accelerate.commands.accelerate_cli", *shlex.split(line)[1:]], check=True)
    for block in blocks(page, "python"):
        subprocess.run([sys.executable, "-c", shrunk(block)], check=True, timeout=300)


def test_the_references_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trees.visualechoes(tmp_path / "data/replica")
    shutil.copy(ROOT / "data/example.wav", "data")
    trees.plain(tmp_path / "mine")
    outputs = [
        o for cell in nbformat.read(ROOT / "nbs/guides/reference.ipynb", 4).cells for o in cell.get("outputs", [])
    ]
    lines = re.findall("^>>> (.*)", "\n".join(output.data["text/markdown"] for output in outputs), re.M)
    names = {name: getattr(echodiffusion, name) for name in echodiffusion.__all__} | {
        "MyNet": lessons_network(tmp_path)
    }
    exec("data = simulate_dataset('first', 40); mine = EchoDepthPipeline.from_model(MyNet())", names)
    exec("train(mine, data, 'runs/mine', epochs=1)", names)
    assert len(lines) > 25
    for line in lines:
        if 'out="runs/mine"' in line:
            shutil.rmtree("runs/mine")
        if line.startswith("out = "):
            exec("pipe = EchoDepthPipeline.from_pretrained()", names)
        exec(shrunk(line), names)
