"""The notebooks, in a kernel and in JupyterLab."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time

import nbclient
import nbformat
import psutil
import pytest
from playwright.sync_api import expect
from serving import browser_page, needs_chromium, png, win
from small_wan import SMALL, write_checkpoint
from support import ROOT, read_clip, slow

NOTEBOOKS = {path.stem: nbformat.read(path, 4) for path in ROOT.glob("notebooks/*.ipynb")}
expect.set_options(timeout=120_000)


def shown_by(name, folder):
    notebook = nbclient.execute(nbformat.from_dict(NOTEBOOKS[name]), cwd=folder, timeout=900)
    return [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", [])]


@pytest.mark.parametrize("name", ["steer", slow("train"), slow("benchmark")])
def test_the_notebook_runs(name, tmp_path, monkeypatch):
    monkeypatch.setenv("CONFIG", "smoke")
    shown = shown_by(name, tmp_path)
    videos = sum("<video" in each.get("text/html", "") for each in shown)
    plots = sum("image/png" in each for each in shown)
    assert (videos, plots) == {"steer": (6, 0), "train": (1, 1), "benchmark": (0, 1)}[name]


@pytest.mark.slow
def test_clips_lead_to_adapters_and_a_report(tmp_path, monkeypatch):
    settings = SMALL | {"pretrained.source": write_checkpoint(tmp_path / "wan"), "adapters.rank": 2}
    settings |= {
        "codec.stride": 16,
        "codec.wan.residual": True,
        "data.height": 32,
        "data.width": 64,
    }
    settings |= {"context.recent": 1, "context.cap": 2, "self_forcing.frames": 3}
    settings |= {f"{stage}.steps": 1 for stage in ("teacher", "ode_init", "self_forcing")}
    settings |= {
        "sampling.teacher_steps": 2,
        "log.sample_every": 0,
        "self_forcing.scored_frames": 1,
    }
    pairs = [(name, str(value)) for name, value in settings.items()]
    (config := tmp_path / "small.py").write_text(
        "from incantation_jax import load_config\n"
        f"get_config = lambda: load_config('wan1_3b_lora', {pairs})"
    )
    monkeypatch.setenv("CONFIG", str(config))
    video, report = (each["text/html"] for each in shown_by("tune", tmp_path) if each)
    assert "<video" in video and "PSNR" in report
    assert (tmp_path / "runs" / "mine" / "model" / "adapters.safetensors").exists()


@contextlib.contextmanager
def jupyter_lab(folder, **env):
    homes = {
        f"JUPYTER_{kind}_DIR": str(folder / f".{kind}") for kind in ("CONFIG", "DATA", "RUNTIME")
    }
    line = [sys.executable, "-m", "jupyterlab", "--allow-root", "--no-browser", "--ip=127.0.0.1"]
    line += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    line += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with subprocess.Popen(line, cwd=folder, env=os.environ | homes | env) as process:
        try:
            while not (found := [p for p in folder.glob(".RUNTIME/jps*.json") if p.stat().st_size]):
                assert process.poll() is None
                time.sleep(0.1)
            about = json.loads(found[0].read_text())
            yield f"{about['url']}lab/tree/play.ipynb?token={about['token']}", process
        finally:
            process.terminate()


def listening(process):
    (kernel,) = psutil.Process(process.pid).children()
    return {each.laddr for each in kernel.net_connections() if each.status == psutil.CONN_LISTEN}


@needs_chromium
def test_from_the_wheel_a_fight_is_won_in_jupyter_lab(site, tmp_path, optimised):
    shutil.copy(ROOT / "notebooks" / "play.ipynb", tmp_path)
    with (
        jupyter_lab(tmp_path, PYTHONPATH=str(site)) as (address, process),
        browser_page(strict=False) as page,
    ):
        page.set_viewport_size({"width": 1280, "height": 1400})
        page.goto(address)
        expect(page.get_by_text("| Idle")).to_be_visible()
        ports = listening(process)
        page.get_by_role("menuitem", name="Run", exact=True).click()
        page.get_by_text("Run All Cells", exact=True).click()
        expect(page.locator("#bars span")).to_have_text(["Player 5", "Ogre 5"])
        page.locator("#stage canvas").click()
        for key in ("KeyD", "KeyD"):  # JupyterLab's own would delete a cell, and "a" would add one.
            page.keyboard.press(key)
        page.keyboard.down("KeyA")  # A tap's prompt can be gone before the test looks.
        expect(page.locator("#prompt")).to_contain_text("Player performs Move left.")
        page.keyboard.up("KeyA")
        expect(page.locator(".jp-Cell")).to_have_count(len(NOTEBOOKS["play"].cells))
        win(page)
        with page.expect_download() as download:
            page.click("#video")
        assert len(read_clip(download.value.path())) > 32
        picture = {"name": "a.png", "mimeType": "image/png", "buffer": png((90, 90))}
        page.locator("#upload").set_input_files(picture)
        expect(page.locator("#image")).to_be_visible()
        assert listening(process) == ports
