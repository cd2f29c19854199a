"""XLA's persistent cache, which spares a second run the compiling of the first."""

import contextlib
from collections.abc import Iterator

import jax
from jax.experimental.compilation_cache import compilation_cache

from incantation_jax.core.paths import get_cache_directory


@contextlib.contextmanager
def kept_in(folder: str) -> Iterator[None]:
    settings = {
        "jax_compilation_cache_dir": folder,
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: getattr(jax.config, name) for name in settings}

    def apply(values: dict[str, object]) -> None:
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    apply(settings)
    try:
        yield
    finally:
        apply(before)


def for_commands() -> contextlib.AbstractContextManager[None]:
    """Uses the user's cache directory, unless JAX's own is set, or is empty to disable caching.

    Several hosts need a shared directory, which only the user can name: only process 0 writes
    entries, and GPU processes autotune together, so they must all hit or all miss.
    """
    if jax.config.jax_compilation_cache_dir is not None or jax.distributed.is_initialized():
        return contextlib.nullcontext()
    return kept_in(str(get_cache_directory() / "xla"))
