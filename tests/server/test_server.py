import asyncio
import contextlib
import functools
import gc
import io
import json
import shlex
import threading
import weakref

import aiohttp
import numpy as np
import pytest
from players import Player, visit_server
from serving import png
from support import arena_model, read_clip, tiny_config

import incantation_jax
from incantation_jax import generate
from incantation_jax.media import video_output
from incantation_jax.server import (
    connection,
    game,
    hosting,
    messages,
    pictures,
    playing,
    stepper,
)
from incantation_jax.text import conditioner


@pytest.fixture(scope="module")
def folder(encoder, tmp_path_factory):
    arena_model(tiny_config(encoder)).save(folder := tmp_path_factory.mktemp("play") / "model")
    return folder


@pytest.fixture
def serve(folder, tmp_path):
    return functools.partial(visit_server, folder, tmp_path / "games")


def test_the_downloads_replay_a_game_that_was_rewound_and_branched(serve, tmp_path, monkeypatch):
    typed = '=1+1, "<b>"\\'

    async def visit(client, _):
        player = await Player.join(client)
        assert (await client.post(f"{player.path}/upload", data=png((90, 90)))).status == 204
        await player.ask("start", entities=["Ogre", "Imp", "Player"], seed=5, from_upload=True)
        await player.until_doing("Ogre", typed)
        await player.ask("pause")
        (steps,) = (await player.ask("branch"))["branches"]
        await player.ask("resume")
        await player.until_doing("Imp", "Jump")
        await player.ask("pause")
        await player.ask("go_to", branch=0)
        assert (await player.next("picture"))["step"] == steps
        await player.ask("resume")
        await player.until_doing("Player", "Roll")
        await player.ask("pause")
        await player.ask("rewind", steps=1)
        await player.ask("resume")
        await player.until_doing("Player", "Move left")
        names = (await player.ask("pause"))["files"]
        for kind, name in names.items():
            (tmp_path / name).write_bytes(await (await client.get(f"{player.path}/{kind}")).read())
        return player.frames, names

    (shown, names), replayed = serve(visit), []
    script = json.loads((tmp_path / names["script"]).read_text())
    assert script["prompt"]["participants"]["Ogre"]["timeline"][-1]["short_caption"] == typed
    monkeypatch.setattr(video_output, "writer", lambda _: contextlib.nullcontext(replayed.append))
    monkeypatch.chdir(tmp_path)
    generate.main([*shlex.split(script["replay"])[3:], "--scale", "1"])
    assert len(replayed) == len(read_clip(tmp_path / names["video"]))
    np.testing.assert_array_equal(replayed[-4:], shown[len(replayed) // 4])


def test_games_of_any_age_are_stepped_as_one_batch_and_refused_alone(serve, folder, monkeypatch):
    sizes, step_together = [], stepper.step_together

    def counted(sessions, prompts):
        sizes.append(len(sessions) * all(prompts))  # A batch that only compiles has no prompts.
        return step_together(sessions, prompts)

    async def visit(client, players):
        old = await Player.join(client)
        await old.until_doing("Ogre", "Jump")
        while (await old.next("picture"))["step"] < 8:
            pass
        young = await Player.join(client, ["Knight", "Player"])
        while sizes.count(2) < 4:
            await asyncio.gather(old.next("picture"), young.next("picture"))
        records = [each.game.session.prompts for each in players.values()]
        monkeypatch.setattr(game, "MAX_STEPS", len(records[0]))
        refusal, _ = await asyncio.gather(old.next("refused"), young.until_doing("Knight", "Jump"))
        assert "as long as one can be" in refusal["reason"]
        return zip((old, young), records, strict=True)

    monkeypatch.setattr(stepper, "step_together", counted)
    model = incantation_jax.load(folder)
    for player, prompts in serve(visit):
        alone = model.start(3, entities=list(dict(prompts[0])))
        for step, prompt in enumerate(prompts, 1):
            frames = alone.step(dict(prompt)).astype(int)
            assert np.abs(frames - player.frames.get(step, frames)).max() <= 1
        assert len(player.frames) > 4


def test_known_orders_work_while_the_encoder_loads_and_outlast_what_they_replaced(
    serve, monkeypatch
):
    loaded, encode = threading.Event(), conditioner.encode_texts
    slow = lambda *given, **more: loaded.wait(100) and encode(*given, **more)  # noqa: E731
    monkeypatch.setattr(conditioner, "encode_texts", slow)

    async def visit(client, _):
        player = await Player.join(client)
        await player.say("order", entity="Ogre", phrase="Dance")
        await player.next("reading")
        await player.until_doing("Player", "Roll")
        await player.until_doing("Ogre", "Jump")
        loaded.set()
        await player.until_doing("Player", "Sing")
        assert dict((await player.next("picture"))["prompt"]) == {"Player": "Sing", "Ogre": "Jump"}

    serve(visit)


def test_bad_messages_are_refused_and_the_game_goes_on(serve):
    async def visit(client, _):
        player = await Player.join(client)
        for kind, fields, reason in [
            ("order", dict(entity="Dragon", phrase="Fly"), "Known: Player, Ogre, Knight"),
            ("order", dict(entity="Imp", phrase="Fly"), "Imp is not in this scene"),
            ("order", dict(entity="Ogre", phrase="a" * 201), "at most 200 characters"),
            ("order", dict(entity="Ogre", phrase="跳"), "cannot spell"),
            ("start", dict(entities=["Ogre", "Ogre"], seed=0), "each once"),
            ("start", dict(entities=["Ogre"], seed=0, from_upload=True), "Upload an image"),
            ("start", dict(entities=["Ogre", "Imp", "Witch", "Knight"], seed=0), "1 to 3"),
            ("go_to", dict(branch=0), "no branch 1"),
            ("dance", {}, "'dance'"),
        ]:
            assert reason in (await player.ask(kind, **fields))["reason"]
        for data, status, reason in [
            (png((20, 20))[:200], 400, "cut short"),
            (b"text", 400, "not a whole image"),
            (b"x" * (playing.MAX_UPLOAD + 1), 413, "16 MB at most"),
        ]:
            response = await client.post(f"{player.path}/upload", data=io.BytesIO(data))
            assert (response.status, reason in await response.text()) == (status, True)
        await player.until_doing("Ogre", "Jump")
        await player.socket.send_str(" " * (messages.MAX_BYTES + 1))
        async for _ in player.socket:
            pass
        assert player.socket.close_code == aiohttp.WSCloseCode.MESSAGE_TOO_BIG

    serve(visit)


def test_an_image_of_too_many_pixels_is_refused(folder, monkeypatch):
    monkeypatch.setattr(pictures, "MAX_PIXELS", 99)
    with pytest.raises(incantation_jax.UserError, match="more than 99 pixels"):
        pictures.read_upload(png((10, 10)), incantation_jax.load(folder))


def test_the_cache_of_typed_phrases_is_bounded(folder, monkeypatch):
    monkeypatch.setattr(conditioner, "_NEW_TEXTS_KEPT", 2)
    model, prompts = incantation_jax.load(folder), [(("Ogre", phrase),) for phrase in "abc"]
    for prompt in prompts:
        model.cond(prompt)
    assert list(map(model.conditioner.is_ready, prompts)) == [False, True, True]


def test_a_slow_client_loses_frames_and_gets_no_backlog(serve):
    async def visit(client, players):
        slow, quick = await Player.join(client), await Player.join(client)
        while (await quick.next("picture"))["step"] < 20:
            pass
        assert next(iter(players.values())).game.steps < 12  # It waits for its player.
        *first, third = [await slow.next("picture") for _ in range(3)]
        assert [each["step"] for each in first] == [0, 1]
        assert third["dropped"] == third["step"] - 2 > 0

    serve(visit)


def test_a_client_that_stalls_or_vanishes_is_freed_and_makes_room(serve, monkeypatch):
    async def visit(client, players):
        steady = await Player.join(client)
        await steady.until_doing("Ogre", "Jump")
        monkeypatch.setattr(connection, "PATIENCE", 3.0)
        stalled, vanished = await Player.join(client), await Player.join(client)
        games = [weakref.ref(each.game) for each in players.values()]
        refusal = await (await client.ws_connect("/socket")).receive()
        assert "takes 3 players" in refusal.extra
        vanished.socket._response.connection.transport.abort()
        while len(players) > 1:
            await steady.next("picture")
        await steady.until_doing("Ogre", "Roll")
        gc.collect()
        assert [each() is None for each in games] == [False, True, True]
        assert (await client.get(f"{stalled.path}/script")).status == 404
        await Player.join(client)

    serve(visit, players=3)


def routes(player):
    modules = [f"/game/{each.name}" for each in hosting.PAGES.glob("game/*.js")]
    downloads = [f"{player.path}/{kind}" for kind in ("script", "video", "image")]
    pages = ["/", "/socket", "/play.js", "/style.css", *modules, *downloads]
    return [("POST", f"{player.path}/upload"), *(("GET", each) for each in pages)]


def test_other_origins_and_hosts_are_refused(serve):
    async def visit(client, _):
        assert (await client.get("/")).status == 200
        player = await Player.join(client)
        for header in [
            {"Host": "elsewhere.invalid"},
            {"Origin": "http://elsewhere.invalid"},
            {"Origin": "http://127.0.0.1:1"},
            {"Origin": "null"},
        ]:
            for route in routes(player):
                assert (await client.request(*route, headers=header)).status == 403
            with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
                await client.ws_connect("/socket", headers=header)

    serve(visit)


def test_any_other_address_needs_a_token(serve):
    assert (hosting.Site().host, hosting.Site().token) == ("127.0.0.1", "")
    assert all(hosting.Site(host).token for host in ("0.0.0.0", "", "::", "192.0.2.1"))
    site = hosting.Site(names=("proxy.invalid",))

    async def visit(client, _):
        for path in ("/", "/socket", "/?token=wrong", "/?token=é"):
            assert (await client.get(path)).status == 401
        assert (await client.get("/", params={"token": site.token})).status == 200
        player = await Player.join(client)  # By the cookie.
        client.cookie_jar.clear()
        for route in routes(player):
            assert (await client.request(*route)).status == 401

    serve(visit, site)
