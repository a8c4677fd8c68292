"""Errors that are meant for the user, and the wording they share."""

import difflib
import re
from collections.abc import Iterable


class TrtflowError(Exception):
    """A failure whose message says the cause and the remedy, so it needs no traceback."""


class TransientError(TrtflowError):
    """A failure that the same run may not meet again, such as a crash or a lack of memory."""


class OutOfResources(TransientError):
    """Memory, disk or time ran out, which says nothing of the work that was being done."""


class CannotRun(TrtflowError):
    """The reference's runtime refuses the graph, or these inputs."""


class InputError(TrtflowError, ValueError):
    """An engine was called with a wrong name, type or shape."""


class Rejected(TrtflowError):
    """A stage's verdict is no; `evidence` is the artifact that shows why, kept in the result."""

    def __init__(self, message: str, evidence: object = None) -> None:
        super().__init__(message)
        self.evidence = evidence


def listed(names: Iterable[object], most: int = 20) -> str:
    items = [str(name) for name in names]
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more if items else "none"


def unknown(what: str, name: str, known: Iterable[str]) -> str:
    """Say that `name` does not exist, with the closest real name and the rest."""
    by_lower = {item.lower(): item for item in known}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.5)
    hint = f' Did you mean "{by_lower[close[0]]}"?' if close else ""
    return f'unknown {what} "{name}".{hint}\n  Known: {listed(by_lower.values(), 30)}'


def describe(error: BaseException) -> str:
    if isinstance(error, TrtflowError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def lacks_memory(text: str) -> bool:
    """Whether native code's message says that an allocation failed."""
    return bool(
        re.search("out ?of ?memory|bad_alloc|fail\\w* to allocate|cannot allocate", text, re.I)
    )


def apart_from(bound: float, value: float, digits: int) -> str:
    """A value with at least these digits, and as many more as tell it from the bound."""
    spellings = (f"{value:.{count}g}" for count in range(digits, 17))
    side = value > bound
    is_apart = (
        text for text in spellings if float(text) != bound and (float(text) > bound) == side
    )
    return next(is_apart, f"{value:.17g}")
