"""The game of `play`, in a notebook's cell."""

import importlib.util
import os
from typing import Any

from incantation_jax.core.errors import UserError
from incantation_jax.streaming.loading import load
from incantation_jax.weights.model_folder import lasting_name


def widget(model: str | os.PathLike[str], *, hit_points: int | None = None) -> Any:
    """Returns a live game for a notebook's cell to show. It needs the extra `notebook`.

    `model` is as for `load`. A model that can count hit points has five, and 0 turns them off.
    """
    if not importlib.util.find_spec("anywidget"):
        raise UserError("A game in a notebook needs anywidget. Run: pip install anywidget")
    from incantation_jax.server.widget import GameWidget

    return GameWidget(load(model), lasting_name(model), hit_points)
