"""What a player can download of a game: its video, and the files that make it again."""

import json
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from incantation_jax.core.clock import FPS
from incantation_jax.media import manifest, timeline
from incantation_jax.media.timeline import Event, Frame
from incantation_jax.media.video_output import write_video
from incantation_jax.server.game import Game


def names(game: Game) -> dict[str, str]:
    """Each game's are its own, since a browser renames a second download of one name."""
    kinds = {"video": "mp4", "script": "json", "image": "png"}
    if game.scene.image is None:
        del kinds["image"]
    return {kind: f"fight-{game.name}.{suffix}" for kind, suffix in kinds.items()}


def replay_command(game: Game, model_flags: Sequence[str]) -> str:
    scene, named = game.scene, names(game)
    words = ["python", "-m", "incantation_jax.generate", *model_flags, "--script", named["script"]]
    words += ["--seed", str(scene.seed), "--out", f"replay-{game.name}.mp4"]
    words += ["--hit-points", str(scene.hit_points)] if scene.hit_points else []
    return shlex.join(words + (["--start", named["image"]] if "image" in named else []))


def script(game: Game, model_flags: Sequence[str]) -> bytes:
    prompts = [dict(prompt) for prompt in game.session.prompts]
    actions = {name: [each.get(name, "") for each in prompts] for name in game.scene.entities}
    # A frame early, which changes no vote. The script then lasts as long as the game did.
    timelines = {
        name: [Event(e.start - 1 / FPS, e.end - 1 / FPS, e.action) for e in events]
        for name, events in timeline.from_script(actions).items()
    }
    contents = {"replay": replay_command(game, model_flags), **manifest.line_of(timelines)}
    return (json.dumps(contents, indent=1) + "\n").encode()


def video(frames: Iterator[Frame]) -> BinaryIO:
    with tempfile.TemporaryDirectory() as scratch:
        write_video(path := Path(scratch, "fight.mp4"), frames)
        return path.open("rb")
