"""The rating page's routes. A clip is known to the page only by its place in the rater's order."""

import hashlib
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic
from aiohttp import web

from incantation_jax.core.errors import UserError
from incantation_jax.evaluation import ratings
from incantation_jax.evaluation.ratings import Item
from incantation_jax.media import images
from incantation_jax.server import hosting

_LARGEST_ANSWER, _PICTURE_SIDE = 2**14, 256
_SCORES = pydantic.TypeAdapter(dict[str, pydantic.StrictInt])


def thumbnail(path: Path) -> bytes:
    """Makes a small PNG, which carries nothing of the file but its picture."""
    with path.open("rb") as file:
        if (image := images.open_image(file, path, images.FORMATS)) is None:
            raise UserError(f"{path} is not an image in {', '.join(images.FORMATS)}.")
        shown = images.as_shown(image, path)
    shown.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    shown.info.clear()
    shown.save(png := io.BytesIO(), "PNG")
    return png.getvalue()


def _get_modified_time(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def application(folder: Path, site: hosting.Site, pictures: Mapping[str, bytes]) -> web.Application:
    """`pictures` has a PNG for each entity that has one."""
    app, items = hosting.application(site, "rate", _LARGEST_ANSWER), ratings.read_items(folder)

    stamps = [(item, _get_modified_time(folder / str(item.file))) for item in items]
    clip_set = hashlib.sha256(repr((folder.resolve(), stamps)).encode()).hexdigest()[:16]

    def order(request: web.Request) -> tuple[str, list[Item]]:
        rater = request.query.get("rater", "").strip()
        return rater, ratings.in_order_for(rater, items)

    def item_of(request: web.Request) -> tuple[str, Item]:
        if request.query.get("clip_set") != clip_set:
            raise web.HTTPConflict(text="The server now has other clips. Reload this page.")
        (rater, mine), place = order(request), int(request.match_info["place"])
        if place >= len(mine):
            raise web.HTTPNotFound(text="There is no such clip.")
        return rater, mine[place]

    def asked(item: Item, entity: str) -> dict[str, Any]:
        action = item.asked[entity]
        return {
            "entity": entity,
            "action": action,
            "picture": [*pictures].index(entity) if entity in pictures else None,
            "orders": item.orders.get(entity, [(0, action)]),
        }

    async def listing(request: web.Request) -> web.Response:
        rater, mine = order(request)
        answers = ratings.answers_of(folder, rater)
        return web.json_response(
            [
                {
                    "asked": [asked(i, entity) for entity in i.asked],
                    "scores": answers.get(str(i.file)),
                }
                for i in mine
            ],
            headers={"Clip-Set": clip_set},
        )

    async def picture(request: web.Request) -> web.Response:
        if (index := int(request.match_info["index"])) >= len(pictures):
            raise web.HTTPNotFound(text="There is no such picture.")
        return web.Response(body=[*pictures.values()][index], content_type="image/png")

    async def clip(request: web.Request) -> web.Response:
        # As bytes, since a file's date in the headers would tell which model made it.
        data = (folder / str(item_of(request)[1].file)).read_bytes()
        return web.Response(body=data, content_type="video/mp4")

    async def answer(request: web.Request) -> web.Response:
        try:
            scores = _SCORES.validate_json(await request.read())
        except pydantic.ValidationError:
            raise UserError("An answer gives each entity a whole number.") from None
        ratings.record(folder, *item_of(request), scores)
        return web.Response(status=204)

    place = r"/clips/{place:\d{1,9}}"
    app.add_routes([web.get("/clips", listing), web.get(place, clip), web.post(place, answer)])
    app.router.add_get(r"/pictures/{index:\d{1,9}}", picture)
    return app
