import base64
import contextlib
import http.server
import io
import json
import shutil
import threading
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from serving import browser_page, needs_chromium, served

from incantation_jax import UserError, rate
from incantation_jax.evaluation import ratings, trials, vision_judge
from incantation_jax.evaluation.clip_store import ClipStore

TARGETS = {"Ogre": "<i>Jump", "Imp": "Roll"}


@pytest.fixture
def folder(tmp_path):
    """Four matched trials. The model's clips are bright, and the baseline's dark."""
    store, made = (
        ClipStore(tmp_path, {"Ogre": np.zeros((7, 5, 3), np.uint8)}),
        [trials.Trial(TARGETS, TARGETS, (), None)] * 4,
    )
    for variant, grey in (("model", 200), ("baseline", 40)):
        keep = store.for_trials("transfer", variant, made, [True] * 4, rated=True)
        for index in range(4):
            keep(index, np.full((12, 16, 32, 3), grey, np.uint8))
    store.close()
    return tmp_path


def begin(page, address, rater):
    page.goto(address)
    expect(page.get_by_label("Your name")).to_be_focused()
    page.keyboard.insert_text(rater)
    page.keyboard.press("Enter")


@needs_chromium
def test_a_rater_is_blind_works_by_keyboard_and_loses_no_answer(folder):
    brightness = """() => {
        const context = new OffscreenCanvas(1, 1).getContext("2d");
        context.drawImage(document.querySelector("video"), 0, 0, 1, 1);
        return context.getImageData(0, 0, 1, 1).data[0];
    }"""
    traffic = []
    with served("rate", folder) as (address, _), browser_page() as page:
        page.on("response", lambda response: traffic.append(response))
        for done in range(8):
            if done == 0:
                begin(page, address, "first")
            elif done == 3:
                expect(page.locator("#progress")).to_have_text("3 of 8 rated")
                page.reload()
            expect(page.locator("#rater")).to_contain_text(f"first: {done} of 8 rated")
            assert len(ratings.answers_of(folder, "first")) == done
            expect(page.locator("h2").first).to_have_text("Ogre: <i>Jump")
            expect(page.locator("video")).to_have_js_property("readyState", 4)
            expect(page.get_by_role("button", name="2 full").first).to_be_enabled()
            seen = page.content() + "".join(f"{each.url}{each.headers}" for each in traffic)
            seen += page.request.get(f"{address}clips?rater=first").text()
            assert not any(word in seen for word in ("model", "baseline", "transfer"))
            page.keyboard.type("21" if page.evaluate(brightness) > 128 else "20")
        expect(page.locator("#done")).to_be_visible()
    scores = json.loads((folder / "rated.json").read_text())["conditions"]["transfer"]
    assert (scores["model"]["accuracy"], scores["baseline"]["accuracy"]) == (1, 0)
    assert (scores["mcnemar"]["won"], scores["mcnemar"]["z"]) == (4, 2)


@needs_chromium
def test_a_rater_sees_who_is_who_cannot_score_a_broken_clip_and_keeps_earlier_scores(folder):
    rater = "\u0915\u093f\u0930\u0923"  # Hindi, whose second character is a combining mark.
    first, second, *_ = ratings.in_order_for(rater, ratings.read_items(folder))
    (folder / second.file).write_bytes(b"not a video")
    Image.new("RGB", (9, 4)).save(folder / "imp.jpg")
    with (
        served("rate", folder, "--picture", f"Imp={folder / 'imp.jpg'}") as (address, _),
        browser_page() as page,
    ):
        full = page.get_by_role("button", name="2 full").first
        pressed = page.locator("[aria-pressed=true]")

        def wait_for(rated):
            expect(page.locator("#progress")).to_have_text(f"{rated} of 8 rated")

        begin(page, address, rater)
        expect(full).to_be_enabled()
        expect(page.get_by_alt_text("Ogre")).to_have_js_property("naturalWidth", 5)
        expect(page.get_by_alt_text("Imp")).to_have_js_property("naturalWidth", 9)
        expect(page.locator("fieldset").first).to_contain_text("begins as the clip does")
        page.keyboard.type("21")
        wait_for(1)
        expect(page.locator("#broken")).to_be_visible()
        page.keyboard.type("22")
        expect(full).to_be_disabled()
        page.keyboard.press("Backspace")
        expect(full).to_be_enabled()
        page.keyboard.type("00")
        expect(pressed).to_have_text(["2 full", "1 partial"])
        assert ratings.answers_of(folder, rater) == {first.file: {"Ogre": 2, "Imp": 1}}
        page.keyboard.type("c01")
        page.get_by_role("button", name="Skip it").click()
        expect(full).to_be_enabled()
        assert ratings.answers_of(folder, rater) == {first.file: {"Ogre": 0, "Imp": 1}}
        page.get_by_role("button", name="Another rater").click()
        expect(page.get_by_label("Your name")).to_be_visible()


@needs_chromium
def test_a_page_left_open_cannot_score_the_clips_of_another_directory(folder, tmp_path_factory):
    other = shutil.copytree(folder, tmp_path_factory.mktemp("other") / "evaluation")
    with browser_page(strict=False) as page:
        with served("rate", folder) as (address, _):
            begin(page, address, "first")
            expect(page.get_by_role("button", name="2 full").first).to_be_enabled()
        with served("rate", other, port=urlsplit(address).port):
            page.keyboard.type("21")
            expect(page.locator("#notice")).to_contain_text("Reload this page")
    assert not ratings.answers_of(other, "first")


def test_stopping_the_server_gives_away_no_score(folder, monkeypatch, capsys):
    for item in ratings.read_items(folder):
        ratings.record(folder, "Zo\u00eb", item, {"Ogre": 2, "Imp": 2})
    assert len(ratings.answers_of(folder, "ZOE\u0308")) == 8
    monkeypatch.setattr(rate.hosting, "serve", lambda *_: None)
    for flags, is_shown in (([], False), (["--results"], True)):
        rate.main([str(folder), *flags])
        assert ("100.0% (4/4" in capsys.readouterr().out) == is_shown


def test_a_trajectory_says_when_each_order_begins(tmp_path):
    store, script = ClipStore(tmp_path), {"Imp": ["Roll", "Roll", "", "Jump"], "Ogre": [""] * 4}
    store.for_scripts("trajectory", "model", [script])(0, np.zeros((16, 16, 32, 3), np.uint8))
    store.close()
    (item,) = ratings.read_items(tmp_path)
    assert item.orders == {"Imp": [(0, "Roll"), (0.5, ""), (0.75, "Jump")]}


def test_a_clip_passes_by_the_median_of_three_and_each_rater_has_an_order(folder):
    items = ratings.read_items(folder)
    assert items != ratings.in_order_for("a", items) != ratings.in_order_for("b", items)
    for item, scores in zip(items, [(0, 1, 2), (0, 0, 2)], strict=False):
        for rater, score in zip("abc", scores, strict=True):
            ratings.record(folder, rater, item, {"Ogre": score, "Imp": 2})
    results = ratings.summarise(folder)
    assert results["conditions"]["transfer"]["model"]["accuracy"] == 0.5
    assert (results["unrated_clips"], results["within_one_agreement"]) == (6, 9 / 12)
    for rater, scores in [("../a", {"Ogre": 1, "Imp": 1}), ("a", {"Ogre": 3, "Imp": 1})]:
        with pytest.raises(UserError):
            ratings.record(folder, rater, items[0], scores)


def reply(content, **more):
    message = {"role": "assistant", "content": content, **more}
    return 200, json.dumps({"choices": [{"index": 0, "message": message}]})


@contextlib.contextmanager
def endpoint(mishaps):
    """A model that prefers the brighter video, once it has given each of `mishaps`."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            urls = [
                p["image_url"]["url"] for p in body["messages"][0]["content"] if "text" not in p
            ]
            first = Image.open(io.BytesIO(base64.b64decode(urls[0].partition(",")[2])))
            bright = bool(np.mean(first) > 128)
            requests.append((len(urls), bright, self.headers["Authorization"]))
            verdict = {"a": 3 * bright, "b": 3 - 3 * bright, "better": "BA"[bright]}
            sound = reply(f"```json\n{json.dumps(verdict)}\n```")
            status, text = (mishaps.pop(0) if mishaps else None) or sound
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(text.encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", requests
        server.shutdown()


def test_the_judge_outlasts_rate_limits_and_counts_no_bad_reply(folder, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-another-host")
    mishaps = [(429, "{}"), (429, "{}"), reply('{"a": 7, "b": 0, "better": "A"}'), None]
    mishaps += [reply(None, refusal="I cannot help with that."), (200, "<html>"), (200, "{}")]
    with endpoint(mishaps) as (url, requests):
        judge = vision_judge.VisionJudge(url, "eyes")
        tally = vision_judge.judge_folder(folder, judge)["transfer"]
        assert (tally["judged"], tally["unanswered"], tally["mcnemar"]["won"]) == (3, 1, 3)
        assert tally["mean_score"] == {"model": 3, "baseline": 0}
        assert set(requests) == {(20, True, "Bearer none"), (20, False, "Bearer none")}
        requests.clear()
        assert vision_judge.judge_folder(folder, judge)["transfer"]["judged"] == 4
        assert len(requests) == 1


def test_a_refused_key_is_reported_and_earlier_verdicts_are_kept(folder):
    with (
        endpoint([None, (401, '{"error": {"message": "Wrong key."}}')]) as (url, _),
        pytest.raises(UserError, match="Wrong key"),
    ):
        rate.main([str(folder), "--endpoint", url, "--judge", "eyes"])
    assert len(json.loads((folder / "verdicts.json").read_text())["judges"]["eyes"]) == 1
