"""A user's own game as a world: it has first frames and true video, and no judge of its own."""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from incantation_jax.codecs.codec import decode_clips
from incantation_jax.core.clock import FRAMES_PER_LATENT, LATENTS_PER_SECOND
from incantation_jax.media import timeline
from incantation_jax.media.timeline import Frame, Frames, Recording
from incantation_jax.streaming.world_model import WorldModel
from incantation_jax.weights import build
from incantation_jax.worlds import Script, World


class Recorded:
    """`recordings` should be ones that training never saw. Without any, it has one start."""

    judge: Any = None
    lead_in, hold = 2 * LATENTS_PER_SECOND, 3 * LATENTS_PER_SECOND

    def __init__(self, model: WorldModel, recordings: Sequence[Recording]) -> None:
        cast, self.size, self.recordings = model.cast, build.frame_size(model.config), recordings
        self.neutral, self.leads = cast.neutral or "", tuple(cast.leads)
        self.repertoires: Mapping[str, tuple[str, ...]] = {
            name: tuple(own) or ("",) for name, own in cast.vocabulary.items()
        }
        self._starts = [(frozenset(r.timelines), next(r.frames(self.size))) for r in recordings]
        if not recordings:
            stored = decode_clips(model.codec, model.opening[None, None])[0, 0]
            self._starts = [(frozenset(cast.leads), stored)]

    def by_cast(self) -> list[World]:
        """This world once for each set of entities that a first frame shows."""
        parts: list[World] = []
        for cast in dict.fromkeys(entities for entities, _ in self._starts):
            part = copy.copy(self)
            part.repertoires = {name: own for name, own in self.repertoires.items() if name in cast}
            part.leads = tuple(part.repertoires)
            part._starts = [start for start in self._starts if start[0] == cast]
            parts.append(part)
        return parts

    def episodes(self, latents: int, rng: np.random.Generator) -> Iterator[tuple[Script, Frames]]:
        """Yields each recording in pieces. They come to an end, unlike a game's."""
        for index in rng.permutation(len(self.recordings)).tolist():
            recording = self.recordings[index]
            count, frames = timeline.whole_latents(recording.timelines), recording.frames(self.size)
            actions = {
                name: [action or "" for action in timeline.latent_actions(events, count)]
                for name, events in recording.timelines.items()
            }
            clip = [next(frames)]
            for start in range(0, count - latents + 1, latents):
                clip = [clip[-1], *itertools.islice(frames, FRAMES_PER_LATENT * latents)]
                if len(clip) > FRAMES_PER_LATENT * latents:
                    yield (
                        {n: a[start : start + latents] for n, a in actions.items()},
                        np.stack(clip),
                    )

    def opening(self, targets: Mapping[str, str], rng: np.random.Generator) -> Frame | None:
        fitting = [frame for entities, frame in self._starts if entities >= set(targets)]
        return fitting[rng.integers(len(fitting))] if fitting else None


def has_judge(world: World) -> bool:
    return world.judge is not None
