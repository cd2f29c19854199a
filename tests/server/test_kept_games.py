"""Games on disk: who gets them back, in what state, and which are let go."""

import asyncio
import functools
import os
import time

import numpy as np
import pytest
from players import Player, visit_server
from support import arena_model, tiny_config

import incantation_jax
from incantation_jax import UserError
from incantation_jax.server import playing, shelf
from incantation_jax.server.game import Scene
from incantation_jax.server.shelf import Shelf


@pytest.fixture(scope="module")
def folder(encoder, tmp_path_factory):
    arena_model(tiny_config(encoder)).save(folder := tmp_path_factory.mktemp("play") / "model")
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return incantation_jax.load(folder)


@pytest.fixture
def serve(folder, tmp_path):
    return functools.partial(visit_server, folder, tmp_path / "games")


def test_a_game_goes_on_after_a_restart_as_if_there_had_been_none(serve, model):
    async def before(client, _):
        player = await Player.join(client)
        await player.until_doing("Ogre", "Dance")
        (at,) = (await player.ask("branch"))["branches"]
        await player.until_doing("Ogre", "Jump")
        return player.game["name"], at

    async def after(client, players):
        player = await Player.join(client, None)
        assert [each["name"] for each in player.kept] == [name]
        game = await player.ask("take_up", game=name)
        assert (game["branches"], game["orders"]) == ([at], {"Ogre": "Jump"})
        step = (await player.until_doing("Player", "Roll"))["step"]
        (prompts,) = (each.game.session.prompts[:step] for each in players.values())
        frames = player.frames[step]
        assert (await player.ask("go_to", branch=0))["orders"] == {"Ogre": "Dance"}
        await player.until_doing("Ogre", "Dance")
        return prompts, frames

    name, at = serve(before)
    (prompts, frames), unbroken = serve(after), model.start(3)
    np.testing.assert_array_equal([unbroken.step(dict(each)) for each in prompts][-1], frames)


def test_only_its_own_browser_gets_a_game_and_takes_it_from_another_tab(serve, tmp_path):
    async def visit(client, _):
        owner = await Player.join(client)
        name = owner.game["name"]
        for key in ("b" * 32, "a" * 31 + "b"):
            stranger = await Player.join(client, None, key)
            assert stranger.kept == []
            for guess in (name, f"../game-{name}", ""):
                assert "no such game" in (await stranger.ask("take_up", game=guess))["reason"]
            assert (await client.get(f"{stranger.path}/script")).status == 400
            await stranger.socket.close()
        await owner.until_doing("Ogre", "Jump")
        other = await Player.join(client, None)
        assert other.kept[0]["is_open"]
        assert (await other.ask("take_up", game=name))["orders"] == {"Ogre": "Jump"}
        async for _ in owner.socket:
            pass
        assert owner.socket.close_code == playing.REPLACED

    serve(visit)
    assert (tmp_path / "games").stat().st_mode & 0o077 == 0
    assert not any(b"a" * 32 in path.read_bytes() for path in tmp_path.glob("games/*/*"))


def test_two_tabs_that_take_each_others_game_do_not_wait_for_ever(serve):
    async def visit(client, players):
        tabs = [await Player.join(client) for _ in range(2)]
        for tab, other in zip(tabs, tabs[::-1], strict=True):
            await tab.say("take_up", game=other.game["name"])
        await asyncio.gather(*(each.leave() for each in players.values()))
        assert not any(each["is_open"] for each in (await Player.join(client, None)).kept)

    serve(visit)


def put(own, key="a"):
    game = own.begin(key, Scene(("Player", "Ogre"), 0), frozenset())
    own.put_away(own.snapshot(key, game))
    return game.name


@pytest.mark.parametrize("pattern", ["*.session", "*.strips", "frames.bin"])
def test_a_damaged_game_is_refused_by_name_and_no_longer_offered(serve, model, tmp_path, pattern):
    name = put(Shelf(tmp_path / "games", model), "a" * 32)
    (path,) = tmp_path.glob(f"games/*/{pattern}")
    os.truncate(path, 50)

    async def visit(client, _):
        player = await Player.join(client, None)
        await player.say("take_up", game=name)
        assert (await player.next("kept")) == {"type": "kept", "games": [], "is_playing": False}
        assert path.name in (await player.next("refused"))["reason"]

    serve(visit)


def test_a_game_is_offered_only_by_its_own_model_and_to_one_server(folder, model, tmp_path):
    one, two = Shelf(tmp_path, model), Shelf(tmp_path, model)
    game = one.take_up("a", put(one))
    with pytest.raises(UserError, match="open on another server"):
        two.take_up("a", game.name)
    one.put_away(one.snapshot("a", game))
    other = incantation_jax.load(folder, settings={"sampling.student_steps": 1})
    assert (len(two.entries("a")), Shelf(tmp_path, other).entries("a")) == (1, [])


@pytest.mark.parametrize("limit", ["MOST_GAMES", "MOST_OF_ONE", "MOST_DAYS", "MOST_BYTES"])
def test_the_oldest_go_at_each_limit_but_no_open_game_or_other_file(
    model, tmp_path, monkeypatch, limit
):
    own, elsewhere = Shelf(tmp_path, model), Shelf(tmp_path, model)
    names = [put(own) for _ in range(4)]
    held = elsewhere.take_up("a", names[3])
    for days, name in enumerate(names):
        os.utime(tmp_path / f"game-{name}", (time.time() - days * 86_400,) * 2)
    others = [tmp_path / each / "notes.txt" for each in ("game-0123456789ab", "game-night")]
    for path in others:
        path.parent.mkdir()
        path.write_text("Mine.")
        os.utime(path.parent, (0, 0))
    size = sum(path.stat().st_size for path in tmp_path.glob(f"game-{names[0]}/*"))
    monkeypatch.setattr(shelf, limit, {"MOST_BYTES": 2.5 * size}.get(limit, 2))
    own.prune()
    assert {each.name for each in own.entries("a")} == {*names[:2], names[3]}
    assert all(path.exists() for path in others)
    elsewhere.put_away(elsewhere.snapshot("a", held))


def test_a_scene_that_is_refused_leaves_nothing(model, tmp_path):
    with pytest.raises(UserError, match="1 to 3"):
        Shelf(tmp_path, model).begin("a", Scene(tuple(model.cast.vocabulary), 0), frozenset())
    assert not list(tmp_path.iterdir())


def at_the_ogre(frames, entities):
    return {name: name == "Ogre" for name in entities}


def test_the_opponent_waits_and_speaks_and_a_fight_ends_until_it_is_rewound(serve):
    async def visit(client, players):
        player = await Player.join(client, ["Player", "Knight"], opponents=["Knight"])
        told = [dict((await player.next("picture"))["prompt"]).get("Knight") for _ in range(5)]
        assert set(told[1:]) == {"Standing"}
        await player.say("order", entity="Player", phrase="Jump")
        while dict((await player.next("picture"))["prompt"])["Knight"] == "Standing":
            pass
        assert (await player.ask("order", entity="Knight", phrase="Roll"))["opponents"] == []

        assert (await player.ask("start", entities=["Player", "Ogre"], seed=0))["winners"] is None
        assert (await player.next("game"))["winners"] == ["Player"]
        (game,) = (each.game for each in players.values())
        await asyncio.sleep(0.6)
        assert (game.steps, game.session.hit_points) == (13, {"Player": 5, "Ogre": 0})
        assert (await player.ask("rewind", steps=8))["winners"] is None
        assert (await player.next("game"))["winners"] == ["Player"]

    serve(visit, settings={"state.observer": f"{__name__}:at_the_ogre", "state.fallen": "Roll"})
