"""Refusing what cannot fit on a disk, before hours are spent on making it."""

import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from incantation_jax.core.errors import UserError
from incantation_jax.core.paths import in_bucket


def _existing(path: Path) -> Path:
    """The nearest folder on the disk that `path` is written to. A bucket's files are staged."""
    if in_bucket(path):
        return Path(tempfile.gettempdir())
    return next(each for each in (path.absolute(), *path.absolute().parents) if each.exists())


def supports_hard_links(directory: Path) -> bool:
    """Tests the file system of `directory`. Buckets, their FUSE mounts and FAT have no links."""
    if in_bucket(directory):
        return False
    try:
        with tempfile.TemporaryDirectory(dir=_existing(directory)) as scratch:
            (source := Path(scratch, "source")).touch()
            Path(scratch, "link").hardlink_to(source)
    except OSError:
        return False
    return True


def require_room(what: str, needs: Iterable[tuple[Path, int]], advice: str) -> None:
    """`needs` are paths with the bytes to be written there. Those on one disk are added up."""
    by_disk: dict[int, tuple[Path, int]] = {}
    for path, size in needs:
        disk = (folder := _existing(path)).stat().st_dev
        folder, before = by_disk.get(disk, (folder, 0))
        by_disk[disk] = folder, before + size
    for folder, needed in by_disk.values():
        if needed > (free := shutil.disk_usage(folder).free):
            raise UserError(
                f"{what} needs about {needed / 1e9:,.3g} GB on the disk of {folder}, which has "
                f"{free / 1e9:,.3g} GB free. {advice}"
            )
