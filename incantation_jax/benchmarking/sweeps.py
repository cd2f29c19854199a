"""The points of a sweep over batch, window or resolution."""

import re

from incantation_jax.benchmarking.suite import Options
from incantation_jax.core.config import changed
from incantation_jax.core.errors import UserError
from incantation_jax.core.settings import Settings

_NUMBER = "[1-9][0-9]{0,4}"
_FORMS = {"batch": _NUMBER, "window": _NUMBER, "resolution": f"{_NUMBER}x{_NUMBER}"}


def points(sweep: str, config: Settings, options: Options) -> dict[str, tuple[Settings, Options]]:
    """Each value of `NAME=A,B,...` with the run that it stands for, all of them checked."""
    name, _, listed = sweep.replace(" ", "").partition("=")
    values, runs = listed.split(","), {}
    if name not in _FORMS or not all(re.fullmatch(_FORMS[name], value) for value in values):
        raise UserError(
            f"--sweep takes batch=1,2,4, window=4,7 or resolution=256x448,480x832, not {sweep!r}."
        )
    for value in values:
        changes, batch = {}, int(value) if name == "batch" else options.batch
        if name == "window":
            cap = max(config.context.cap, int(value) + 1)
            changes = {"context.recent": int(value), "context.cap": cap}
        elif name == "resolution":
            changes["data.height"], changes["data.width"] = map(int, value.split("x"))
        run = Options(options.teacher, batch, options.frames, skip_start_up=options.skip_start_up)
        runs[f"{name}={value}"] = changed(config, changes), run
    return runs
