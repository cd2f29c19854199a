"""Refuses a command that could not work on a TPU slice, before one is paid for.

    python launch/preflight.py TYPE SLICES MOUNTED train --config wan5b ...

MOUNTED is a folder that every worker has, or is empty. This reads nothing from a bucket.
"""

import contextlib
import sys
from pathlib import Path

from incantation_jax import cli, prepare, train
from incantation_jax.core.config import config_file, flat
from incantation_jax.core.errors import UserError
from incantation_jax.core.paths import as_path, local_path
from incantation_jax.core.settings import Settings
from incantation_jax.data import filming
from incantation_jax.runtime import chips, files
from incantation_jax.training.phases import phases
from incantation_jax.weights.model_folder import is_shipped

_ROOT = Path(__file__).resolve().parents[1]


def _places(given: dict[str, object], config: Settings) -> dict[str, object]:
    """Every folder and file that the command names, by the flag that sets it."""
    found = {f"--{n}": given.get(n) for n in ("out", "workdir", "data", "manifest", "labels")}
    if "workdir" in given:
        found["--workdir"] = given["workdir"] or "runs"
    found["--config.pretrained.folder"] = config.pretrained.folder
    if not is_shipped(config.pretrained.model):
        found["--config.pretrained.model"] = config.pretrained.model
    for name in ("pretrained.source", "text.encoder"):  # Either may be a name on the hub.
        if (place := flat(config)[name]) and local_path(place).is_dir():
            found[f"--config.{name}"] = place
    return {flag: place for flag, place in found.items() if place}


def main() -> None:
    kind, slices, mounted, verb, *words = sys.argv[1:]
    args, config = cli.parse_with_config({"train": train, "prepare": prepare}[verb].flags(), words)
    if (
        Path(args.config).is_absolute()
        or _ROOT / "configs" not in config_file(args.config).resolve().parents
    ):
        raise UserError(
            f"--config: only configs/ is copied to the workers, so put {args.config} there."
        )
    for flag, place in _places(vars(args), config).items():
        if flag in ("--out", "--workdir"):
            files.require_literal(as_path(str(place)))
        is_mounted = mounted and Path(str(place)).is_relative_to(mounted)
        if not (is_mounted or str(place).startswith("gs://")):
            raise UserError(
                f"{flag} is {place}, which the workers do not share, and which would not outlast "
                f"the slice. Give a path in a bucket: {flag}=gs://BUCKET/NAME"
            )
    makes_data = not (args.manifest or getattr(args, "data", None))
    if makes_data and filming.is_filmed(config) and not mounted:
        raise UserError(
            f"{config.data.world} is filmed into a local folder. Prepare it here, copy the data "
            "to a bucket, and pass that as --data."
        )
    if verb == "prepare" and makes_data and not config.data.world:
        raise UserError("This config has no built-in world, so `prepare` needs a --manifest.")
    topology = None
    with contextlib.suppress(UserError):  # Clouds rent chips that `plan` does not know.
        topology = chips.read_topology(f"{slices}x{kind}")
    for phase in phases(config) if topology and verb == "train" else ():
        if args.stage in (None, phase.stage):
            phase.check(topology.chips)


if __name__ == "__main__":
    cli.run(main)
