"""Servers and browsers for tests, all on loopback."""

import asyncio
import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from incantation_jax.server import hosting

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on the PATH")


@contextlib.contextmanager
def served(verb, *args, port=0, cwd=None, env=None, ending=0):
    """The address that the command prints, and its process."""
    line = [sys.executable, "-m", f"incantation_jax.{verb}", *map(str, args), "--port", str(port)]
    options = dict(stdout=subprocess.PIPE, text=True, cwd=cwd, env=env or os.environ)
    with subprocess.Popen(line, **options) as process:
        try:
            yield process.stdout.readline().split()[1], process
        finally:
            process.terminate()
            process.communicate()
    assert process.returncode == ending


@contextlib.contextmanager
def served_here(app):
    """The address of a server in a thread of this process, whose code a test can patch."""
    loop, stack = asyncio.new_event_loop(), contextlib.AsyncExitStack()
    (thread := threading.Thread(target=loop.run_forever)).start()
    opening = stack.enter_async_context(hosting.listening(app, hosting.Site()))
    try:
        yield str(asyncio.run_coroutine_threadsafe(opening, loop).result())
    finally:
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextlib.contextmanager
def browser_page(strict=True):
    faults = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])
        page = browser.new_context().new_page()
        page.on("pageerror", lambda error: faults.append(error))
        yield page
        browser.close()
    assert not (strict and faults)


def unpacked(data):
    """A picture message's description and frames, for a world of the arena's size."""
    about, _, picture = data.partition(b"\n")
    return json.loads(about), np.asarray(Image.open(io.BytesIO(picture))).reshape(-1, 48, 96, 3)


def png(size):
    pixels = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def win(page):
    """Beats the built-in opponent with one order that stands, so a slow browser plays as well."""
    box, ending = page.get_by_label("What does Player do?"), page.locator("#ending strong")
    for _ in range(8):
        box.fill("Horizontal slash while approaching")
        box.press("Enter")
        ending.wait_for(timeout=120_000)
        if ending.text_content() == "Player wins":
            return
        page.locator("#rematch").click()
        ending.wait_for(state="hidden")
    pytest.fail("The opponent won every fight.")
