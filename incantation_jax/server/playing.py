"""The game's routes: a WebSocket for each player, with an upload and downloads beside it."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator

from aiohttp import WSCloseCode, WSMsgType, web

from incantation_jax.server import connection, hosting, messages
from incantation_jax.server.connection import Connection
from incantation_jax.server.hall import Hall

MAX_UPLOAD = 16 * 2**20
PLAYERS = web.AppKey("players", dict[str, Connection])
REPLACED = 4000  # The code with which a socket closes when another tab has taken its game.
_TYPES = {"video": "video/mp4", "script": "application/json", "image": "image/png"}


@dataclasses.dataclass(frozen=True)
class _Socket:
    socket: web.WebSocketResponse

    async def received(self) -> AsyncIterator[str | bytes]:
        async for message in self.socket:
            if message.type not in (WSMsgType.TEXT, WSMsgType.BINARY):
                return
            yield message.data

    async def send(self, data: str | bytes) -> None:
        socket = self.socket
        await (socket.send_str(data) if isinstance(data, str) else socket.send_bytes(data))


async def _pulse(socket: web.WebSocketResponse) -> None:
    """A page cannot see pings, and after a sleep its socket may be dead without having closed."""
    with contextlib.suppress(ConnectionError):
        while True:
            await asyncio.sleep(1)
            await socket.send_str("")


def application(hall: Hall, site: hosting.Site) -> web.Application:
    app = hosting.application(site, "play", MAX_UPLOAD)
    players = app[PLAYERS] = dict[str, Connection]()

    async def put_games_away(_: web.Application) -> None:
        await asyncio.gather(*(player.leave() for player in players.values()))

    async def stop_workers(_: web.Application) -> None:
        hall.workers.stop()

    async def connect(request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(
            timeout=1,
            heartbeat=connection.PATIENCE,
            max_msg_size=messages.MAX_BYTES,
            compress=False,
        )
        await socket.prepare(request)
        if len(players) >= hall.most_players:
            reason = f"This server takes {hall.most_players} players at once."
            await socket.close(code=WSCloseCode.TRY_AGAIN_LATER, message=reason.encode())
            return socket
        player = Connection(hall, _Socket(socket))
        players[player.name] = player
        pulse = asyncio.create_task(_pulse(socket))
        try:
            await player.run()
        finally:
            pulse.cancel()
            del players[player.name]
        code = REPLACED if player.was_replaced else WSCloseCode.GOING_AWAY
        await socket.close(code=code, drain=False)
        return socket

    def player_of(request: web.Request) -> Connection:
        if (player := players.get(request.match_info["name"])) is None:
            raise web.HTTPNotFound(text="That connection has closed.")
        return player

    async def upload(request: web.Request) -> web.Response:
        player = player_of(request)
        try:
            data = await request.read()
        except web.HTTPRequestEntityTooLarge as error:
            error.text = f"An image may be {MAX_UPLOAD // 2**20} MB at most."
            raise
        await player.upload(data)
        return web.Response(status=204)

    async def download(request: web.Request) -> web.Response:
        body = await player_of(request).download(kind := request.match_info["kind"])
        return web.Response(body=body, content_type=_TYPES[kind])

    app.on_shutdown.append(put_games_away)
    app.on_cleanup.append(stop_workers)
    app.add_routes(
        [
            web.get("/socket", connect),
            web.post("/players/{name}/upload", upload),
            web.get("/players/{name}/{kind}", download),
        ]
    )
    return app
