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

import pytest
from playwright.sync_api import expect, sync_playwright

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


def test_the_site_builds_with_no_broken_link_and_fits_a_phone(page):
    subprocess.run(["make", "docs"], cwd=ROOT, check=True)
    pages = [*ROOT.glob("_docs/*.html"), *ROOT.glob("_docs/*/*.html")]
    assert len(pages) == len([*ROOT.glob("nbs/*.ipynb"), *ROOT.glob("nbs/*/*.ipynb")])
    page.set_viewport_size({"width": 390, "height": 800})
    for file in pages:
        page.goto(file.as_uri())
        for link in page.evaluate("[...document.querySelectorAll('a[href], img')].map(e => e.href || e.src)"):
            assert not link.startswith("file:") or Path(unquote(link[7:].split("#")[0])).exists(), (file.name, link)
        assert page.evaluate("document.documentElement.scrollWidth") <= 400, file.name


def test_the_room_explorer_follows_its_controls(page, tmp_path):
    shutil.copytree(ROOT / "data", tmp_path / "data", ignore=lambda _, names: [n for n in names if "example" not in n])
    (tmp_path / "nbs/internals").mkdir(parents=True)
    shutil.copy(ROOT / "nbs/internals/widgets.ipynb", tmp_path / "nbs/internals")
    token = secrets.token_hex()
    home = {
        name: str(tmp_path / name)
        for name in ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTERLAB_WORKSPACES_DIR")
    }
    options = f"{tmp_path} --no-browser --allow-root --ip=127.0.0.1 --IdentityProvider.token={token}"
    options += " --expose-app-in-browser --LabApp.news_url=None --LabApp.extension_manager=readonly"
    options += " --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"
    server = subprocess.Popen(["make", "lab", f"LAB={options}"], cwd=ROOT, env=os.environ | home, process_group=0)
    try:
        while not (started := [file for file in tmp_path.glob("*/jpserver-*.json") if file.stat().st_size]):
            assert server.poll() is None
            time.sleep(0.2)
        page.set_viewport_size({"width": 1200, "height": 12_000})  # JupyterLab draws only the cells in view
        page.goto(f"{json.loads(started[0].read_text())['url']}lab/tree/nbs/internals/widgets.ipynb?token={token}")
        page.get_by_text("| Idle").wait_for(timeout=90_000)
        page.evaluate("window.jupyterapp.commands.execute('notebook:run-all-cells')")
        picture = page.locator("img.widget-image").first
        picture.wait_for(timeout=120_000)
        expect(picture).to_have_attribute("src", re.compile("blob:"))
        pixels = picture.screenshot()
        before = picture.get_attribute("src")
        page.locator(".widget-slider", has_text="heading").locator(".noUi-handle").press("PageUp")
        expect(picture).not_to_have_attribute("src", before, timeout=60_000)
        assert picture.screenshot() != pixels
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait()
