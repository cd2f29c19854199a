"""The recordings to prepare, from a manifest or a built-in world, checked and split."""

import dataclasses
import functools
import inspect
import itertools
import json
import logging
import operator
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from incantation_jax import worlds
from incantation_jax.core.clock import FRAMES_PER_LATENT, LATENTS_PER_SECOND
from incantation_jax.core.errors import UserError, noting
from incantation_jax.core.paths import as_path
from incantation_jax.core.section import differences
from incantation_jax.core.settings import Settings
from incantation_jax.data.dataset import HELD_OUT, TRAIN, Plan
from incantation_jax.media import label_map, manifest, provenance, timeline, video
from incantation_jax.media.images import fit_image
from incantation_jax.media.timeline import Frame, Prompt, Recording
from incantation_jax.runtime import files, hosts
from incantation_jax.text.conditioner import prompt_checker
from incantation_jax.weights import build, pretrained

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Footage:
    """A user's recordings."""

    manifest: Path
    labels: Path | None = None  # The label map of its animation logs or action tables.
    skip_faulty: bool = False


def footage_of(manifest: Path | None, labels: Path | None, skip_faulty: bool) -> Footage | None:
    if manifest is None and (labels or skip_faulty):
        raise UserError("--labels and --skip-faulty need a --manifest.")
    return None if manifest is None else Footage(manifest, labels, skip_faulty)


def _asked(**choices: bool) -> dict[str, Any]:
    """The arena's own options, which are passed only where a config asks for them."""
    return {name: True for name, is_on in choices.items() if is_on}


def _played(
    world: worlds.Simulator,
    script: worlds.Script,
    seed: Sequence[int],
    recoloured: bool,
    size: tuple[int, int],
) -> Iterator[Frame]:
    frames = world.play(script, np.random.default_rng(seed), **_asked(recoloured=recoloured))
    due = (1 + FRAMES_PER_LATENT * len(next(iter(script.values()))), *world.size, 3)
    if (found := (getattr(frames, "dtype", None), np.shape(frames))) != (np.uint8, due):
        raise UserError(f"The world's play must give uint8 {due}, not {found[0]} {found[1]}.")
    return (
        iter(frames)
        if size == world.size
        else (fit_image(Image.fromarray(f), size) for f in frames)
    )


def _world_recordings(config: Settings) -> list[Recording]:
    """Episodes between any two of the cast, in either order, so that no role is tied to a slot."""
    if not config.data.world:
        raise UserError("This config has no world: prepare its data from a --manifest.")
    world, recordings = worlds.load_simulator(config.data.world), []
    if build.frame_size(config) != world.size:
        raise UserError(f"data.height and data.width must be {world.size} for {config.data.world}.")
    takes = {
        *inspect.signature(world.play).parameters,
        *inspect.signature(world.improvise).parameters,
    }
    for name, has_it in (
        ("extras", world.extra),
        ("crowded", len(world.repertoires) > len(world.leads)),
        *((n, n in takes) for n in ("recoloured", "balanced")),
    ):
        if getattr(config.data, name) and not has_it:
            raise UserError(f"data.{name} must be 0, since {config.data.world} does not take it.")
    for index in range(config.data.episodes):
        rng = np.random.default_rng([config.seed, index, 0])
        count = len(world.leads) + bool(config.data.crowded and rng.random() < config.data.crowded)
        entities = rng.choice(list(world.repertoires), count, replace=False).tolist()
        if config.data.extras and rng.random() < config.data.extras:
            entities[rng.integers(len(entities))] = world.extra
        if config.data.alone and rng.random() < config.data.alone:
            del entities[1:]
        balanced = bool(config.data.balanced) and rng.random() < config.data.balanced
        latents = config.data.episode_seconds * LATENTS_PER_SECOND
        script = world.improvise(entities, latents, rng, **_asked(balanced=balanced))
        recoloured = rng.random() < config.data.recoloured
        frames = functools.partial(_played, world, script, [config.seed, index, 1], recoloured)
        labels, is_varied = timeline.from_script(script), recoloured or world.extra in entities
        recordings.append(Recording(f"episode {index}", labels, frames, is_varied=is_varied))
    return recordings


def _select_by_index(recording_count: int, fraction: float, seed: int) -> np.ndarray:
    count = min(max(1, round(fraction * recording_count)), recording_count - 1)
    return np.random.default_rng(seed).permutation(recording_count)[:count]


def _select_by_content(digests: Sequence[str], fraction: float, seed: int) -> np.ndarray:
    """Selects each digest with probability `fraction`, but at least one, and never all."""
    draws = np.array([np.random.default_rng([seed, int(each, 16)]).random() for each in digests])
    return np.flatnonzero(((draws < fraction) | (draws == draws.min())) & (draws < draws.max()))


def split_recordings(
    recordings: Sequence[Recording], fraction: float, seed: int, videos: provenance.Sources | None
) -> dict[str, list[Recording]]:
    """Selects complete recordings for validation, since frames of one recording are too alike.

    With the digests of `videos`, a recording's split depends on its content and `seed` alone,
    so copies share a split, and adding recordings moves none. Simulated ones are split by index.
    Every host gets the split of host 0, which alone has read the videos.
    """
    is_validation = np.zeros(len(recordings), bool)
    if fraction and videos:
        digests = [videos[recording.name].digest for recording in recordings]
        is_validation[_select_by_content(digests, fraction, seed)] = True
    elif fraction:
        is_validation[_select_by_index(len(recordings), fraction, seed)] = True
    splits: dict[str, list[Recording]] = {TRAIN: []}
    for recording, is_selected in zip(recordings, hosts.from_leader(is_validation), strict=True):
        splits.setdefault(HELD_OUT if is_selected else TRAIN, []).append(recording)
    return splits


def open_frame_streams(
    recording: Recording, sizes: Sequence[tuple[int, int]]
) -> list[Iterator[Frame]]:
    """Returns the recording's frames at each size. Read them in lockstep: they share one decode."""
    if recording.video is None:
        return [recording.frames(size) for size in sizes]
    branches = itertools.tee(video.read_frames_at_sizes(recording.video, sizes), len(sizes))
    return [map(operator.itemgetter(index), branch) for index, branch in enumerate(branches)]


def labelled_prompts(recording: Recording) -> list[Prompt]:
    return timeline.latent_prompts(recording.timelines, timeline.whole_latents(recording.timelines))


def _listed(faults: Sequence[str]) -> str:
    return "".join(f"\n  {fault}" for fault in faults)


def read_recordings(config: Settings, footage: Footage | None) -> list[Recording]:
    """Returns the recordings that can be trained on, and reports all the others together."""
    faults: list[str] = []
    if footage is None:
        found = _world_recordings(config)
    else:
        labels = label_map.read_label_map(footage.labels) if footage.labels else None
        names = dict(config.data.entity_names)
        found = hosts.together(
            lambda: manifest.read_recordings(footage.manifest, names, labels, faults)
        )
    skipping, sound, folder = footage and footage.skip_faulty, [], config.pretrained.folder
    # Wan's tokenizer may come with a long download, which known faults need not wait for.
    if found and (skipping or not faults or not folder or as_path(folder).exists()):
        if folder:
            pretrained.obtain_together(config)
        check = hosts.together(lambda: prompt_checker(config.text))
        for recording in found:
            with noting(faults if footage else None, recording.place):
                if not any(prompts := dict.fromkeys(labelled_prompts(recording))):
                    raise UserError("its labels cover no whole latent frame of 0.25 s.")
                for prompt in prompts:
                    check(prompt)
                sound.append(recording)
    if faults and not (skipping and sound):
        if len(faults) == 1 and not sound:
            raise UserError(faults[0])
        advice = "\nPut them right, or leave them out with `prepare --skip-faulty`." * bool(sound)
        raise UserError(f"{len(faults)} recording(s) are faulty:{_listed(faults)}{advice}")
    if faults:
        _log.warning("Skipping %d faulty recording(s):%s", len(faults), _listed(faults))
    return sound


def prompt_table(recordings: Sequence[Recording]) -> dict[Prompt, int]:
    """Each distinct prompt with its number. The empty prompt is the first."""
    table: dict[Prompt, int] = {(): 0}
    for recording in recordings:
        for prompt in labelled_prompts(recording):
            table.setdefault(prompt, len(table))
    return table


def origin(config: Settings, footage: Footage | None) -> dict[str, Any]:
    """What data is made from, so that data left by an earlier command is not taken for it."""
    if footage is None:
        made_from = {
            name: getattr(config.data, name) for name in ("world", "episodes", "episode_seconds")
        }
        made_from |= {
            name: getattr(config.data, name)
            for name in ("extras", "recoloured", "alone", "crowded", "balanced")
            if getattr(config.data, name)
        }
    else:
        made_from = {
            "manifest": files.digest(footage.manifest),
            "labels": footage.labels and files.digest(footage.labels),
            "entity_names": dict(config.data.entity_names),
        }
    return {"seed": config.seed, "held_out": config.data.held_out, **made_from}


def survey(recordings: Sequence[Recording], footage: Footage) -> dict[str, provenance.Source]:
    paths = dict.fromkeys(path for each in recordings for path in (each.video, each.log) if path)
    return provenance.survey(paths, footage.manifest)


def changes(plan: Plan, config: Settings, footage: Footage | None) -> list[str]:
    """How the files and settings at hand differ from those that `plan` was made from."""
    then, now = dict(plan.origin), origin(config, footage)
    if then.keys() & {"manifest", "world"} != now.keys() & {"manifest", "world"}:
        return ["one is of a manifest, and the other of a built-in world"]
    paths = []
    if footage:
        named = {"manifest": footage.manifest, "labels": footage.labels or "--labels"}
        paths += [path for key, path in named.items() if then.pop(key, None) != now.pop(key)]
        paths += provenance.changed(plan.sources or {}, footage.manifest)
        then["entity_names"], now["entity_names"] = (
            json.dumps(e.get("entity_names"), sort_keys=True) for e in (then, now)
        )
    # A share of zero is left out of an origin.
    then, now = dict.fromkeys(now, 0.0) | then, dict.fromkeys(then, 0.0) | now
    return [f"{path} has changed" for path in paths] + differences(then, now)
