"""The processes of one run. Host 0 leads: it alone writes what is not sharded.

With several hosts, each must call the functions here in the same order.
"""

import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from incantation_jax.core.errors import UserError


def join(coordinator: str | None, count: int | None, index: int | None) -> None:
    """Connects to the other hosts. Without arguments, JAX finds them on a TPU pod or in Slurm."""
    # That service would take SIGTERM for itself, and the training loop has its own answer to it.
    jax.config.update("jax_enable_preemption_service", False)
    named: dict[str, Any] = {"cluster_detection_method": "deactivate"} if coordinator else {}
    if coordinator and coordinator.startswith(("127.", "localhost:")):
        named["coordinator_bind_address"] = coordinator  # Or it would listen on every interface.
    try:
        jax.distributed.initialize(coordinator, count, index, **named)
    except ValueError as error:
        raise UserError(
            f"The other hosts were not found ({error}). Outside a TPU pod or Slurm, name them "
            "with --coordinator, --hosts and --host-index."
        ) from None
    if not is_leader():
        logging.getLogger("incantation_jax").setLevel(logging.ERROR)


def is_leader() -> bool:
    return jax.process_index() == 0


def anywhere(flag: bool) -> bool:
    """Whether any host says so. It returns once all have been asked."""
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.array(flag)).any())


def together[Result](work: Callable[[], Result]) -> Result:
    """Runs `work` on every host. If it fails on one, all stop, and none is left waiting."""
    try:
        result = work()
    except Exception:
        anywhere(True)
        raise
    if anywhere(False):
        raise UserError("Another host has stopped; its message says why.")
    return result


def on_leader[Result](work: Callable[[], Result]) -> Result | None:
    return together(lambda: work() if is_leader() else None)


def from_leader(values: np.ndarray) -> np.ndarray:
    if jax.process_count() == 1:
        return values
    return np.asarray(multihost_utils.broadcast_one_to_all(values))


def to_leader(tree: Any) -> Any:
    """Sharded arrays in the leader's own memory. The other hosts get nothing."""

    def gather(array: jax.Array) -> np.ndarray | None:
        if array.is_fully_addressable:
            return np.asarray(array)
        # A layer at a time, since each passes whole through every device.
        parts = [array[i : i + 1] for i in range(len(array))] if array.ndim == 3 else [array]
        whole = [multihost_utils.process_allgather(part, tiled=True) for part in parts]
        return np.concatenate(whole) if is_leader() else None

    return jax.tree.map(gather, tree)
