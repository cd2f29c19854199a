"""The built-in opponent. It sees only where the observer places everyone, and answers in words."""

import numpy as np

from incantation_jax import worlds
from incantation_jax.server.game import Game

_HOLD = 2  # Steps, which an attack needs to land.


class Opponent:
    """It waits for the player's first order, so that nobody loses while reading the page."""

    def __init__(self, game: Game) -> None:
        self.is_awake = False
        self._game, self._plan = game, dict[str, str]()
        self._cast = cast = game.session.model.cast
        self._world = worlds.load_world(cast.world) if cast.world else None

    def _choose(self, entity: str) -> str:
        game, world = self._game, self._world
        rng = np.random.default_rng([game.scene.seed, game.steps, *entity.encode()])
        if world and worlds.is_fight(world) and len(game.places) == len(game.scene.entities) > 1:
            return world.tactic(entity, game.places, rng)
        return str(rng.choice([*self._cast.vocabulary[entity]] or [""]))

    def orders(self) -> dict[str, str]:
        steered = self._game.opponents
        if self._game.steps % _HOLD == 0 and self.is_awake:
            self._plan = {entity: self._choose(entity) for entity in steered}
        return {entity: self._plan.get(entity, "") for entity in steered}
