"""Clients of the game's socket, and a server for them to visit."""

import asyncio
import json

import aiohttp
from serving import unpacked

import incantation_jax
from incantation_jax.server import hosting, playing
from incantation_jax.server.hall import Hall


def visit_server(model, games, visit, site=None, players=4, settings=None):
    """Runs a coroutine function with a client of a new server, and that server's players."""

    async def visited(site):
        loaded = incantation_jax.load(model, settings=settings)
        app = playing.application(Hall(loaded, ["--model", str(model)], games, players), site)
        jar = aiohttp.CookieJar(unsafe=True)
        async with (
            asyncio.timeout(120),
            hosting.listening(app, site) as address,
            aiohttp.ClientSession(address.origin(), cookie_jar=jar) as client,
        ):
            return await visit(client, app[playing.PLAYERS])

    return asyncio.run(visited(site or hosting.Site()))


class Player:
    @classmethod
    async def join(cls, client, entities=("Player", "Ogre"), key="a" * 32, **start):
        """Without `entities` it starts no game."""
        self = cls()
        self.socket, self.frames = await client.ws_connect("/socket"), {}
        self.path = f"/players/{(await self.next('hello'))['name']}"
        await self.say("join", key=key)
        self.kept = (await self.next("kept"))["games"]
        if entities:
            self.game = await self.ask("start", entities=entities, seed=3, **start)
        return self

    async def say(self, kind, **fields):
        await self.socket.send_json({"type": kind, **fields})

    async def ask(self, kind, **fields):
        await self.say(kind, **fields)
        return await self.next("game", "refused")

    async def next(self, *kinds):
        while True:
            if not (data := (await self.socket.receive()).data):
                assert not self.socket.closed
                continue
            if isinstance(data, bytes):
                about, frames = unpacked(data)
                self.frames[about["step"]] = frames
                await self.say("seen")
            message = json.loads(data) if isinstance(data, str) else about | {"type": "picture"}
            if message["type"] in kinds:
                return message

    async def until_doing(self, entity, phrase):
        await self.say("order", entity=entity, phrase=phrase)
        while dict((picture := await self.next("picture"))["prompt"]).get(entity) != phrase:
            pass
        return picture
