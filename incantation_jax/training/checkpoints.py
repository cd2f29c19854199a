"""One stage's checkpoints, written by orbax in the background: the newest few, and the best."""

import contextlib
import functools
import glob
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint import checkpoint_managers as policies

from incantation_jax.core.errors import UserError
from incantation_jax.core.paths import absolute
from incantation_jax.runtime import files, hosts, stored

FORMAT_VERSION = 1
_CHECKSUM = "checksum"
_UNSCORED = 1e30
# The statuses by which XLA and TensorStore blame this machine or its network, and not the file.
_PASSING = re.compile(
    "RESOURCE_EXHAUSTED|PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE|DEADLINE_EXCEEDED"
    "|Input/output error|Out of memory"
)

Shapes = dict[str, tuple[int, ...]]
_log = logging.getLogger(__name__)


def _by_name(state: Any) -> dict[str, Any]:
    """Arrays under their paths, so that a checkpoint does not depend on the containers' types."""
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _compute_checksum(arrays: dict[str, jax.Array]) -> jax.Array:
    """Integer sums wrap and commute, so this is the same on any mesh. Orbax checks no values."""
    bits = (jax.lax.bitcast_convert_type(array, jnp.uint32) for array in arrays.values())
    return sum((each.sum(dtype=jnp.uint32) for each in bits), jnp.uint32(0))


def _cause(error: BaseException) -> str:
    return " ".join(str(error).split())[:300]


def _require_lasting(checkpoint: Path, error: BaseException | None) -> None:
    """Stops the run if `error` says nothing against the checkpoint, as a lack of memory does."""
    while error is not None:
        is_missing = isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError)
        is_systems = isinstance(error, OSError | MemoryError) and not is_missing
        if is_systems or _PASSING.search(str(error)):
            raise UserError(
                f"{checkpoint} could not be read just now, and is left as it is: "
                f"{_cause(error) or type(error).__name__}"
            )
        error = error.__cause__


def _arrays_of(checkpoint: Path) -> epath.Path:
    return epath.Path(absolute(checkpoint) / "default")


@functools.cache
def _make_globs_literal() -> None:
    """Orbax finds a save's parts by etils' glob, which reads the folder's own name as a pattern.

    It then skips the merging of those parts without an error, and the checkpoint cannot be read.
    """
    kind: Any = type(epath.Path())
    as_pattern = kind.glob
    kind.glob = lambda folder, pattern: as_pattern(kind(glob.escape(str(folder))), pattern)


def _merge_if_skipped(checkpoint: Path) -> None:
    """Version 0.3.0 left its checkpoints unmerged in a folder such as `run[1]`."""
    arrays = _arrays_of(checkpoint)
    if (arrays / "ocdbt.process_0").exists() and not (arrays / "manifest.ocdbt").exists():
        with contextlib.suppress(Exception):  # If it is damaged too, reading it will say so.
            ocp.StandardCheckpointHandler().finalize(arrays)


def shapes_of(state: Any) -> Shapes:
    return {name: tuple(array.shape) for name, array in _by_name(state).items()}


def shapes_in(checkpoint: Path) -> Shapes | None:
    """Reads the shapes of a checkpoint's state, or returns None if it is too damaged to say."""
    try:
        arrays = ocp.StandardCheckpointHandler().metadata(_arrays_of(checkpoint)).tree
        return {name: tuple(arrays[name].shape) for name in arrays.keys() - {_CHECKSUM}} or None
    except Exception as error:
        _require_lasting(checkpoint, error)
        return None


def move_aside(checkpoint: Path) -> None:
    stage = checkpoint.parent
    aside = stage.parent.parent / "damaged"
    names = (f"{number}-{stage.name}-{checkpoint.name}" for number in itertools.count(1))
    files.move(checkpoint, aside / next(name for name in names if not (aside / name).exists()))


def _describes_itself(checkpoint: Path) -> bool:
    try:
        for name in ("_CHECKPOINT_METADATA", "metrics/metrics"):
            if (checkpoint / name).exists():
                json.loads((checkpoint / name).read_bytes())
    except ValueError:
        _log.warning("The checkpoint %s is damaged. Its description is not JSON.", checkpoint)
        return False
    return True


class Checkpoints:
    def __init__(
        self, folder: Path, keep: int, ranking: str = "score", jit: Callable[..., Any] = jax.jit
    ) -> None:
        """Scores are stored under the name `ranking`, and those of another name do not compete."""
        self._ranking, self._compute_checksum = ranking, jit(_compute_checksum)

        def score(metrics: Any) -> float:
            return float(metrics.get(ranking, _UNSCORED))

        best = policies.BestN(
            get_metric_fn=score, reverse=True, n=1, keep_checkpoints_without_metrics=False
        )
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(n=keep), best]),
            best_fn=score,
            best_mode="min",
            cleanup_tmp_directories=True,
            save_root_metadata=False,
        )
        self._folder, record = absolute(folder), folder / "checkpoints.json"
        if hosts.anywhere(not record.exists()):
            hosts.on_leader(lambda: files.write_json(record, {"format_version": FORMAT_VERSION}))
        stored.read(stored.Description, record, "folder of checkpoints", FORMAT_VERSION)
        if glob.escape(str(self._folder)) != str(self._folder):
            _make_globs_literal()
        hosts.on_leader(self._screen)
        self._manager = ocp.CheckpointManager(self._folder, options=options)

    def _screen(self) -> None:
        """Orbax cannot open a folder in which any checkpoint's description is damaged."""
        steps = [int(path.name) for path in files.children(self._folder) if path.name.isdecimal()]
        damaged = [step for step in steps if not _describes_itself(self._folder / str(step))]
        if damaged and damaged == steps:
            raise self._none_sound()
        self._move_aside(damaged)
        for step in steps:
            _merge_if_skipped(self._folder / str(step))

    def _none_sound(self) -> UserError:
        return UserError(
            f"No checkpoint in {self._folder} can be read. Move it away to start again."
        )

    @property
    def best_step(self) -> int | None:
        """The step whose checkpoint has the lowest score, if any has a score."""
        with self._saving():
            self._manager.wait_until_finished()
        step = self._manager.best_step()
        metrics = None if step is None else self._manager.metrics(step)
        return step if metrics and metrics.get(self._ranking, _UNSCORED) < _UNSCORED else None

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore have no common class of error.
            raise UserError(
                f"A checkpoint could not be saved in {self._folder}; those before it are kept. "
                f"Is the disk full? {_cause(error)}"
            ) from error

    def save(self, step: int, state: Any, score: float | None) -> None:
        """Returns once the state has left the devices."""
        arrays = _by_name(state)
        # Awaited, or CPU hosts could run its collectives and orbax's in different orders.
        arrays[_CHECKSUM] = self._compute_checksum(arrays).block_until_ready()
        metrics = {self._ranking: _UNSCORED if score is None else score}
        with self._saving():
            self._manager.save(
                step, args=ocp.args.StandardSave(arrays), metrics=metrics, force=True
            )

    def read(self, step: int, abstract: Any) -> Any | None:
        """The state, read straight into the shardings of `abstract`. None if it is damaged."""
        wanted, folder = _by_name(abstract), self._folder / str(step)
        everywhere = next(iter(wanted.values())).sharding.update(spec=jax.P())
        target = wanted | {_CHECKSUM: jax.ShapeDtypeStruct((), np.uint32, sharding=everywhere)}

        def restore() -> tuple[Any, str]:
            try:
                # The handler alone, which does not wait for hosts whose reading may have failed.
                handler, wishes = ocp.StandardCheckpointHandler(), ocp.args.StandardRestore(target)
                return handler.restore(_arrays_of(folder), args=wishes), ""
            except Exception as error:
                _require_lasting(folder, error)
                return None, _cause(error) or type(error).__name__

        arrays, fault = hosts.together(restore)
        if hosts.anywhere(bool(fault)):
            fault = fault or "Another host could not read its part."
        elif int(arrays.pop(_CHECKSUM)) != int(self._compute_checksum(arrays)):
            fault = "Its values do not match their checksum."
        if fault:
            _log.warning("The checkpoint %s is damaged. %s", folder, fault)
            return None
        return jax.tree.unflatten(jax.tree.structure(abstract), [arrays[name] for name in wanted])

    def resume(self, abstract: Any) -> tuple[int, Any | None]:
        """The newest sound step and its state, or (0, None). Damaged ones are moved aside."""
        steps = sorted(self._manager.all_steps(), reverse=True)
        for index, step in enumerate(steps):
            if (state := self.read(step, abstract)) is not None:
                if index:
                    hosts.on_leader(functools.partial(self._move_aside, steps[:index]))
                    self._manager.reload()
                _log.info("Resuming from step %d.", step)
                return step, state
        if steps:
            raise self._none_sound()
        return 0, None

    def _move_aside(self, steps: list[int]) -> None:
        for step in steps:
            move_aside(self._folder / str(step))

    def close(self) -> None:
        with self._saving():
            self._manager.close()
