"""The rules of the arena, and its renderer. The game advances a latent frame at a time."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from incantation_jax.core.clock import FRAMES_PER_LATENT
from incantation_jax.core.errors import UserError, unknown_name
from incantation_jax.media.timeline import Frame, Frames
from incantation_jax.worlds import Script
from incantation_jax.worlds.arena import sprites, strangers
from incantation_jax.worlds.arena.backdrops import WIDTH, backdrops
from incantation_jax.worlds.arena.bodies import BODIES, Body
from incantation_jax.worlds.arena.sprites import ANIMATIONS, CANVAS, CENTRE, SPARKS, Animation

NEUTRAL = "Standing"
REPERTOIRES = {
    name: (NEUTRAL, "Move left", "Move right", *body.specials) for name, body in BODIES.items()
}
STRANGER = "Stranger"
PERFORMERS = collections.Counter(action for own in REPERTOIRES.values() for action in own)
# What only one of the cast does stays that fighter's alone.
STRANGERS_ACTIONS = tuple(action for action in ANIMATIONS if PERFORMERS[action] > 1)
STEP = 6  # Pixels travelled in one latent frame.
PLACES = range(12, WIDTH - 12 + 1, STEP)
_GAP = 30  # Fighters come no closer, and never pass each other.
_MOST_FIGHTERS = 1 + (PLACES[-1] - PLACES[0]) // _GAP
_SPARK_CHANCE = 0.6


@dataclasses.dataclass(frozen=True)
class Pose:
    """All that decides how one fighter looks during one latent frame."""

    entity: str
    animation: Animation
    phase: int
    facing: int  # -1 left, 1 right.
    x: int  # Where the latent frame ends.
    moving: int = 0  # 1 forwards, -1 backwards.


Moment = tuple[list[Pose], list[Pose]]
"""The fighters of a latent frame, from left to right, and the effects that are drawn over them."""

Rules = Callable[[Sequence[Pose], Mapping[str, str], np.random.Generator], Moment]


def draw(frames: np.ndarray, pose: Pose, bodies: Mapping[str, Body] = BODIES) -> None:
    """Draws a pose on four frames, in place."""
    sprite = sprites.sprite(bodies[pose.entity], pose.animation, pose.phase)
    channels = frames.shape[-1]
    for index, (frame, image) in enumerate(zip(frames, sprite[:, :, :: pose.facing], strict=True)):
        to_go = STEP * (FRAMES_PER_LATENT - 1 - index) // FRAMES_PER_LATENT * pose.moving
        left = pose.x - pose.facing * to_go - CENTRE
        image = image[:, max(0, -left) : WIDTH - left]
        opaque = image[..., 3] > 0
        frame[:, max(0, left) : left + CANVAS][opaque] = image[..., :channels][opaque]


def portraits() -> dict[str, Frame]:
    standing = (sprites.sprite(body, ANIMATIONS[NEUTRAL], 0) for body in BODIES.values())
    return {name: each[0, 18:44, 12:36, :3] for name, each in zip(BODIES, standing, strict=True)}


def effect(pose: Pose, animation: Animation, rng: np.random.Generator) -> Pose:
    """Places one of an effect's patterns, at random, on a fighter."""
    return dataclasses.replace(pose, animation=animation, phase=int(rng.integers(animation.phases)))


def _towards_foe(rank: int) -> int:
    return 1 if rank == 0 else -1


def _line_up(entities: Sequence[str], rng: np.random.Generator) -> list[Pose]:
    """The fighters from left to right. Their order says nothing about that of the sentences."""
    for entity in entities:
        if entity not in (*BODIES, STRANGER):
            raise unknown_name("entity", entity, BODIES)
    if not 1 <= len(entities) <= _MOST_FIGHTERS:
        raise UserError(f"The arena holds 1 to {_MOST_FIGHTERS} entities, not {len(entities)}.")
    while True:
        places = np.sort(rng.choice(PLACES, len(entities)))
        if np.all(np.diff(places) >= _GAP):
            break
    return [
        Pose(entities[int(who)], ANIMATIONS[NEUTRAL], 0, _towards_foe(rank), int(places[rank]))
        for rank, who in enumerate(rng.permutation(len(entities)))
    ]


def has_room(pose: Pose, goal: int, poses: Iterable[Pose], gap: int) -> bool:
    others = (other for other in poses if other.entity != pose.entity)
    return goal in PLACES and all(abs(goal - other.x) >= gap for other in others)


def _advance(poses: Sequence[Pose], actions: Mapping[str, str], rng: np.random.Generator) -> Moment:
    after = list(poses)
    for rank, pose in enumerate(poses):
        animation = ANIMATIONS[actions[pose.entity]]
        facing = animation.heading or _towards_foe(rank)
        goal = pose.x + STEP * facing
        moving = animation.travels and has_room(pose, goal, after, _GAP)
        phase = (pose.phase + 1) % animation.phases if animation is pose.animation else 0
        after[rank] = Pose(
            pose.entity, animation, phase, facing, goal if moving else pose.x, moving
        )
    striking = (p for p in after if p.animation.sparks and p.phase == p.animation.phases - 1)
    return after, [effect(p, SPARKS, rng) for p in striking if rng.random() < _SPARK_CHANCE]


def play(
    script: Script, rng: np.random.Generator, recoloured: bool = False, advance: Rules = _advance
) -> Frames:
    backdrop = backdrops()[rng.integers(len(backdrops()))]
    poses, effects = _line_up(list(script), rng), list[Pose]()
    bodies = {
        name: strangers.stranger(rng) if name == STRANGER else BODIES[name] for name in script
    }
    if recoloured:
        bodies = {name: strangers.recolour(body, rng) for name, body in bodies.items()}
        bodies = {name: strangers.stretch(body, rng) for name, body in bodies.items()}
    if recoloured or STRANGER in script:  # Or facing would tell who is who in the sink.
        poses = [dataclasses.replace(pose, facing=int(rng.choice((-1, 1)))) for pose in poses]
    latents = len(next(iter(script.values())))
    video = np.tile(backdrop, (1 + latents, FRAMES_PER_LATENT, 1, 1, 1))
    for k, frames in enumerate(video):
        if k > 0:
            poses, effects = advance(poses, {name: own[k - 1] for name, own in script.items()}, rng)
        for pose in (*poses, *effects):
            draw(frames, pose, bodies)
    return video.reshape(-1, *backdrop.shape)[FRAMES_PER_LATENT - 1 :]


def random_hold(rng: np.random.Generator) -> int:
    """Holds are mostly short, since changes teach control. Some outlast the model's window."""
    return int(rng.choice((1, 2, 3, 4, 8), p=(0.25, 0.4, 0.1, 0.2, 0.05)))


def improvise(
    entities: Sequence[str], latents: int, rng: np.random.Generator, balanced: bool = False
) -> Script:
    script: dict[str, list[str]] = {}
    for entity in entities:
        actions: list[str] = []
        own = STRANGERS_ACTIONS if entity == STRANGER else REPERTOIRES[entity]
        rarity = np.array([1 / PERFORMERS[action] for action in own])
        chances = rarity / rarity.sum() if balanced else None
        while len(actions) < latents:
            hold = random_hold(rng)
            actions += [str(rng.choice(own, p=chances))] * hold
        script[entity] = actions[:latents]
    return script
