"""One page's connection: it paces a game at 16 frames a second, and obeys the player."""

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any, BinaryIO, NamedTuple, Protocol

from incantation_jax.core.errors import UserError
from incantation_jax.media.timeline import Frame, tidy
from incantation_jax.server import exports, messages, pictures
from incantation_jax.server.game import Game, Scene
from incantation_jax.server.hall import Hall
from incantation_jax.server.opponent import Opponent
from incantation_jax.server.orders import Orders
from incantation_jax.server.shelf import Snapshot
from incantation_jax.server.stepper import next_beat
from incantation_jax.server.workers import on
from incantation_jax.streaming import scripted

PATIENCE = 20.0  # Seconds for which a client may leave a picture unanswered.
SAVE_EVERY = 10.0  # Seconds, or more where that would take over a fiftieth of the time.
_UNSEEN = 2.0  # Seconds for which a game goes on while its pictures are unanswered.
_IN_FLIGHT = 2  # Unanswered pictures. Those made meanwhile are dropped, and never queued.
_WAITING_COMMANDS = 8


class Channel(Protocol):
    """Carries messages to a page and from it: a WebSocket, or a notebook's widget."""

    def received(self) -> AsyncIterator[str | bytes]: ...

    async def send(self, data: str | bytes) -> None: ...


class _Playing(NamedTuple):
    game: Game
    orders: Orders
    opponent: Opponent
    reading: asyncio.Task[None]


class Connection:
    def __init__(self, hall: Hall, channel: Channel) -> None:
        self.name = secrets.token_urlsafe(16)
        self.was_replaced = False  # Whether another tab has taken its game.
        self._key = secrets.token_hex(16)  # Until the browser gives its own.
        self._hall, self._channel = hall, channel
        self._playing: _Playing | None = None
        self._upload: Frame | None = None
        self._commands = asyncio.Queue[messages.Message](_WAITING_COMMANDS)
        self._leaving, self._left = asyncio.Event(), asyncio.Event()
        self._saving: asyncio.Task[None] | None = None
        self._unanswered: list[float] = []
        self._unopened = set[str]()  # Games that it could not take up, and no longer offers.
        self._dropped, self._is_filming, self._has_changed = 0, False, False

    @property
    def game(self) -> Game:
        return self._current().game

    def _current(self) -> _Playing:
        if self._playing is None:
            raise UserError("Start a game first.")
        return self._playing

    async def run(self) -> None:
        """Plays until the client leaves or stalls, and then puts its game away."""
        listening = asyncio.create_task(self._listen())
        listening.add_done_callback(lambda _: self._leaving.set())
        try:
            with contextlib.suppress(ConnectionError, TimeoutError):
                await self._say("hello", name=self.name, **self._hall.about)
                await self._play()
                if listening.done():
                    listening.result()
        finally:
            listening.cancel()
            with contextlib.suppress(UserError):  # It has been logged, and nobody is left to tell.
                await self._put_away()
            self._left.set()

    async def leave(self) -> None:
        self._leaving.set()
        await self._left.wait()

    async def _yield(self) -> None:
        self.was_replaced = True
        await self.leave()

    async def _send(self, data: str | bytes) -> None:
        if not self._leaving.is_set():
            await asyncio.wait_for(self._channel.send(data), PATIENCE)

    async def _say(self, kind: str, **fields: Any) -> None:
        await self._send(json.dumps({"type": kind, **fields}))

    @contextlib.asynccontextmanager
    async def _refusing(self) -> Any:
        try:
            yield
        except UserError as error:
            await self._say("refused", reason=str(error))

    async def _listen(self) -> None:
        async for data in self._channel.received():
            async with self._refusing():
                message = messages.read(data)
                if message.type == "seen":
                    del self._unanswered[:1]
                elif isinstance(message, messages.Order):
                    await self._take(message)
                elif self._commands.full():
                    raise UserError("Too many commands at once.")
                else:
                    self._commands.put_nowait(message)

    async def _take(self, order: messages.Order) -> None:
        game, orders, opponent, _ = self._current()
        orders.take(order.entity, tidy(order.phrase))
        opponent.is_awake = True
        if order.entity in game.opponents:  # Whoever gives it an order takes it over.
            game.opponents -= {order.entity}
            await self._describe(game)

    async def _play(self) -> None:
        """Is never cancelled, so that no game is left half taken up or half put away."""
        due = time.monotonic()
        while not self._leaving.is_set() and self._silence() < PATIENCE:
            command = None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(0, due - time.monotonic())):
                    command = await self._commands.get()
            async with self._refusing():
                if command:
                    await self._obey(command)
                    continue
                due = next_beat(due)
                if self._playing:
                    await self._beat(self._playing)

    def _silence(self) -> float:
        return time.monotonic() - self._unanswered[0] if self._unanswered else 0

    async def _beat(self, playing: _Playing) -> None:
        game, began = playing.game, time.perf_counter()
        if not game.paused and game.winners is None and self._silence() < _UNSEEN:
            try:
                await self._hall.stepper.step(game, game.now.orders | playing.opponent.orders())
            except UserError:
                game.paused = True
                await self._describe(game)
                raise
            await self._show(game, 1000 * (time.perf_counter() - began))
            if game.winners is not None:
                await self._describe(game)
            self._has_changed = True
        if self._has_changed and (self._saving is None or self._saving.done()):
            self._has_changed, snapshot = False, await self._hall.snapshot(self._key, game)
            self._saving = asyncio.create_task(self._save_and_rest(snapshot))

    async def _save_and_rest(self, snapshot: Snapshot) -> None:
        began = time.monotonic()
        with contextlib.suppress(ConnectionError, TimeoutError):
            async with self._refusing():
                await self._hall.write(snapshot)
        await asyncio.sleep(max(SAVE_EVERY, 50 * (time.monotonic() - began)))

    async def _show(self, game: Game, milliseconds: float | None = None) -> None:
        """Sends a line of JSON, and the picture after it."""
        if len(self._unanswered) >= _IN_FLIGHT + (milliseconds is None):
            self._dropped += 1
            return
        about = dict(step=game.steps, prompt=game.prompt, ms=milliseconds, dropped=self._dropped)
        about |= dict(points=game.session.hit_points, places=game.places)
        self._unanswered.append(time.monotonic())
        await self._send(json.dumps(about).encode() + b"\n" + game.strip)

    async def _describe(self, game: Game, **more: Any) -> None:
        self._has_changed = True
        await self._say(
            "game",
            name=game.name,
            entities=game.scene.entities,
            seed=game.scene.seed,
            hit_points=game.scene.hit_points,
            paused=game.paused,
            branches=[len(branch.strips) - 1 for branch in game.branches],
            opponents=sorted(game.opponents),
            winners=game.winners,
            files=exports.names(game),
            replay=exports.replay_command(game, self._hall.model_flags),
            **more,
        )

    async def _put_away(self) -> None:
        playing, self._playing = self._playing, None
        if self._saving:
            self._saving.cancel()
        if playing:
            playing.reading.cancel()
            await self._hall.put_away(self._key, playing.game)

    async def _turn_to(self, game: Game) -> None:
        try:
            await self._put_away()
        finally:
            orders = Orders(game, self._say, self._hall.workers.phrases)
            reading = asyncio.create_task(self._read(orders))
            self._playing = _Playing(game, orders, Opponent(game), reading)

    async def _read(self, orders: Orders) -> None:
        with contextlib.suppress(ConnectionError, TimeoutError):
            await orders.read()

    async def _start(self, message: messages.Start) -> None:
        cast, hall = self._hall.model.cast, self._hall
        if message.from_upload and self._upload is None:
            raise UserError("Upload an image first.")
        # As `generate` would set it, so that the downloaded script replays this game.
        entities = scripted.scene_for(cast, {name: [] for name in cast.check(message.entities)})
        image = self._upload if message.from_upload else None
        scene = Scene(entities, message.seed, hall.hit_points, image)
        opponents = frozenset(message.opponents) & set(entities)
        await self._turn_to(await hall.begin(self._key, scene, opponents, self._yield))

    async def _list_games(self) -> None:
        games = [e for e in await self._hall.entries(self._key) if e["name"] not in self._unopened]
        await self._say("kept", games=games, is_playing=self._playing is not None)

    async def _take_up(self, name: str) -> None:
        await self._put_away()
        try:
            await self._turn_to(await self._hall.take_up(self._key, name, self._yield))
        except UserError:
            self._unopened.add(name)
            await self._list_games()
            raise

    async def _obey(self, command: messages.Message) -> None:
        hall, workers = self._hall, self._hall.workers
        if isinstance(command, messages.Join):
            await self._put_away()
            self._key = command.key
            return await self._list_games()
        if isinstance(command, messages.Start):
            await self._start(command)
        elif isinstance(command, messages.TakeUp):
            await self._take_up(command.game)
        game, orders, *_ = self._current()
        if isinstance(command, messages.Rewind):
            await on(workers.chores, game.rewind, command.steps)
        elif isinstance(command, messages.GoTo):
            await on(workers.steps, game.go_to, command.branch)
        elif isinstance(command, messages.Steer):
            hall.model.cast.prompt(game.scene.entities, {command.entity: ""})
            others = game.opponents - {command.entity}
            game.opponents = others | {command.entity} if command.by_opponent else others
            self._current().opponent.is_awake = True
        elif command.type == "branch":
            await on(workers.steps, game.branch)
        elif command.type in ("pause", "resume"):
            game.paused = command.type == "pause"
        if isinstance(command, messages.TakeUp | messages.GoTo):
            standing = game.now.orders
            orders.take_again()
            await self._describe(game, orders=standing)
        else:
            await self._describe(game)
        if not isinstance(command, messages.Plain | messages.Steer):
            await self._show(game)
        if isinstance(command, messages.Start | messages.TakeUp):
            await self._list_games()

    async def upload(self, data: bytes) -> None:
        hall = self._hall
        self._upload = await on(hall.workers.chores, pictures.read_upload, data, hall.model)

    async def download(self, kind: str) -> bytes | BinaryIO:
        """A video comes as an open file, which outlives its name for as long as it is open."""
        game = self.game
        if kind not in exports.names(game):
            raise UserError(f"This game has no {kind}.")
        if kind == "script":
            return exports.script(game, self._hall.model_flags)
        if kind == "image":
            assert game.scene.image is not None
            return pictures.as_png(game.scene.image)
        if self._is_filming:
            raise UserError("A video is already being made.")
        self._is_filming = True
        try:
            with game.reel() as frames:
                video: BinaryIO = await on(self._hall.workers.chores, exports.video, frames)
                return video
        finally:
            self._is_filming = False
