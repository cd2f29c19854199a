"""Incantation: a streaming video world model that is steered in plain language.

docs/api.md describes each of these names.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from incantation_jax.api import fit, score
    from incantation_jax.core.config import default_config, load_config
    from incantation_jax.core.errors import UserError
    from incantation_jax.media.video_output import write_video
    from incantation_jax.method.window import Noised, Window
    from incantation_jax.notebook import widget
    from incantation_jax.streaming.functional import Functional
    from incantation_jax.streaming.loading import load
    from incantation_jax.streaming.session import Session
    from incantation_jax.streaming.state_loop import Health, Observer, Policy, Tracker
    from incantation_jax.streaming.world_model import WorldModel
    from incantation_jax.text.conditioner import Conditioner
    from incantation_jax.training.ode_init import OdeInitStage
    from incantation_jax.training.self_forcing import SelfForcingStage
    from incantation_jax.training.stage import Augmentation, Stage
    from incantation_jax.training.teacher import TeacherStage
    from incantation_jax.worlds import Fight, Judge, Simulator, World, load_world

_HOMES = {
    "streaming.loading": ["load"],
    "notebook": ["widget"],
    "api": ["fit", "score"],
    "core.config": ["load_config", "default_config"],
    "media.video_output": ["write_video"],
    "core.errors": ["UserError"],
    "streaming.world_model": ["WorldModel"],
    "streaming.session": ["Session"],
    "streaming.functional": ["Functional"],
    "worlds": ["Simulator", "Fight", "World", "Judge", "load_world"],
    "training.stage": ["Stage", "Augmentation"],
    "training.teacher": ["TeacherStage"],
    "training.ode_init": ["OdeInitStage"],
    "training.self_forcing": ["SelfForcingStage"],
    "method.window": ["Window", "Noised"],
    "text.conditioner": ["Conditioner"],
    "streaming.state_loop": ["Observer", "Tracker", "Policy", "Health"],
}
__all__ = [
    "Augmentation",
    "Conditioner",
    "Fight",
    "Functional",
    "Health",
    "Judge",
    "Noised",
    "Observer",
    "OdeInitStage",
    "Policy",
    "SelfForcingStage",
    "Session",
    "Simulator",
    "Stage",
    "TeacherStage",
    "Tracker",
    "UserError",
    "Window",
    "World",
    "WorldModel",
    "default_config",
    "fit",
    "load",
    "load_config",
    "load_world",
    "score",
    "widget",
    "write_video",
]


def __getattr__(name: str) -> Any:
    """Imports a name when it is first used, so that commands which only read text need no JAX."""
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
