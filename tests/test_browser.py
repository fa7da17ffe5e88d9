"""The site and the widgets, in a real browser."""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import time
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
from helpers import copy_project, simulated, write
from playwright.sync_api import expect, sync_playwright

from echodiffusion.training.checkpoints import read_run

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the path")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page()
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
        yield page
        browser.close()


CLIPPED = """[...document.querySelectorAll('main pre, main div.sourceCode, main math[display=block]')]
    .filter(e => e.scrollWidth > e.clientWidth + 2 || (e.tagName == 'math' && e.scrollHeight > e.clientHeight + 2))
    .map(e => e.textContent.slice(0, 60))"""


def test_the_site_builds_with_no_broken_link_and_fits_a_laptop_and_a_phone(page):
    subprocess.run(["make", "docs"], cwd=ROOT, check=True)
    pages = [*ROOT.glob("_docs/*.html"), *ROOT.glob("_docs/*/*.html")]
    assert len(pages) == len([*ROOT.glob("nbs/*.ipynb"), *ROOT.glob("nbs/*/*.ipynb")])
    for file in pages:
        page.set_viewport_size({"width": 390, "height": 800})
        page.goto(file.as_uri())
        for link in page.evaluate("[...document.querySelectorAll('a[href], img')].map(e => e.href || e.src)"):
            if link.startswith("file:"):
                path, _, anchor = unquote(link[7:]).partition("#")
                assert Path(path).exists() and (not anchor or f'id="{anchor}"' in Path(path).read_text()), (file, link)
        assert page.evaluate("document.documentElement.scrollWidth") <= 400, file.name
        page.set_viewport_size({"width": 1280, "height": 800})
        page.evaluate("document.querySelectorAll('details').forEach(e => e.open = true)")
        assert page.evaluate(CLIPPED) == [], file.name
    page.goto((ROOT / "_docs/index.html").as_uri())
    assert page.locator(".nav-page-next a").get_attribute("href").endswith("course/tour.html")
    page.goto((ROOT / "_docs/guides/hardware.html").as_uri() + "#predict")
    page.wait_for_timeout(500)
    navbar = page.locator(".navbar").bounding_box()
    assert page.locator("#predict h2").bounding_box()["y"] >= navbar["y"] + navbar["height"]


@pytest.fixture
def lab(page, tmp_path):
    "Opens a notebook of a copy of the project in JupyterLab, and runs all of its cells."
    copy_project(tmp_path)
    token = secrets.token_hex()
    home = {
        name: str(tmp_path / name)
        for name in ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTERLAB_WORKSPACES_DIR")
    }
    options = f"{tmp_path} --no-browser --allow-root --ip=127.0.0.1 --IdentityProvider.token={token}"
    options += " --expose-app-in-browser --LabApp.news_url=None --LabApp.extension_manager=readonly"
    options += " --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"
    server = subprocess.Popen(["make", "lab", f"LAB={options}"], cwd=ROOT, env=os.environ | home, process_group=0)

    def run(notebook):
        while not (started := [file for file in tmp_path.glob("*/jpserver-*.json") if file.stat().st_size]):
            assert server.poll() is None
            time.sleep(0.2)
        page.set_viewport_size({"width": 1200, "height": 12_000})  # JupyterLab draws only the cells in view
        page.goto(f"{json.loads(started[0].read_text())['url']}?token={token}")
        page.get_by_role("heading", name="1. A tour").wait_for(timeout=90_000)  # where `make lab` opens
        command(page, "docmanager:open", path=f"nbs/{notebook}.ipynb")
        page.locator(f".jp-mod-current[title*='{Path(notebook).name}']").wait_for()
        page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.ready")
        command(page, "notebook:clear-all-cell-outputs")
        command(page, "notebook:run-all-cells")

    yield run
    os.killpg(server.pid, signal.SIGTERM)
    server.wait()


def command(page, name, **arguments):
    page.evaluate("([name, values]) => { window.jupyterapp.commands.execute(name, values) }", [name, arguments])


def test_the_explorers_follow_their_controls_and_take_a_large_upload(page, lab, tmp_path):
    lab("beyond/07_explorer")
    picture = page.locator("img.widget-image").first
    picture.wait_for(timeout=120_000)
    expect(picture).to_have_attribute("src", re.compile("blob:"))
    pixels = picture.screenshot()
    before = picture.get_attribute("src")
    page.locator(".widget-slider", has_text="heading").locator(".noUi-handle").press("PageUp")
    expect(picture).not_to_have_attribute("src", before, timeout=60_000)
    assert picture.screenshot() != pixels

    box = page.locator(".widget-vbox", has=page.locator("input[type=file]"))
    chirps = [np.pad(simulated(0)[0], ((0, 0), (0, 800_000))) for _ in range(4)]
    chirps[3][:, 400:2000] += 3 * chirps[3][:, 400:2000].std() * np.random.default_rng(0).normal(size=(2, 1600))
    large = write(tmp_path / "<i>large.wav", np.concatenate(chirps, 1))
    assert large.stat().st_size > 12e6
    box.locator("input[type=file]").set_input_files(large, timeout=60_000)
    expect(box).to_contain_text(re.compile("<i>large.wav.*strongest reflections.*the rig moved"), timeout=60_000)
    expect(box.locator("img")).to_be_visible()
    box.locator("input[type=file]").set_input_files(write(tmp_path / "mono.wav", simulated(0)[0][0]))
    expect(box).to_contain_text(re.compile("mono.wav.*it is mono"), timeout=60_000)
    expect(box.locator("img")).to_be_hidden()


def test_the_training_cell_goes_on_from_where_it_was_stopped(page, lab, tmp_path):
    lab("course/11_training")
    cell = page.locator(".jp-CodeCell", has_text="run = train(")
    cell.locator(".jp-OutputArea img").wait_for(timeout=400_000)  # the live curve: it has trained for two epochs
    command(page, "notebook:interrupt-kernel")
    expect(cell).to_contain_text("stopped and saved", timeout=60_000)
    step = read_run(tmp_path / "runs/lesson/paper-small")[0].step
    cell.locator(".cm-content").first.press("Control+Enter")
    expect(cell).to_contain_text(f"Going on from step {step}:", timeout=60_000)
    cell.locator(".jp-OutputArea img").wait_for(timeout=120_000)
    command(page, "notebook:interrupt-kernel")
    expect(cell).to_contain_text("stopped and saved", timeout=60_000)
    run = read_run(tmp_path / "runs/lesson/paper-small")[0]
    assert 0 < step < run.step and [row["epoch"] for row in run.history] == list(range(1, len(run.history) + 1))
