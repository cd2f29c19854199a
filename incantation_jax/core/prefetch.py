"""An ordered parallel map over an iterator, which runs a bounded distance ahead of its consumer."""

import collections
import contextlib
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch_map[Item, Result](
    function: Callable[[Item], Result],
    items: Generator[Item, None, None],
    thread_count: int,
    buffer_size: int,
) -> Generator[Result, None, None]:
    """Yields `function(item)` for each item in order, with at most `buffer_size` in flight.

    One thread advances `items`, and `thread_count` others call `function`. An exception from
    either is raised at its item's position. Closing the result stops the threads and `items`.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(items.close)
        workers, producer = ThreadPoolExecutor(thread_count), ThreadPoolExecutor(1)
        stack.callback(workers.shutdown, cancel_futures=True)
        stack.callback(producer.shutdown, cancel_futures=True)

        def submit_next_item() -> Future[Result] | None:
            for item in items:
                return workers.submit(function, item)
            return None

        pending = collections.deque(producer.submit(submit_next_item) for _ in range(buffer_size))
        while future := pending.popleft().result():
            result = future.result()
            pending.append(producer.submit(submit_next_item))
            yield result
