"""A stage is a plain function; its signature says what it takes, gives and can be set to."""

import inspect
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from trtflow.flow.typed import check, locate, settings_of
from trtflow.system import secrets
from trtflow.system.errors import TrtflowError

F = typing.TypeVar("F", bound=Callable[..., Any])
RESERVED = ("_target_", "after", "before", "cache")


class Skipped(Exception):
    """Raised by a stage that has nothing to do, with the reason."""


@dataclass(frozen=True)
class Need:
    kind: type
    optional: bool


@dataclass(frozen=True)
class Stage:
    name: str
    function: Callable[..., Any]
    takes: tuple[Need, ...]
    gives: tuple[type, ...]
    settings: Mapping[str, Any]
    cache: bool = False
    prechecks: tuple["Stage", ...] = ()
    head_start: "Stage | None" = None

    @classmethod
    def from_config(cls, name: str, config: Mapping[str, Any]) -> "Stage":
        function = locate(str(config["_target_"]))
        takes = _takes(name, function)
        settings = typed_settings(name, function, config)
        gives = _kinds(typing.get_type_hints(function).get("return"))

        def helper(part: Callable[..., Any]) -> "Stage":
            own = {key: settings[key] for key in settings_of(part)}
            return cls(name, part, _takes(name, part), (), own)

        prechecks = tuple(map(helper, getattr(function, "prechecks", ())))
        head_start = helper(function.head_start) if hasattr(function, "head_start") else None
        is_cached = config.get("cache") is True
        return cls(name, function, takes, gives, settings, is_cached, prechecks, head_start)

    def lacks(self, artifacts: Mapping[type, Any]) -> type | None:
        """The first artifact that it can't do without, and that is not among these."""
        required = (need.kind for need in self.takes if not need.optional)
        return next((kind for kind in required if kind not in artifacts), None)

    def arguments(self, artifacts: Mapping[type, Any]) -> list[Any]:
        return [artifacts.get(need.kind) for need in self.takes]


def prechecked(*checks: Callable[..., None]) -> Callable[[F], F]:
    """Give a stage checks that run as soon as the artifacts that they take exist.

    They are written like stages, with some of its settings. A mistake then costs no build.
    """

    def decorate(function: F) -> F:
        function.prechecks = checks  # type: ignore[attr-defined]
        return function

    return decorate


def with_head_start(work: Callable[..., Iterator[None]]) -> Callable[[F], F]:
    """Give a stage work that is done ahead, in the time that an earlier one waits for a builder.

    It is written like a stage, yields after each step, and may be dropped at any of them.
    """

    def decorate(function: F) -> F:
        function.head_start = work  # type: ignore[attr-defined]
        return function

    return decorate


def _takes(name: str, function: Callable[..., Any]) -> tuple[Need, ...]:
    try:
        hints = typing.get_type_hints(function)
    except NameError as error:
        raise TrtflowError(f"stages.{name}: cannot read an annotation: {error}") from None
    takes = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            kinds = _kinds(hints.get(parameter.name))
            if len(kinds) != 1 or kinds[0].__module__ in ("builtins", "pathlib"):
                raise TrtflowError(
                    f'stages.{name}: parameter "{parameter.name}" is not an artifact.\n'
                    "  Annotate it with the artifact that it takes, such as Engine, or put it"
                    " after `*` to make it a setting."
                )
            takes.append(Need(kinds[0], type(None) in typing.get_args(hints[parameter.name])))
    return tuple(takes)


def typed_settings(
    name: str, function: Callable[..., Any], config: Mapping[str, Any]
) -> dict[str, Any]:
    given = {key: secrets.reveal(value) for key, value in config.items() if key not in RESERVED}
    for key in (key for key, value in given.items() if secrets.is_lost(value)):
        raise TrtflowError(
            f"stages.{name}.{key} held a secret, which was not saved. Give it again."
        )
    return check(function, given, f"stages.{name}.")


def _kinds(annotation: Any) -> tuple[type, ...]:
    """The classes in `A`, `A | None` or `tuple[A, B]`."""
    if typing.get_origin(annotation) in (tuple, typing.Union, types.UnionType):
        return tuple(kind for part in typing.get_args(annotation) for kind in _kinds(part))
    return (annotation,) if isinstance(annotation, type) and annotation is not type(None) else ()
