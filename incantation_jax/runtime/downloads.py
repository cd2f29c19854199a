"""Downloads: from the model hub with progress that other threads can read, and from pinned URLs."""

import http.client
import logging
import shutil
import urllib.request
from pathlib import Path
from typing import Any

from incantation_jax.core.errors import UserError
from incantation_jax.runtime import files

_TIMEOUT_SECONDS = 20
_under_way: dict[object, tuple[int, int]] = {}
_log = logging.getLogger(__name__)


class DownloadError(UserError):
    """A file could not be downloaded, or arrived with other contents than expected."""


def download_verified(url: str, sha256: str, path: Path) -> None:
    """Downloads `url` to `path`, unless `path` already has the digest `sha256`."""
    if path.is_file() and files.digest(path) == sha256:
        return
    _log.info("Downloading %s.", url)
    try:
        with files.staged(path) as temporary_path:
            with (
                urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
                temporary_path.open("wb") as file,
            ):
                shutil.copyfileobj(response, file)
            if (actual := files.digest(temporary_path)) != sha256:
                raise DownloadError(f"{url} arrived with SHA-256 {actual}, not {sha256}.")
    except (OSError, http.client.HTTPException) as error:
        raise DownloadError(f"{url} could not be downloaded: {error}.") from None


def progress() -> tuple[int, int] | None:
    """The bytes that have arrived of the largest file under way, and all that it has."""
    return max(_under_way.copy().values(), key=lambda each: each[::-1], default=None)


def from_hub(repository: str, filename: str) -> Path:
    import huggingface_hub  # Here, so that a local folder needs no hub client.
    from huggingface_hub.utils.tqdm import tqdm

    class Counting(tqdm):
        """Keeps its own count, since a bar with no terminal to draw on keeps none."""

        def __init__(self, *given: Any, **named: Any) -> None:
            super().__init__(*given, **named)
            self.arrived = named.get("initial", 0)

        def update(self, n: float | None = 1) -> None:
            super().update(n)
            self.arrived += int(n or 0)
            if self.total:
                _under_way[Counting] = self.arrived, self.total

    try:
        return Path(huggingface_hub.hf_hub_download(repository, filename, tqdm_class=Counting))
    finally:
        _under_way.pop(Counting, None)
