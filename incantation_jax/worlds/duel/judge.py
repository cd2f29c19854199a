"""Reads from pixels which orders each fighter could be following, and what befell it."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence

from incantation_jax.media.timeline import Frames
from incantation_jax.worlds import HIT, Reading, Script
from incantation_jax.worlds.arena.game import STEP, Pose, has_room
from incantation_jax.worlds.arena.judge import Looks, Video, read_poses
from incantation_jax.worlds.duel import rules
from incantation_jax.worlds.duel.orders import ORDERS
from incantation_jax.worlds.duel.sprites import STAGGER

_TRAVELLING = {order.animation for order in ORDERS.values() if order.way}
_LOOKS: Looks = (
    *(
        (animation, (0, 1) if animation in _TRAVELLING else (0,))
        for animation in dict.fromkeys(order.animation for order in ORDERS.values())
    ),
    (STAGGER, (0, -1)),
)


def _at_start(pose: Pose) -> Pose:
    return dataclasses.replace(pose, x=pose.x - STEP * pose.facing * pose.moving)


def _reading(pose: Pose, scene: Collection[Pose]) -> Reading:
    """Lists the orders that draw this pose here. A fighter who has room to travel must do so."""
    if pose.animation is STAGGER:
        return HIT
    foes = {1 if other.x > pose.x else -1 for other in scene if other is not pose} or {1}
    around = [*scene, *map(_at_start, scene)]
    is_stopped = not has_room(pose, pose.x + STEP * pose.facing, around, rules.GAP)
    return frozenset(
        name
        for name, order in ORDERS.items()
        if order.animation is pose.animation
        and (
            (pose.moving or is_stopped)
            and pose.facing in {rules.facing_under(order, f) for f in foes}
            if order.way
            else not pose.moving
        )
    )


def judge(frames: Frames, entities: Sequence[str]) -> dict[str, list[Reading]]:
    scenes = read_poses(Video(frames, _LOOKS), entities)
    return {
        name: [_reading(each[name], each.values()) if name in each else None for each in scenes]
        for name in entities
    }


def places(frames: Frames, entities: Sequence[str]) -> list[dict[str, float]]:
    scenes = read_poses(Video(frames, _LOOKS), entities)
    return [{name: float(pose.x) for name, pose in each.items()} for each in scenes]


def referee(script: Script, frames: Frames) -> Iterator[tuple[str, bool]]:
    """Applies the rules to each whole scene that it reads, and looks for them in the next one."""
    video = Video(frames, _LOOKS)
    scenes = read_poses(video, list(script))
    for index, (before, after) in enumerate(itertools.pairwise(scenes), 1):
        if not len(before) == len(after) == len(script):
            continue
        struck = rules.blows([*before.values()], {name: own[index] for name, own in script.items()})
        for name, pose in after.items():
            rule = struck[name].exposure.value if name in struck else "A hit comes from no blow"
            yield rule, pose.animation is STAGGER
        for pose, kind in rules.effects_due([*after.values()], struck):
            patterns = (
                dataclasses.replace(pose, animation=kind, phase=n) for n in range(kind.phases)
            )
            shown = sum(video.shows(index, each, after.values()) for each in patterns)
            yield f"{kind.name}: one pattern is sharp", shown == 1
