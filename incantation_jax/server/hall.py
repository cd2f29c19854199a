"""What the players of one model share, in a server or in a notebook, and who holds which game."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from incantation_jax.core.errors import UserError
from incantation_jax.server import pictures
from incantation_jax.server.game import Game, Scene
from incantation_jax.server.shelf import NO_SUCH_GAME, Shelf, Snapshot
from incantation_jax.server.stepper import Stepper
from incantation_jax.server.workers import Workers, on
from incantation_jax.streaming.world_model import WorldModel
from incantation_jax.weights import build

Yield = Callable[[], Awaitable[None]]
"""Makes a game's holder put it away, and waits until it has."""

_HIT_POINTS = 5
_log = logging.getLogger(__name__)


def _hit_points(model: WorldModel, asked: int | None) -> int | None:
    if asked is None:
        actions = {action for own in model.cast.vocabulary.values() for action in own}
        return _HIT_POINTS if model.observer and model.config.state.fallen in actions else None
    model.full_health(asked or None, [model.cast.leads])
    return asked or None


class Hall:
    def __init__(
        self,
        model: WorldModel,
        model_flags: Sequence[str],
        folder: Path,
        players: int,
        hit_points: int | None = None,
    ) -> None:
        """`model_flags` open this model in a command. Zero `hit_points` turns them off."""
        self.model, self.model_flags, self.most_players = model, model_flags, players
        self.hit_points = _hit_points(model, hit_points)
        self.shelf, self.workers = Shelf(folder, model), Workers.for_players(players)
        self.stepper = Stepper(model, self.workers.steps, self.workers.compiler)
        self.holders: dict[str, Yield] = {}
        self.shelf.prune()
        session = model.start(hit_points=self.hit_points)  # Compiles, so that no player waits.
        session.step()
        session.fork()
        cast, (height, width) = model.cast, build.frame_size(model.config)
        self.about: dict[str, Any] = dict(
            height=height,
            width=width,
            vocabulary=cast.vocabulary,
            leads=cast.leads,
            neutral=cast.neutral,
            fallen=model.config.state.fallen,
            hit_points=self.hit_points,
            offered=pictures.offered(model),
        )

    async def _on_shelf(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return await on(self.workers.shelf, function, *args)
        except OSError as error:
            _log.warning("A game could not be kept: %s", error)
            raise UserError(f"The server cannot keep games: {error}.") from None

    async def entries(self, key: str) -> list[dict[str, Any]]:
        entries = await self._on_shelf(self.shelf.entries, key)
        return [vars(each) | {"is_open": each.name in self.holders} for each in entries]

    async def begin(self, key: str, scene: Scene, opponents: frozenset[str], holder: Yield) -> Game:
        game: Game = await self._on_shelf(self.shelf.begin, key, scene, opponents)
        self.holders[game.name] = holder
        return game

    async def take_up(self, key: str, name: str, holder: Yield) -> Game:
        """Its owner takes it from any other tab, which may be one that fell asleep.

        The caller must hold no game, or two could wait for each other.
        """
        if not any(each["name"] == name for each in await self.entries(key)):
            raise UserError(NO_SUCH_GAME)
        while name in self.holders:
            await self.holders[name]()
        self.holders[name] = holder
        try:
            game: Game = await self._on_shelf(self.shelf.take_up, key, name)
        except BaseException:
            del self.holders[name]
            raise
        return game

    async def snapshot(self, key: str, game: Game) -> Snapshot:
        """Runs on the thread of the steps, so that one which is under way ends first."""
        snapshot: Snapshot = await on(self.workers.steps, self.shelf.snapshot, key, game)
        return snapshot

    async def write(self, snapshot: Snapshot) -> None:
        await self._on_shelf(self.shelf.write, snapshot)

    async def put_away(self, key: str, game: Game) -> None:
        try:
            await self._on_shelf(self.shelf.put_away, await self.snapshot(key, game))
        finally:
            del self.holders[game.name]
