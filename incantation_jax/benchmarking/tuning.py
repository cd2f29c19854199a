"""Times the engine's variants on the device at hand, one setting after another."""

import dataclasses
import logging
from typing import Any

import jax
import numpy as np

from incantation_jax.benchmarking import exactness, latency, suite
from incantation_jax.benchmarking.random_model import random_model
from incantation_jax.core.config import changed
from incantation_jax.core.errors import UserError
from incantation_jax.core.settings import Settings
from incantation_jax.runtime import target as targets
from incantation_jax.runtime import tensor_files
from incantation_jax.streaming.engine import arrangement
from incantation_jax.streaming.world_model import WorldModel
from incantation_jax.weights import build

_VARIANTS: dict[str, dict[str, tuple[Any, ...]]] = {
    "cpu": {"tile": (1, 16, 64)},
    "gpu": {
        "products": ("cublas", "triton"),
        "tile": (8, 16, 64),
        "command_buffers": (True, False),
        "attention": ("cudnn", "xla"),
    },
    "tpu": {"tile": (8, 16, 128), "attention": ("splash", "xla")},
}
_CHECKED_LAYERS = 2  # The plain path holds every layer in float32.
_ROUNDS, _SECONDS = 3, 1  # Each side of a comparison is timed this often, for about this long.
_GAIN = 0.02  # A smaller one is taken for noise.
_log = logging.getLogger(__name__)


def _variant(model: WorldModel, settings: dict[str, Any]) -> WorldModel:
    """The same weights, which no setting of the engine rearranges."""
    config = changed(model.config, settings)
    target = targets.for_sampling(config, targets.here(), model.target.mesh)
    stored = tensor_files.flat(build.abstract_params(config))
    backbone = arrangement.fast_backbone(config, target, stored)
    return dataclasses.replace(model, config=config, target=target, arranged=backbone)


def _full_player(model: WorldModel, batch: int) -> tuple[latency.Player, float]:
    """A player whose ring is full, and about how many milliseconds its frames take."""
    player = latency.Player(model, batch)
    return player, float(np.median(player.time_frames(model.sampler.backbone.context.slots)))


def _in_turn(players: list[latency.Player], frames: int) -> list[float]:
    """Each one's median. Taking turns keeps a drift of the machine's speed out of their ratio."""
    rounds = [[player.time_frames(frames) for player in players] for _ in range(_ROUNDS)]
    return list(map(float, np.median(rounds, axis=(0, 2))))


def tune(config: Settings, options: suite.Options) -> dict[str, Any]:
    layers = min(config.model.layers, _CHECKED_LAYERS)
    whole = random_model(config)
    few = {"model.layers": layers, "sampling.chips": whole.target.chips}
    small = random_model(changed(config, few))
    expected, tolerance = (
        exactness.plain_latents(small),
        exactness.TOLERANCE[whole.target.precision],
    )
    best, guess = _full_player(whole, options.batch)
    frames = options.frames or max(1, round(1000 * _SECONDS / guess))
    error, (fastest,) = exactness.worst_error(small, expected), _in_turn([best], frames)
    rows = [{"variant": "as configured", "ms": fastest, "relative_error": error}]
    if not error < tolerance:
        raise UserError(
            f"As configured, the engine is {error:.2g} from the plain path. See --check."
        )
    kept, tried = dict[str, Any](), {whole.target}
    for name, values in _VARIANTS[whole.target.platform].items():
        for value in values:
            settings, row = kept | {f"engine.{name}": value}, dict[str, Any]()
            try:
                if (model := _variant(whole, settings)).target in tried:
                    continue
                tried.add(model.target)
                row["relative_error"] = exactness.worst_error(_variant(small, settings), expected)
                player, _ = _full_player(model, options.batch)
                row["ms"], before = _in_turn([player, best], frames)
            except (UserError, jax.errors.JaxRuntimeError) as failure:
                row["verdict"] = f"cannot run: {str(failure).splitlines()[0]}"
            else:
                row |= {"of_the_best_before": row["ms"] / before, "verdict": "no faster"}
                if not row["relative_error"] < tolerance:
                    row["verdict"] = "wrong"
                elif row["ms"] < (1 - _GAIN) * before:
                    row["verdict"], kept, best, fastest = "kept", settings, player, row["ms"]
            rows.append({"variant": f"engine.{name}={value}", **row})
            _log.info("engine.%s=%s: %s.", name, value, row["verdict"])
    return {"variants": rows, "tolerance": tolerance, "best": {"settings": kept, "ms": fastest}}


def advice(settings: dict[str, Any]) -> str:
    if not settings:
        return "No variant is faster, so there is nothing to change."
    flags = " ".join(f"--config.{name}={value}" for name, value in settings.items())
    return (
        f"To keep the best, give `generate`, `play`, `evaluate` or `benchmark` {flags}\n"
        f"In Python, that is incantation_jax.load(model, settings={settings})."
    )
