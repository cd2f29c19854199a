"""Games on disk, each in a folder of its own, which only the browser that began it can take up."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import secrets
import shutil
import time
from collections import Counter
from pathlib import Path
from typing import Annotated, NamedTuple

import filelock
import numpy as np
import pydantic
from PIL import Image

from incantation_jax.core.errors import UserError
from incantation_jax.runtime import files, stored, tensor_files
from incantation_jax.runtime.locks import LOCK
from incantation_jax.server import pictures
from incantation_jax.server.game import Game, Moment, Place, Scene, first_moment
from incantation_jax.streaming.world_model import WorldModel

FORMAT_VERSION = 1
MOST_GAMES, MOST_OF_ONE, MOST_DAYS, MOST_BYTES = 200, 20, 30, 4 * 10**9
NO_SUCH_GAME = "This browser has no such game here."
_DESCRIPTION, _FRAMES, _IMAGE = "game.json", "frames.bin", "start.png"
_NAME = r"^[0-9a-f]{12}$"
_MARKS = 2  # The newest, which serve any rewind that the page can ask for.


def default_folder() -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    return home / "incantation_jax" / "games"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class _Description(stored.Description):
    owner: str  # The digest of a browser's key, so that the folder gives no key away.
    model: str
    entities: tuple[str, ...]
    seed: int
    hit_points: int | None
    steps: int
    is_over: bool
    paused: bool
    opponents: frozenset[str]
    # The present, and then each branch: the name of its files, and its orders.
    moments: list[tuple[Annotated[str, pydantic.Field(pattern=_NAME)], dict[str, str]]] = (
        pydantic.Field(min_length=1)
    )


class Snapshot(NamedTuple):
    """What is to be written of a game, which may go on meanwhile."""

    name: str
    description: _Description
    moments: list[Moment]


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    entities: tuple[str, ...]
    steps: int
    is_over: bool
    played: float  # When it was last written, in seconds since 1970.


def _compute_model_digest(model: WorldModel) -> str:
    return _digest(json.dumps([model.digests, model.frame_settings], sort_keys=True))


class Shelf:
    """One thread at a time may use it. Servers that share its folder lock the games they hold."""

    def __init__(self, folder: Path, model: WorldModel) -> None:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        self._folder, self._model = folder, model
        self._mark = _compute_model_digest(model)
        # Games that were saved with Wan's VAE resume with it, whatever the server's decoder.
        vae_model = model.with_decoder("wan") if model.config.codec.kind == "wan" else model
        self._accepted_marks = {self._mark, _compute_model_digest(vae_model)}
        self._held: dict[str, contextlib.ExitStack] = {}

    def _place(self, name: str) -> Path:
        return self._folder / f"game-{name}"

    def _stored(self) -> dict[str, tuple[float, _Description | None]]:
        """Each game's time and description, the newest first. Nothing else here is ours."""
        found: dict[str, tuple[float, _Description | None]] = {}
        for frames in self._folder.glob(f"game-*/{_FRAMES}"):
            if re.match(_NAME, name := frames.parent.name.removeprefix("game-")):
                with contextlib.suppress(OSError, UserError):
                    found[name] = frames.parent.stat().st_mtime, None
                    path = frames.with_name(_DESCRIPTION)
                    about = stored.read(_Description, path, "game", FORMAT_VERSION)
                    found[name] = found[name][0], about
        return dict(sorted(found.items(), key=lambda pair: -pair[1][0]))

    def _own(self, key: str) -> dict[str, tuple[float, _Description]]:
        return {
            name: (played, about)
            for name, (played, about) in self._stored().items()
            if about and about.owner == _digest(key) and about.model in self._accepted_marks
        }

    def entries(self, key: str) -> list[Entry]:
        own = self._own(key).items()
        return [Entry(name, e.entities, e.steps, e.is_over, played) for name, (played, e) in own]

    def _lock(self, name: str) -> contextlib.AbstractContextManager[object]:
        return filelock.FileLock(self._place(name) / LOCK, thread_local=False, blocking=False)

    def begin(self, key: str, scene: Scene, opponents: frozenset[str]) -> Game:
        (place := self._place(name := secrets.token_hex(6))).mkdir(0o700, parents=True)
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as stack:
            undo.callback(shutil.rmtree, place)
            stack.enter_context(self._lock(name))
            file = stack.enter_context((place / _FRAMES).open("a+b", buffering=0))
            game = Game(name, scene, file, first_moment(self._model, scene, file), [], opponents)
            if scene.image is not None:
                (place / _IMAGE).write_bytes(pictures.as_png(scene.image))
            self.write(self.snapshot(key, game))
            self._held[name], _ = stack.pop_all(), undo.pop_all()
        self.prune()
        return game

    def take_up(self, key: str, name: str) -> Game:
        if name not in (own := self._own(key)):
            raise UserError(NO_SUCH_GAME)
        (_, about), place = own[name], self._place(name)

        def moment(stem: str, orders: dict[str, str]) -> Moment:
            strips = tensor_files.read(place / f"{stem}.strips", "places").tolist()
            session = self._model.resume(place / f"{stem}.session")
            return Moment(session, [Place(*each) for each in strips], orders, stem)

        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._lock(name))
            except filelock.Timeout:
                raise UserError("That game is open on another server.") from None
            file = stack.enter_context((place / _FRAMES).open("a+b", buffering=0))
            now, *branches = moments = [moment(*each) for each in about.moments]
            if any(sum(each.strips[-1]) > file.tell() for each in moments):
                raise UserError(f"{place / _FRAMES} is cut short.")
            image = np.asarray(Image.open(place / _IMAGE)) if (place / _IMAGE).exists() else None
            scene = Scene(about.entities, about.seed, about.hit_points, image)
            game = Game(name, scene, file, now, branches, about.opponents, about.paused)
            self._held[name] = stack.pop_all()
        return game

    def snapshot(self, key: str, game: Game) -> Snapshot:
        """Is safe on any thread, between two of the game's steps."""
        moments, scene = [game.now.copy(), *game.branches], game.scene
        description = _Description(
            format_version=FORMAT_VERSION,
            owner=_digest(key),
            model=self._mark,
            entities=scene.entities,
            seed=scene.seed,
            hit_points=scene.hit_points,
            steps=len(moments[0].session.record),
            is_over=game.winners is not None,
            paused=game.paused,
            opponents=game.opponents,
            moments=[(each.name, each.orders) for each in moments],
        )
        return Snapshot(game.name, description, moments)

    def write(self, snapshot: Snapshot) -> None:
        """The description is replaced last, so a server that is killed leaves a whole game."""
        place = self._place(snapshot.name)
        for moment in snapshot.moments:
            if not (path := place / f"{moment.name}.session").exists():  # A branch never changes.
                tensor_files.save(path.with_suffix(".strips"), {"places": np.array(moment.strips)})
                marks = dict(sorted(moment.session.marks.items())[-_MARKS:])
                session = moment.session
                session.moved_to(session.record, session.state, marks).save(path)
        files.write_json(place / _DESCRIPTION, snapshot.description.model_dump(mode="json"))
        files.remove_drafts(place)
        for path in [*place.glob("*.session"), *place.glob("*.strips")]:
            if path.stem not in (each.name for each in snapshot.moments):
                path.unlink()

    def put_away(self, snapshot: Snapshot) -> None:
        with self._held.pop(snapshot.name):
            self.write(snapshot)
            self.prune()

    def prune(self) -> None:
        """Removes the oldest games that are past a limit, but none that a server holds."""
        count, size, by_owner = 0, 0, Counter[str | None]()
        for name, (played, about) in self._stored().items():
            with contextlib.suppress(OSError):  # It is locked, or another server has removed it.
                own = sum(path.stat().st_size for path in self._place(name).iterdir())
                owner = about.owner if about else None
                fits = count < MOST_GAMES and size + own <= MOST_BYTES
                is_recent = time.time() - played < MOST_DAYS * 86_400
                if name in self._held or (fits and is_recent and by_owner[owner] < MOST_OF_ONE):
                    count, size, by_owner[owner] = count + 1, size + own, by_owner[owner] + 1
                else:
                    with self._lock(name):
                        shutil.rmtree(self._place(name))
