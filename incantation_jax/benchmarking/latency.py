"""Times the session step that users run: prompt in, decoded frames on the host."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from incantation_jax.benchmarking import machine
from incantation_jax.benchmarking.comparison import estimate_median
from incantation_jax.benchmarking.compilation import compilations
from incantation_jax.core.clock import FPS, FRAMES_PER_LATENT
from incantation_jax.media.timeline import Prompt
from incantation_jax.method import randomness
from incantation_jax.method.sampler import Student
from incantation_jax.streaming.session import Session, seed_key
from incantation_jax.streaming.world_model import WorldModel


def all_prompts(model: WorldModel) -> list[Prompt]:
    cast = model.cast
    orders = itertools.product(*cast.vocabulary.values())
    return [cast.prompt(cast.leads, dict(zip(cast.vocabulary, o, strict=True))) for o in orders]


class Player:
    """Drives a batch of episodes in one session, with a prompt that changes on every frame."""

    def __init__(self, model: WorldModel, batch: int) -> None:
        first = jax.device_put(np.stack([model.opening] * batch))
        leads, keys = tuple(model.cast.leads), randomness.for_each(seed_key(0), batch)
        self.session = Session.begin(model, leads, [first], keys)
        self._orders = itertools.cycle([prompt] * batch for prompt in all_prompts(model))

    def _parts(self) -> Iterator[tuple[str, Any]]:
        for name, result in self.session.parts(next(self._orders)):
            yield name, result
        yield "copy", np.array(result)

    def step(self) -> dict[str, Any]:
        """Each part's result. `Session.step` is this call, for a batch of one."""
        return dict(self._parts())

    def time_script(self, count: int) -> np.ndarray:
        """Milliseconds from one frame to the next when the prompts are known, as in `generate`."""
        frames = self.session.stream(itertools.islice(self._orders, count + 2))
        return 1000 * np.diff([time.perf_counter() for _ in frames][:-1])

    def time_frames(self, count: int) -> np.ndarray:
        """Milliseconds from one frame to the next."""
        jax.block_until_ready(self.step()["copy"])
        marks = np.full(count + 1, time.perf_counter())
        for index in range(count):
            self.step()
            marks[index + 1] = time.perf_counter()
        return 1000 * np.diff(marks)

    def time_reactions(self, count: int) -> np.ndarray:
        """Milliseconds from an order to its pixels, on a device that was waiting for it."""
        durations, results = [], self.step()
        for _ in range(count):
            jax.block_until_ready(results)
            began = time.perf_counter()
            results = self.step()
            durations.append(time.perf_counter() - began)
        return 1000 * np.array(durations)

    def time_parts(self, count: int) -> dict[str, float]:
        """Mean milliseconds with a wait after each part, so that they add up to `all`."""
        jax.block_until_ready(self.step())
        seconds: dict[str, float] = {}
        began = mark = time.perf_counter()
        for _ in range(count):
            for name, result in self._parts():
                jax.block_until_ready(result)
                before, mark = mark, time.perf_counter()
                seconds[name] = seconds.get(name, 0.0) + mark - before
        seconds["all"] = time.perf_counter() - began
        return {name: 1000 * each / count for name, each in seconds.items()}


def frame_noise(student: Student, batch: int, now: int) -> jax.Array:
    """What a fresh `Player` draws for frame `now`."""
    return student.noise(randomness.for_each(seed_key(0), batch), now)


def percentiles(durations: np.ndarray) -> dict[str, float]:
    return {f"p{rank}": float(np.percentile(durations, rank)) for rank in (50, 95, 99)}


def time_session(player: Player, frames: int) -> dict[str, Any]:
    """Times `frames` latent frames of a player whose ring is full."""
    memory, few = machine.bytes_in_use(), -(-min(frames, 1000) // 5)
    with compilations() as compiled:
        durations = player.time_frames(frames)
        after = machine.bytes_in_use()
        reactions, parts = player.time_reactions(few), player.time_parts(few)
        scripted = player.time_script(few)
    video_fps, tenth = 1000 * FRAMES_PER_LATENT / durations.mean(), -(-frames // 10)
    return {
        "ms_per_latent": percentiles(durations),
        "p50_interval_ms": estimate_median(durations).get_interval() if frames > 1 else None,
        "video_frames_per_second": float(video_fps),
        "times_real_time": float(video_fps / FPS),
        "action_to_pixel_ms": percentiles(reactions),
        "scripted_ms_per_latent": float(scripted.mean()),
        "parts_ms": parts,
        "latent_frames_timed": frames,
        "compilations_while_timed": len(compiled),
        "p50_ms_over_time": {
            "first_tenth": float(np.median(durations[:tenth])),
            "last_tenth": float(np.median(durations[-tenth:])),
        },
        "memory_bytes": {"before": memory, "after": after, "peak": machine.peak_bytes()},
        "samples": {
            "ms_per_latent": durations.tolist(),
            "action_to_pixel_ms": reactions.tolist(),
            "scripted_ms_per_latent": scripted.tolist(),
        },
    }
