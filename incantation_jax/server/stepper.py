"""Steps all the games that are due as one batch."""

import asyncio
import logging
import math
import time
from collections.abc import Sequence
from concurrent.futures import Executor

import jax

from incantation_jax.core.clock import LATENTS_PER_SECOND
from incantation_jax.core.errors import UserError
from incantation_jax.media.timeline import Prompt
from incantation_jax.server.game import Game
from incantation_jax.streaming.session import step_together
from incantation_jax.streaming.world_model import WorldModel

_GATHERING = 0.003  # Seconds for which the first game of a beat waits for the others.
_log = logging.getLogger(__name__)


def next_beat(last: float) -> float:
    """Games keep one time, so that they are due together. A late one joins the current beat."""
    beat = max(
        round(last * LATENTS_PER_SECOND) + 1, math.floor(time.monotonic() * LATENTS_PER_SECOND)
    )
    return beat / LATENTS_PER_SECOND


class Stepper:
    """A batch of a new size is compiled in the background. Until then, smaller ones serve."""

    def __init__(self, model: WorldModel, steps: Executor, compiler: Executor) -> None:
        self._model, self._steps, self._compiler = model, steps, compiler
        self._ready, self._asked = {1}, {1}
        self._due: list[tuple[Game, dict[str, str]]] = []
        self._batch: asyncio.Task[dict[Game, UserError]] | None = None
        self._turn = asyncio.Lock()

    async def step(self, game: Game, orders: dict[str, str]) -> None:
        self._due.append((game, orders))
        self._batch = self._batch or asyncio.create_task(self._gather())
        # A player who leaves does not call off the others' step.
        if refusal := (await asyncio.shield(self._batch)).get(game):
            raise refusal

    async def _gather(self) -> dict[Game, UserError]:
        async with self._turn:
            await asyncio.sleep(_GATHERING)
            due, self._due, self._batch = self._due, [], None
            return await asyncio.wrap_future(self._steps.submit(self._step_all, due))

    def _step_all(self, due: Sequence[tuple[Game, dict[str, str]]]) -> dict[Game, UserError]:
        prompts, refusals = dict[Game, Prompt](), {}
        for game, orders in due:
            try:
                prompts[game] = game.next_prompt(orders)
            except UserError as refusal:
                refusals[game] = refusal
        games = list(prompts)
        if games and len(games) not in self._asked:
            self._asked.add(len(games))
            self._compiler.submit(self._compile, len(games))
        while games:
            size = max(size for size in self._ready if size <= len(games))
            batch, games = games[:size], games[size:]
            frames = step_together([game.session for game in batch], [prompts[g] for g in batch])
            for game, own in zip(batch, frames, strict=True):
                try:
                    game.keep(own)
                except UserError as refusal:
                    refusals[game] = refusal
        return refusals

    def _compile(self, size: int) -> None:
        try:
            step_together([self._model.start() for _ in range(size)], [()] * size)
        except jax.errors.JaxRuntimeError as error:  # The device may have no room for it.
            _log.warning("%d games cannot share a batch here: %s", size, error)
        else:
            self._ready = self._ready | {size}
