"""A player's orders to one game. A new phrase waits for the encoder, and holds up no other."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor

from incantation_jax.core.errors import UserError
from incantation_jax.media.timeline import Prompt
from incantation_jax.runtime import downloads
from incantation_jax.server.game import Game
from incantation_jax.server.workers import on

Say = Callable[..., Awaitable[None]]

_FAR = 0.3  # Hardly a phrase of tests/measure/tuning_probes.csv is this far from its action.
_REPORT_EVERY = 0.25  # Seconds.


class Orders:
    def __init__(self, game: Game, say: Say, encoding: Executor) -> None:
        self._game, self._say, self._encoding = game, say, encoding
        self._model = game.session.model
        self._unread: dict[str, str] = {}  # Each entity's newest phrase, until it is encoded.
        self._unexplained: dict[str, str] = {}  # The same, until the page knows what it is near.
        self._has_unread = asyncio.Event()

    def _prompt_with(self, entity: str, phrase: str) -> Prompt:
        orders = self._game.now.orders | {entity: phrase}
        return self._model.cast.prompt(self._game.scene.entities, orders)

    def _stand(self, entity: str, phrase: str) -> None:
        # Replaced and not changed, since branches and other threads share it.
        self._game.now.orders = self._game.now.orders | {entity: phrase}

    def take(self, entity: str, phrase: str) -> None:
        """An order that needs no encoder stands at once, whatever the encoder is busy with."""
        prompt = self._prompt_with(entity, phrase)
        self._unread.pop(entity, None)
        if self._model.conditioner.is_ready(prompt):
            self._model.cond(prompt)  # Refuses one that is too long.
            self._stand(entity, phrase)
        else:
            self._unread[entity] = phrase
        is_action = any(phrase in own for own in self._model.cast.vocabulary.values())
        # Other kinds of text would have to encode a sentence for every action first.
        if phrase and not is_action and self._model.config.text.scope == "bound":
            self._unexplained[entity] = phrase
        self._has_unread.set()

    def take_again(self) -> None:
        """Takes the orders of a moment that has come back. Their tokens may have been forgotten."""
        standing, self._game.now.orders, self._unread = self._game.now.orders, {}, {}
        for entity, phrase in standing.items():
            self.take(entity, phrase)

    async def _encode(self, entity: str, prompt: Prompt) -> None:
        work = asyncio.ensure_future(on(self._encoding, self._model.cond, prompt))
        try:
            while not work.done():
                await self._say("reading", entity=entity, download=downloads.progress())
                await asyncio.wait([work], timeout=_REPORT_EVERY)
            work.result()
        finally:
            work.cancel()

    async def read(self) -> None:
        """Takes up each new phrase once it is encoded, unless a later order has replaced it."""
        while await self._has_unread.wait():
            self._has_unread.clear()
            while self._unread:
                entity, phrase = next(iter(self._unread.items()))
                try:
                    await self._encode(entity, prompt := self._prompt_with(entity, phrase))
                    # If another entity's order has changed the prompt, it is read again.
                    is_wanted = self._unread.get(entity) == phrase
                    if is_wanted and self._prompt_with(entity, phrase) == prompt:
                        self._stand(entity, self._unread.pop(entity))
                except UserError as error:
                    if self._unread.get(entity) == phrase:
                        del self._unread[entity]
                    await self._say("refused", reason=str(error))
                await self._say("read")
            while self._unexplained and not self._unread:
                with contextlib.suppress(UserError):  # The phrase itself has been refused.
                    await self._explain(self._unexplained.popitem()[1])

    async def _explain(self, phrase: str) -> None:
        for near in (await on(self._encoding, self._model.nearest, phrase))[:1]:
            action = near.action if near.similarity >= _FAR else None
            await self._say("near", phrase=phrase, action=action)
