"""Films matches between a random player and the computer, and reads both from the console's RAM."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from jaxtyping import Int

from incantation_jax.core.clock import FPS, FRAMES_PER_LATENT
from incantation_jax.core.errors import UserError
from incantation_jax.media.timeline import Frame, Frames
from incantation_jax.worlds import Script
from incantation_jax.worlds.boxing import moves

Readings = Int[np.ndarray, "*time fighter 4"]  # Across, down, and how far each arm is out.

HOLD = 3  # Latent frames of a trial. In that time a fighter crosses over half of the ring.
_CONSOLE_FPS = 60
_RING = np.s_[32:176, 20:140]  # Without the score and the clock.
_BYTES = np.array([[32, 34, 55, 57], [33, 35, 59, 61]])
_ARM_SHOWS = 48  # From here the game draws the arm out.
_CORNERS = np.array([[30, 3], [109, 87]])  # Of the places that a fighter can reach.
_BODY = np.array([16, 48])
_STRIDE = _CONSOLE_FPS * FRAMES_PER_LATENT // FPS  # Pixels in a latent frame.
# Of ALE's actions: nothing, fire, four straight moves and four diagonal ones.
_STICK_CHANCES = (0.16, 0.16, *[0.1] * 4, *[0.07] * 4)
_OPENINGS = 6000  # Frames to choose a trial's first from.


def _console() -> Any:
    try:
        import ale_py.roms
    except ImportError:
        raise UserError("Boxing needs ale-py: pip install 'incantation-jax[boxing]'.") from None
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    console: Any = ale_py.ALEInterface()
    console.setFloat("repeat_action_probability", 0.0)
    console.setInt("random_seed", 0)
    console.loadROM(ale_py.roms.get_rom_path("boxing"))
    return console


def _match(console: Any, rng: np.random.Generator) -> Iterator[tuple[Frame, Readings]]:
    """One match at 16 fps. The player holds the stick for a random time, in step with nothing."""
    console.reset_game()
    stick, until, filmed = 0, 0, 0
    for tick in itertools.count():
        if console.game_over():
            return
        if tick >= until:
            stick = int(rng.choice(len(_STICK_CHANCES), p=_STICK_CHANCES))
            until = tick + int(rng.integers(10, 50))
        console.act(stick)
        if tick == filmed * _CONSOLE_FPS // FPS:
            filmed += 1
            yield console.getScreenRGB()[_RING], console.getRAM()[_BYTES].astype(int)


def _labels(readings: Readings) -> Script:
    groups = readings[1:].reshape(-1, FRAMES_PER_LATENT, *_BYTES.shape)
    return {
        name: [moves.action(each[:, :2], each[:, 2:] >= _ARM_SHOWS) for each in groups[:, :, index]]
        for index, name in enumerate(moves.FIGHTERS)
    }


def episodes(latents: int, rng: np.random.Generator) -> Iterator[tuple[Script, Frames]]:
    length, console = 1 + FRAMES_PER_LATENT * latents, _console()
    for index in itertools.count():
        match, whole = _match(console, rng), 0
        while len(clip := list(itertools.islice(match, length))) == length:
            frames, readings = map(np.stack, zip(*clip, strict=True))
            whole += 1
            yield _labels(readings), frames
        if not whole and not index:
            raise UserError("An episode of Boxing must be shorter than a match, two minutes.")


@functools.cache
def _quiet_moments() -> tuple[Frames, Readings]:
    """Frames of matches that no training sees, in which no arm is on its way."""
    console, rng = _console(), np.random.default_rng([0, 0, 2])
    matches = (moment for _ in itertools.count() for moment in _match(console, rng))
    quiet = [m for m in itertools.islice(matches, _OPENINGS) if not m[1][:, 2:].any()]
    frames, readings = map(np.stack, zip(*quiet, strict=True))
    return frames, readings


def opening(targets: Mapping[str, str], rng: np.random.Generator) -> Frame | None:
    """A frame in which neither the ropes nor the other fighter is in the way of the targets."""
    frames, readings = _quiet_moments()
    headings = np.array([moves.HEADINGS.get(targets[name], (0, 0)) for name in moves.FIGHTERS])
    travelled = np.linspace(0, HOLD * _STRIDE, 10)[:, None, None, None] * headings
    places = readings[:, :, :2] + travelled
    inside = ((places >= _CORNERS[0] - 2) & (places <= _CORNERS[1] + 2)).all(axis=(0, 2, 3))
    apart = (np.abs(places[:, :, 0] - places[:, :, 1]) >= _BODY).any(axis=-1).all(axis=0)
    (possible,) = np.nonzero(inside & apart)
    return frames[rng.choice(possible)] if len(possible) else None
