"""The game's page in a browser, with the models in the package."""

import json
import os
import re
import shlex
import signal
import threading

import numpy as np
import pytest
import safetensors.numpy
from playwright.sync_api import expect
from serving import browser_page, needs_chromium, png, served, served_here, unpacked, win
from stand_in_hub import environment, hub
from support import ROOT, arena_model, read_clip, succeed, tiny_config
from yarl import URL

import incantation_jax
from incantation_jax.media import video_output
from incantation_jax.server import exports, hosting, playing
from incantation_jax.server.hall import Hall
from incantation_jax.worlds import load_world

pytestmark = needs_chromium
expect.set_options(timeout=60_000)
ARENA = load_world("arena")


@pytest.fixture(scope="module")
def address():
    with served("play", "--model", "arena") as (address, _):
        yield address


def test_a_typed_action_shows_within_two_latent_frames(address):
    traffic = []

    def listen(socket):
        socket.on("framesent", lambda data: traffic.append(data))
        socket.on("framereceived", lambda data: traffic.append(data))

    with browser_page() as page:
        page.on("websocket", listen)
        page.add_init_script("Math.random = () => 0.5")  # The scene's seed.
        page.goto(address)
        expect(page.locator("#prompt")).to_contain_text("Ogre performs Standing.", timeout=60_000)
        box = page.get_by_label("What does Ogre do?")
        # Paused, so that the count of frames does not depend on how busy this machine is.
        page.click("#pause")
        expect(page.locator("#pause")).to_have_text("Play")
        box.press_sequentially("Tail swipe")
        box.press("Enter")
        page.click("#pause")
        expect(page.locator("#prompt")).to_contain_text("Ogre performs Tail swipe.")
        box.fill("")
        box.press("Enter")
        expect(page.locator("#prompt")).to_contain_text("Ogre performs Standing.")
    sent = next(i for i, data in enumerate(traffic) if isinstance(data, str) and '"order"' in data)
    before, after = (
        [unpacked(data)[1] for data in part if isinstance(data, bytes)]
        for part in (traffic[:sent], traffic[sent:])
    )
    read = ARENA.judge(np.concatenate([before[-1], *after[:2]]), ["Player", "Ogre"])
    assert read["Ogre"][0] == "Standing"
    assert "Tail swipe" in read["Ogre"][1:]
    assert set(read["Player"]) == {"Standing"}


def test_two_share_a_keyboard_and_typed_text_stays_text_on_a_phone(address):
    with browser_page() as page:
        page.set_viewport_size({"width": 360, "height": 740})
        page.goto(address)
        prompt = page.locator("#prompt")
        expect(prompt).to_contain_text("Standing", timeout=60_000)
        page.keyboard.down("KeyA")
        page.keyboard.down("ArrowRight")
        expect(prompt).to_have_text("Player performs Move left. Ogre performs Move right.")
        page.keyboard.up("KeyA")
        expect(prompt).to_have_text("Player performs Standing. Ogre performs Move right.")
        page.keyboard.down("ArrowLeft")
        expect(prompt).to_contain_text("Ogre performs Move left.")
        page.keyboard.up("ArrowLeft")
        expect(prompt).to_contain_text("Ogre performs Move right.")  # That key is still down.
        page.keyboard.up("ArrowRight")
        expect(prompt).to_contain_text("Ogre performs Standing.")
        page.locator("#add").select_option("Knight")
        box, typed = page.get_by_label("What does Knight do?"), "&amp; \"b\" 'c' &gt; x"
        box.fill(typed)
        box.press("Enter")
        expect(prompt).to_contain_text(f"Knight performs {typed}.", timeout=300_000)
        page.keyboard.down("KeyD")
        expect(prompt).to_contain_text("Player performs Move right.")
        expect(box).to_have_value(typed)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        with page.expect_download() as download:
            page.get_by_text("Download script").click()
        script = json.loads(download.value.path().read_text())["prompt"]["participants"]
        assert script["Knight"]["timeline"][-1]["short_caption"] == typed
        for phrase, verdict in (("eat a sandwich", "is far from all"), ("Leap", "nearest to Jump")):
            box.fill(phrase)
            box.press("Enter")
            expect(page.locator("#near")).to_contain_text(verdict, timeout=60_000)
        box.fill("🥪")
        box.press("Enter")
        expect(page.locator("#notice")).to_contain_text("cannot spell")


def tell(page, entity, action):
    page.locator(f"[data-entity={entity}] .actions button[value='{action}']").click()
    expect(page.locator("#prompt")).to_contain_text(f"{entity} performs {action}.")


def test_a_game_outlasts_a_reload_a_sleep_a_restart_and_a_crash(tmp_path):
    flags = "--model", "arena", "--games", tmp_path

    def goes_on(action):
        expect(page.locator("#notice")).to_be_empty()
        expect(page.locator("#replay")).to_have_text(command)
        expect(page.locator("#branches button")).to_have_count(1)
        tell(page, "Player", action)
        expect(page.locator("#prompt")).to_contain_text("Ogre performs Tail swipe.")

    with browser_page() as page:
        with served("play", *flags) as (address, server):
            page.goto(address)
            tell(page, "Ogre", "Tail swipe")
            page.click("#branch")
            expect(page.locator("#branches button")).to_have_count(1)
            command = page.locator("#replay").text_content()
            page.reload()
            goes_on("Jump")
            server.send_signal(signal.SIGSTOP)  # The socket falls silent, and does not close.
            try:
                expect(page.locator("#notice")).to_contain_text("Trying again")
            finally:
                server.send_signal(signal.SIGCONT)
            goes_on("Roll")
        port = URL(address).port
        expect(page.locator("#notice")).to_contain_text("Trying again")
        with served("play", *flags, port=port, ending=-signal.SIGKILL) as (_, server):
            goes_on("Jump")
            server.kill()
        expect(page.locator("#notice")).to_contain_text("Trying again")
        with served("play", *flags, port=port):
            goes_on("Roll")
            page.context.browser.new_page().goto(address)
            other = page.context.browser.contexts[1].pages[0]
            expect(other.locator("#prompt")).to_contain_text("Ogre performs Standing.")
            expect(other.locator("#kept")).to_be_hidden()


def test_a_branch_and_a_game_that_was_left_come_back_with_their_orders(address):
    with browser_page() as page:
        page.goto(address)
        tell(page, "Ogre", "Jump")
        page.click("#branch")
        expect(page.locator("#branches button")).to_have_count(1)
        tell(page, "Ogre", "Tail swipe")
        page.click("#branches button")
        expect(page.locator("#prompt")).to_contain_text("Ogre performs Jump.")
        page.keyboard.down("ArrowLeft")
        expect(page.locator("#prompt")).to_contain_text("Ogre performs Move left.")
        page.keyboard.up("ArrowLeft")
        expect(page.locator("#prompt")).to_contain_text("Ogre performs Jump.")
        page.locator("[data-entity=Ogre] select").select_option("Witch")
        expect(page.locator("#prompt")).to_contain_text("Witch performs Standing.")
        expect(page.locator("#notice")).to_contain_text("Earlier games")
        page.locator("#kept").select_option(index=1)
        expect(page.locator("#prompt")).to_contain_text("Ogre performs Jump.")
        expect(page.locator("#branches button")).to_have_count(1)
        expect(page.locator("#kept")).to_contain_text("Player, Witch")


def test_the_page_offers_pictures_and_its_downloads_replay_elsewhere(address, tmp_path):
    with browser_page() as page:
        page.goto(address)
        page.get_by_text("Start from a picture").click()
        expect(page.locator("#pictures")).to_contain_text("such as a photograph")
        page.get_by_alt_text("of Ogre and Knight").click()
        expect(page.locator("#prompt")).to_contain_text("Knight performs")
        picture = {"name": "a.png", "mimeType": "image/png", "buffer": png((90, 90))}
        page.locator("#upload").set_input_files(picture)
        expect(page.locator("#notice")).to_contain_text("not of the world that the model learnt")
        expect(page.locator("#image")).to_be_visible()
        tell(page, "Ogre", "Jump")
        for kind in ("script", "image"):
            with page.expect_download() as download:
                page.click(f"#{kind}")
            download.value.save_as(tmp_path / download.value.suggested_filename)
        shown = page.locator("#replay").text_content()
    (script,) = tmp_path.glob("*.json")
    assert json.loads(script.read_text())["replay"] == shown
    assert shown.startswith("python -m incantation_jax.generate --model arena ")
    succeed("generate", *shlex.split(shown)[3:], cwd=tmp_path, PYTHONPATH=str(ROOT))
    assert len(read_clip(*tmp_path.glob("replay-*.mp4"))) > 4


def test_a_video_outlasts_its_game(tmp_path, monkeypatch):
    begun, replaced = threading.Event(), threading.Event()

    def write_late(*given):
        begun.set()
        replaced.wait(100)
        video_output.write_video(*given)

    monkeypatch.setattr(exports, "write_video", write_late)
    hall = Hall(incantation_jax.load("arena"), [], tmp_path, 2)
    with served_here(playing.application(hall, hosting.Site())) as address, browser_page() as page:
        page.goto(address)
        tell(page, "Ogre", "Jump")
        with page.expect_download() as download:
            page.click("#video")
            assert begun.wait(100)
            page.click("#restart")
            expect(page.locator("#prompt")).to_contain_text("Ogre performs Standing.")
            replaced.set()
        assert len(read_clip(download.value.path())) > 4


def test_the_encoders_download_shows_its_progress_and_holds_up_no_button(encoder, tmp_path):
    arena_model(tiny_config(encoder)).save(tmp_path / "model")
    tensors = safetensors.numpy.load_file(encoder / "model.safetensors")
    files = {path.name: path.read_bytes() for path in encoder.iterdir()}
    padding = {"decoder.unused": np.zeros(20 * 10**6, np.uint8)}
    files["model.safetensors"] = safetensors.numpy.save(tensors | padding)
    flags = "--model", tmp_path / "model", "--text-encoder", "me/encoder"
    with (
        hub() as server,
        served("play", *flags, env=environment(server, tmp_path / "cache")) as (address, _),
        browser_page() as page,
    ):
        server.repositories["me/encoder"] = {"1" * 40: files}
        server.flowing.clear()
        page.goto(address)
        page.get_by_label("What does Ogre do?").fill("Dance")
        page.keyboard.press("Enter")
        expect(page.locator("#reading")).to_contain_text(re.compile(r"encoder: 1[0-2] of 20 MB"))
        tell(page, "Player", "Jump")
        server.flowing.set()
        expect(page.locator("#prompt")).to_have_text("Player performs Jump. Ogre performs Dance.")
        expect(page.locator("#reading")).to_be_hidden()


def test_from_the_wheel_a_fight_is_won_and_a_rematch_begins(site, tmp_path, optimised):
    env = os.environ | {"PYTHONPATH": str(site)}
    with (
        served("play", "--model", "duel", cwd=tmp_path, env=env) as (address, _),
        browser_page() as page,
    ):
        page.goto(address)
        expect(page.locator("#names span:visible")).to_have_text(["Player", "Ogre"])
        expect(page.locator("#bars span")).to_have_text(["Player 5", "Ogre 5"])
        win(page)
        expect(page.locator("#bars")).to_contain_text("Ogre 0")
        expect(page.locator("#goal")).to_be_hidden()
        expect(page.locator("#prompt")).to_contain_text("Ogre performs Collapse.")
        page.click("#rematch")
        expect(page.locator("#bars span")).to_have_text(["Player 5", "Ogre 5"])
        page.keyboard.down("KeyW")
        page.keyboard.down("KeyA")
        expect(page.locator("#prompt")).to_contain_text("Player performs Jump to the left.")
