"""The notebooks run, and the package is what they export."""

import ast
import itertools
import re
import shutil
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path
from unittest.mock import MagicMock

import nbformat
import pytest
from helpers import copy_project
from nbclient import NotebookClient

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted([*ROOT.glob("nbs/*.ipynb"), *ROOT.glob("nbs/*/*.ipynb")])


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return copy_project(tmp_path_factory.mktemp("project"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_each_notebook_runs_alone(path, project):
    notebook = nbformat.read(path, 4)
    assert path.stat().st_size < 1e6
    if any(cell.cell_type == "code" for cell in notebook.cells):
        folder = project / path.parent.relative_to(ROOT)
        NotebookClient(notebook, timeout=400, resources={"metadata": {"path": folder}}).execute()


def test_each_lesson_leads_to_the_next():
    lessons = [
        path for folder in ("course", "beyond", "acoustics") for path in sorted(ROOT.glob(f"nbs/{folder}/*.ipynb"))
    ]
    for lesson, following in itertools.pairwise(lessons):
        link = re.search(r"Next: \[.*?]\((.*?)\)", nbformat.read(lesson, 4).cells[-1].source)
        assert link and (lesson.parent / link[1]).resolve() == following.resolve(), lesson.name


def test_exports_are_current(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    for name in ("settings.ini", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    subprocess.run([Path(sys.executable).with_name("nbdev_export")], cwd=tmp_path, check=True)
    fresh, committed = (
        {file.relative_to(root): file.read_text() for file in root.glob("echodiffusion/**/*.py")}
        for root in (tmp_path, ROOT)
    )
    assert [name for name in fresh | committed if fresh.get(name) != committed.get(name)] == [], "run `make export`"


@pytest.mark.parametrize("address", ["", "file:///somewhere"])
@pytest.mark.parametrize("host", ["google.colab._shell.Shell", "ZMQInteractiveShell"])
def test_the_set_up_cell_acts_only_on_colab(host, address):
    chapters = [nbformat.read(path, 4) for path in ROOT.glob("nbs/*/*.ipynb") if path.parent.name != "guides"]
    [source] = {next(cell.source for cell in chapter.cells if "google.colab" in cell.source) for chapter in chapters}
    configured = re.search(r"git_url *= *(.*)", (ROOT / "settings.ini").read_text())[1]
    assert f'git_url = "{configured}"' in source, "run `make export`"
    shell = MagicMock(__str__=lambda _: host)
    exec(source.replace(f'git_url = "{configured}"', f'git_url = "{address}"'), {"get_ipython": lambda: shell})
    calls = [" ".join(" ".join(call.args).split()[:2]) for call in shell.method_calls]
    assert calls == (
        ["test -d"] * bool(address) + ["cd /content/echodiffusion/nbs/course", "pip list", "pip install"]
    ) * ("colab" in host)


def imports(module):
    "What one of our modules imports, inside its functions too."
    package = module.rpartition(".")[0]
    for node in ast.walk(ast.parse((ROOT / f"{module.replace('.', '/')}.py").read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            yield from (source, *(f"{source}.{alias.name}" for alias in node.names))


@pytest.mark.parametrize(
    ("layer", "forbidden"),
    [
        ("sim", "torch echodiffusion.tools"),
        ("data", "torch echodiffusion.sim echodiffusion.tools"),
        ("runtime", "echodiffusion.models echodiffusion.data echodiffusion.sim echodiffusion.training"),
        ("models", "echodiffusion.sim echodiffusion.data echodiffusion.training echodiffusion.pipeline"),
        ("pipeline", "echodiffusion.sim echodiffusion.training echodiffusion.tools"),
        ("training", "echodiffusion.sim echodiffusion.tools echodiffusion.reproduce"),
    ],
)
def test_the_layers_hold(layer, forbidden):
    ours = {".".join(file.relative_to(ROOT).with_suffix("").parts) for file in ROOT.glob("echodiffusion/**/*.py")}
    reached = [module for module in ours if module.split(".")[1] == layer]
    assert reached
    for module in reached:  # the list grows, so an import by way of another module counts
        for name in imports(module):
            assert not f"{name}.".startswith(tuple(f"{word}." for word in forbidden.split())), (module, name)
            if name in ours and name not in reached:
                reached.append(name)


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        (
            "e.EchoDepthPipeline.from_pretrained()('data/example.wav')",
            "numba diffusers transformers accelerate echodiffusion.data.store",
        ),
        ("e.train", "pandas"),
        ("e.simulate_dataset, e.load_dataset", "torch"),
        ("import echodiffusion.cli", "numpy"),
    ],
)
def test_nobody_pays_for_imports_that_they_do_not_use(code, absent):
    script = f"import sys, echodiffusion as e; {code}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert "echodiffusion" in loaded and not set(absent.split()) & set(loaded)


def test_importing_and_loading_leave_the_process_alone():
    script = """
import atexit, transformers, accelerate, diffusers
hooks, register, said = [], atexit.register, transformers.logging
atexit.register = lambda function, *a, **k: hooks.append(function.__module__) or register(function, *a, **k)
before = said.get_verbosity(), said.is_progress_bar_enabled()
from echodiffusion import EchoDepthPipeline, evaluate, train
EchoDepthPipeline.from_preset("paper-small")("data/example.wav")
assert (said.get_verbosity(), said.is_progress_bar_enabled()) == before
assert not [hook for hook in hooks if "echodiffusion" in str(hook)]
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
