"""The game in a notebook's cell, through anywidget. It opens no port."""

import asyncio
import collections
import re
import tempfile
import threading
from collections.abc import AsyncIterator, Coroutine
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from incantation_jax.core.errors import UserError
from incantation_jax.server import hosting
from incantation_jax.server.connection import Connection
from incantation_jax.server.hall import Hall
from incantation_jax.streaming.world_model import WorldModel

_VIEWS = 4  # Of one widget, such as those of a notebook that is open twice.


def _one_module() -> str:
    """A widget's code is one module, so the page's own are joined, without their imports."""
    parts = [*sorted(hosting.PAGES.glob("game/*.js")), hosting.PAGES / "widget.js"]
    return re.sub(r"(?m)^import .*\n", "", "".join(each.read_text("utf-8") for each in parts))


class _View:
    """One view's channel. It fetches what waits for it, since Colab passes on only answers."""

    def __init__(self, hall: Hall) -> None:
        self.inbox = asyncio.Queue[str]()
        self.outbox = collections.deque[tuple[dict[str, Any], bytes]]()
        self.connection = Connection(hall, self)

    async def received(self) -> AsyncIterator[str]:
        while True:
            yield await self.inbox.get()

    async def send(self, data: str | bytes) -> None:
        self.outbox.append(({"text": data}, b"") if isinstance(data, str) else ({}, data))

    async def run(self) -> None:
        try:
            await self.connection.run()
        finally:
            self.outbox.append(({"closed": True, "replaced": self.connection.was_replaced}, b""))

    async def answer(self, number: int, kind: str, data: bytes) -> None:
        try:
            if kind == "upload":
                await self.connection.upload(data)
            body = b"" if kind == "upload" else await self.connection.download(kind)
            if not isinstance(body, bytes):
                with body as file:
                    body = file.read()
            self.outbox.append(({"answer": number}, body))
        except UserError as error:
            self.outbox.append(({"answer": number, "error": str(error)}, b""))


class GameWidget(anywidget.AnyWidget):
    _esm = _one_module()
    page = traitlets.Unicode((hosting.PAGES / "play.html").read_text("utf-8")).tag(sync=True)
    style_sheet = traitlets.Unicode((hosting.PAGES / "style.css").read_text("utf-8")).tag(sync=True)

    def __init__(self, model: WorldModel, name: str, hit_points: int | None) -> None:
        self._views: dict[str, _View] = {}
        self._thread: threading.Thread | None = None
        self._folder = tempfile.TemporaryDirectory(prefix="incantation-games-")
        self._hall = Hall(model, ["--model", name], Path(self._folder.name), _VIEWS, hit_points)
        # The kernel's own loop stands still while a cell runs.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        super().__init__()
        self.on_msg(self._hear)

    def _soon(self, work: Coroutine[Any, Any, None]) -> Any:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _hear(self, _: Any, message: dict[str, Any], buffers: list[memoryview]) -> None:
        name = message["view"]
        if message.get("open"):
            while len(self._views) >= _VIEWS:
                self._soon(self._views.pop(next(iter(self._views))).connection.leave())
            self._views[name] = _View(self._hall)
            self._soon(self._views[name].run())
        if (view := self._views.get(name)) is None:
            self.send({"view": name, "items": [{"closed": True, "replaced": True}]}, [b""])
        elif "text" in message:
            self._loop.call_soon_threadsafe(view.inbox.put_nowait, message["text"])
        elif "ask" in message:
            self._soon(view.answer(message["ask"], message["kind"], b"".join(buffers)))
        elif message.get("leave"):
            self._soon(self._views.pop(name).connection.leave())
        else:
            waiting = [view.outbox.popleft() for _ in range(len(view.outbox))]
            self.send({"view": name, "items": [e for e, _ in waiting]}, [b for _, b in waiting])

    def close(self) -> None:
        """Ends its games, and removes them."""
        thread, self._thread = self._thread, None
        if thread:
            for view in self._views.values():
                self._soon(view.connection.leave()).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            thread.join()
            self._loop.close()
            self._hall.workers.stop()
            self._folder.cleanup()
            super().close()
