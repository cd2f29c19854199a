"""Serves a page to its user alone: where it listens, and which requests it answers."""

import argparse
import asyncio
import contextlib
import dataclasses
import ipaddress
import os
import secrets
import signal
import socket
from collections.abc import AsyncIterator
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from yarl import URL

from incantation_jax.core.errors import UserError

TOKEN_VARIABLE = "INCANTATION_TOKEN"
PAGES = Path(__file__).with_name("pages")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(name)
    return None


def _is_loopback(name: str) -> bool:
    return name == "localhost" or bool((address := _address(name)) and address.is_loopback)


@dataclasses.dataclass(frozen=True)
class Site:
    host: str = "127.0.0.1"
    port: int = 0  # 0 is any that is free.
    names: tuple[str, ...] = ()  # Other names by which it is reached, as through a proxy.
    token: str = ""

    def __post_init__(self) -> None:
        if not 0 <= self.port < 2**16:
            raise UserError(f"--port must be from 0 to 65535, not {self.port}.")
        if not self.token and (self.names or not _is_loopback(self.host)):
            object.__setattr__(self, "token", secrets.token_urlsafe(24))

    def answers_to(self, name: str) -> bool:
        """Never to a stranger's name, which its owner could point at this machine."""
        own = [*self.names, *([self.host, socket.gethostname()] if self.token else [])]
        by_address = bool(self.token and _address(name))
        return _is_loopback(name) or by_address or name in map(str.lower, own)


def add_flags(flags: argparse.ArgumentParser, port: int) -> None:
    add = flags.add_argument
    add("--port", type=int, default=port, help=f"default {port}; 0 is any that is free")
    add("--host", default=Site.host, help="where to listen; any other address needs a token")
    add("--allow-host", action="append", default=[], help="a proxy's name for this server")


def site_of(args: argparse.Namespace) -> Site:
    return Site(args.host, args.port, tuple(args.allow_host), os.environ.get(TOKEN_VARIABLE, ""))


def _guard(site: Site) -> Middleware:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            here = URL(f"//{request.host}")
        except ValueError:
            raise web.HTTPBadRequest(text="The Host header is malformed.") from None
        if not site.answers_to(here.host or ""):
            raise web.HTTPForbidden(text="Unknown Host. Name it with --allow-host.")
        origin = request.headers.get("Origin")
        if origin not in (None, f"http://{request.host}", f"https://{request.host}"):
            raise web.HTTPForbidden(text="Requests from another Origin are refused.")
        cookie = f"incantation-{here.explicit_port}"
        offered = request.query.get("token") or request.cookies.get(cookie, "")
        if site.token and not secrets.compare_digest(
            offered.encode(errors="replace"), site.token.encode()
        ):
            raise web.HTTPUnauthorized(text="Open the address with the token that was printed.")
        try:
            response = await handler(request)
        except UserError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        if site.token and request.path == "/":
            response.set_cookie(cookie, site.token, httponly=True, samesite="Strict")
        return response

    return guard


def application(site: Site, page: str, largest_body: int) -> web.Application:
    """Makes a server of pages/`page`.html at its root, with that page's scripts and the style."""

    async def harden(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    async def send(request: web.Request) -> web.FileResponse:
        return web.FileResponse(PAGES / (request.path[1:] or f"{page}.html"))

    app = web.Application(middlewares=[_guard(site)], client_max_size=largest_body)
    app.on_response_prepare.append(harden)
    modules = [f"/game/{each.name}" for each in PAGES.glob("game/*.js")] * (page == "play")
    app.add_routes(web.get(path, send) for path in ("/", f"/{page}.js", "/style.css", *modules))
    return app


@contextlib.asynccontextmanager
async def listening(app: web.Application, site: Site) -> AsyncIterator[URL]:
    """The address to open."""
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, site.host, site.port).start()
        except OSError as error:
            raise UserError(
                f"Cannot listen on {site.host}, port {site.port}: {error.strerror}. "
                "Choose another with --port."
            ) from None
        everywhere = site.host in ("", "0.0.0.0", "::")
        host = socket.gethostname() if everywhere else site.host
        address = URL.build(scheme="http", host=host, port=runner.addresses[0][1], path="/")
        yield address.with_query(token=site.token) if site.token else address
    finally:
        await runner.cleanup()


def serve(app: web.Application, site: Site) -> None:
    """Serves until the process is interrupted."""

    async def run() -> None:
        stop = asyncio.Event()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
        async with listening(app, site) as address:
            print(f"Open {address}\nCtrl-C stops the server.", flush=True)
            await stop.wait()

    asyncio.run(run())
