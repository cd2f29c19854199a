"""What commands show as a message, without a traceback."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class UserError(Exception):
    """Something the user can put right. The message names the place and the cause."""


class Stopped(Exception):
    """A run was asked to end, and has saved itself."""


@contextlib.contextmanager
def noting(faults: list[str] | None, place: str = "") -> Iterator[None]:
    """Adds a mistake inside the block to `faults`, and goes on. Without a list, it is raised."""
    try:
        yield
    except UserError as error:
        message = f"{place}: {error}" if place else str(error)
        if faults is None:
            raise UserError(message) from None
        faults.append(message)


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a name that is not among `known`, with the likeliest intended one."""
    names = list(known)
    close = difflib.get_close_matches(name, names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return UserError(f"Unknown {kind} {name!r}.{hint} Known: {', '.join(names)}.")
