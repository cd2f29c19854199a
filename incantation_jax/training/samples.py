"""Sample videos during training, beside the true ones, and the metrics that show a collapse."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import einops
import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from incantation_jax.codecs.codec import decode_clips
from incantation_jax.core.clock import LATENTS_PER_SECOND
from incantation_jax.data.dataset import Dataset
from incantation_jax.media import quality
from incantation_jax.media.video_output import write_video
from incantation_jax.method import sampler as samplers
from incantation_jax.runtime import hosts, sharding
from incantation_jax.runtime.compiler_options import get_compiler_options
from incantation_jax.runtime.target import Target
from incantation_jax.streaming.world_model import WorldModel
from incantation_jax.weights import build, cost

_CLIPS = 2
_SOUND = {"motion": (0.5, math.inf), "saturation": (2 / 3, 1.5)}  # As a share of true video's.
_log = logging.getLogger(__name__)


def jit_rollout(
    sampler: samplers.Sampler, target: Target, mesh: Mesh | AbstractMesh, total_flops: float = 0
) -> Any:
    """Compiles a rollout, which takes sharded weights, first frames and prompts to latents."""

    def roll(params: Any, first: Any, conds: Any) -> Any:
        ring = sampler.start(params, first)
        return samplers.rollout(sampler, params, ring, conds, jax.random.key(0))[1]

    options = get_compiler_options(target, total_flops)
    return jax.jit(sharding.on_mesh(mesh, roll), compiler_options=options)


def warn_of_collapse(name: str, metrics: Mapping[str, float]) -> None:
    for measure, (low, high) in _SOUND.items():
        made, true = metrics[measure], metrics[f"true_{measure}"]
        if true and not low <= made / true <= high:
            message = "%s: %s is %.2f times that of true video. The student may be collapsing."
            _log.warning(message, name, measure, made / true)


class Samples:
    """Rolls out a few recordings under their own prompts."""

    def __init__(self, model: WorldModel, dataset: Dataset, mesh: Mesh) -> None:
        split, self._codec = dataset.showcase, model.codec
        episodes = split.episodes[:_CLIPS]
        wanted = 1 + model.config.log.sample_seconds * LATENTS_PER_SECOND
        frames = range(min(wanted, *(episode.length for episode in episodes)))
        read = (split.read(each, frames) for each in episodes)
        self._true, indices = map(np.stack, zip(*read, strict=True))
        self._conds = np.array([[model.cond(dataset.prompts[i]) for i in r[1:]] for r in indices])
        backbone = build.training_backbone(model.config, model.target)
        sampler = build.build_sampler(model.config, backbone, model.causal)
        frame_cost = cost.student_frame if model.causal else cost.teacher_frame
        # Samples are rare, so one rollout's work stands for all of them.
        flops = len(frames) * frame_cost(model.config, len(episodes)).flops
        self._roll = jit_rollout(sampler, model.target, mesh, flops)

    def write(self, params: Any, path: Path) -> dict[str, float]:
        """Every host rolls out, the leader decodes, and all get its metrics."""
        made = hosts.to_leader(self._roll(params, self._true[:, 0], self._conds))

        def film() -> list[float]:
            latents = self._true, np.concatenate([self._true[:, :1], made], axis=1)
            videos = np.stack([decode_clips(self._codec, each) for each in latents])
            # The true video is the top row.
            write_video(path, einops.rearrange(videos, "row clip t h w c -> t (row h) (clip w) c"))
            return [getattr(quality, measure)(clips) for clips in videos for measure in _SOUND]

        names = [prefix + measure for prefix in ("true_", "") for measure in _SOUND]
        values = hosts.from_leader(np.array(hosts.on_leader(film) or [0.0] * len(names), "float32"))
        return dict(zip(names, values.tolist(), strict=True))
