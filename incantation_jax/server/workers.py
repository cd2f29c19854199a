"""The threads that all games share. Slow work has its own, so that it holds up no one's frames."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, NamedTuple


class Workers(NamedTuple):
    steps: Executor
    phrases: Executor
    compiler: Executor
    shelf: Executor
    chores: Executor

    @classmethod
    def for_players(cls, players: int) -> "Workers":
        return cls(*(ThreadPoolExecutor(count) for count in (1, 1, 1, 1, players)))

    def stop(self) -> None:
        for pool in self:
            pool.shutdown(wait=False, cancel_futures=True)


async def on(pool: Executor, function: Callable[..., Any], *args: Any) -> Any:
    return await asyncio.get_running_loop().run_in_executor(pool, function, *args)
