"""Paths as users give them: a `pathlib.Path`, or an etils `epath.Path` in a bucket."""

import os
from pathlib import Path
from typing import cast

from etils import epath


def in_bucket(path: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(path)


def local_path(name: str | os.PathLike[str]) -> Path:
    """Expands `~`, which Python leaves alone, and a shell too in `--flag=~/name`."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111  Path's own raises on `~no-such-user`.
    # Path drops the dot of `./~`, after which a second call would take it for the home folder.
    return path.absolute() if path.parts[:1] == ("~",) else path


def as_path(name: str | os.PathLike[str]) -> Path:
    if not in_bucket(name):
        return local_path(name)
    import fsspec

    # By default it remembers a listing for ever, and would miss what other hosts write.
    for protocol in ("gcs", "s3", "az"):
        fsspec.config.conf.setdefault(protocol, {})["use_listings_cache"] = False
    return cast(Path, epath.Path(name))


def absolute(path: Path) -> Path:
    return path if in_bucket(path) else path.resolve()


def get_cache_directory() -> Path:
    """Returns the directory for downloads and compiled programs, which can be deleted."""
    return local_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "incantation_jax"


def is_file(path: Path) -> bool:
    return path.exists() and not path.is_dir()
