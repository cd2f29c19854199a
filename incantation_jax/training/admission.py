"""What is refused before a run changes its folder, or spends hours on its data."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from etils import epath
from jax.sharding import Mesh

from incantation_jax.core import outside
from incantation_jax.core.errors import UserError
from incantation_jax.core.paths import in_bucket
from incantation_jax.core.settings import Settings
from incantation_jax.nn.hit_reader import LEARNT
from incantation_jax.runtime import disk, memory
from incantation_jax.streaming import state_loop
from incantation_jax.text import conditioner
from incantation_jax.training import checkpoints, observer
from incantation_jax.training import workdir as folders
from incantation_jax.training.phases import Phase
from incantation_jax.weights import build
from incantation_jax.worlds import Judge


def require_memory(phase: Phase, mesh: Mesh) -> None:
    phase.check(mesh.size)
    held = phase.arguments(mesh), build.abstract_codec_params(phase.config)
    memory.require_room(
        f"The {phase.stage} stage, before its activations,",
        memory.tree_bytes((held, phase.sharded(mesh, phase.learnt()))),  # And one gradient.
        "Shard it over more devices; `plan` says how many.",
        sharers=jax.local_device_count(),
    )


def require_named_code(config: Settings) -> None:
    """Imports the judge and the state loop now, since nothing needs them until training ends."""
    if config.evaluation.judge:
        outside.load(config.evaluation.judge, "evaluation.judge", Judge)
    if config.state.observer == LEARNT:
        observer.fight_of(config)
    elif config.state.observer:
        outside.load(config.state.observer, "state.observer", state_loop.Observer)
    state_loop.tracker_and_policy(config.state, "")


def _whole_bytes(tree: Any) -> int:
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in jax.tree.leaves(tree))


def _count_text_table_disk_bytes(phases: Sequence[Phase], workdir: Path, new_bytes: int) -> int:
    """Returns the local disk space that the text table and its copies have yet to take."""
    path = epath.Path(workdir / conditioner.FILE)
    table_bytes = new_bytes or (path.stat().length if path.exists() else 0)
    if in_bucket(workdir):  # The open local copy, and that in the model directory being uploaded.
        return 2 * table_bytes
    if not table_bytes or disk.supports_hard_links(workdir):
        return new_bytes
    return new_bytes + table_bytes * sum(1 + (each.name in folders.BEST_MODELS) for each in phases)


def require_disk(
    phases: Sequence[Phase], mesh: Mesh, workdir: Path, new_table_bytes: int = 0
) -> None:
    """Checks for space for the remaining model directories, checkpoints and text tables.

    `new_table_bytes` is the size of a text table that has yet to be written.
    """
    models, kept, in_flight = [0], 0, 0
    for phase in phases:
        log, state = phase.config.log, _whole_bytes(phase.arguments(mesh).state)
        saves = math.ceil(phase.settings.steps / log.checkpoint_every)
        saved = len(folders.saved_steps(workdir, phase.name))
        parts = build.abstract_params(phase.config), build.abstract_codec_params(phase.config)
        models.append(_whole_bytes(parts))
        kept += state * max(0, min(saves, log.checkpoints_kept) - saved)
        in_flight = max(in_flight, state * (saves > log.checkpoints_kept))
    # Checkpoints go straight to a bucket, and each model folder passes through this machine.
    needed = max(models) if in_bucket(workdir) else sum(models) + kept + in_flight
    needed += (table_bytes := _count_text_table_disk_bytes(phases, workdir, new_table_bytes))
    advice = "Free some, or choose another --workdir or a smaller log.checkpoints_kept."
    if in_bucket(workdir):
        advice = "Free some, or name another temporary folder in TMPDIR."
    if table_bytes:
        advice = f"The text table takes {table_bytes / 1e9:,.3g} GB of that. {advice}"
    disk.require_room("This run", [(workdir, needed)], advice)


def _optimizers(shapes: checkpoints.Shapes) -> dict[str, str]:
    """Which optimiser each of a stage's settings names, by the arrays that hold its state."""
    found: dict[str, str] = {}
    for name in shapes:
        if "optimizer_state" in name:
            setting = "critic_optimizer" if name.startswith("critic") else "optimizer"
            found[setting] = "muon" if "muon" in name else found.get(setting, "adamw")
    return found


def require_same_state(phase: Phase, mesh: Mesh, workdir: Path) -> None:
    """A sound checkpoint of another optimiser could not be read, and must not pass for damaged."""
    wanted = checkpoints.shapes_of(phase.arguments(mesh).state)
    for checkpoint in folders.saved_steps(workdir, phase.name):
        if (saved := checkpoints.shapes_in(checkpoint)) in (None, wanted):
            continue
        assert saved is not None
        then, now = _optimizers(saved), _optimizers(wanted)
        changed = [
            f"{phase.stage}.{setting}.name was {name!r} and is now {now[setting]!r}"
            for setting, name in then.items()
            if now.get(setting, name) != name
        ]
        first = min(saved.items() ^ wanted.items())[0]
        cause = "; ".join(changed) or f"they differ at {first}, as under another version of optax"
        raise UserError(
            f"{checkpoint} holds another state than this run needs: {cause}. Put that back, or "
            f"move {checkpoint.parent} away to start the stage again."
        )
