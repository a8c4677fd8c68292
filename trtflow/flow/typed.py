"""Turning plain config values into annotated types, with errors that name the key."""

import dataclasses
import importlib
import inspect
import re
import sys
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    TypeAdapter,
    ValidationError,
)

from trtflow.system.errors import TrtflowError, describe, unknown

FUNCTION = re.compile(r"[^\W\d][\w.]*[.:][^\W\d]\w*")
"""How `locate` takes a name."""
REQUIRED = inspect.Parameter.empty
AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


def _whole_size(value: object) -> object:
    """Pydantic reads the start of a size and drops the rest, so 1<<30 would be one byte."""
    if isinstance(value, str) and not re.fullmatch(r"\s*[\d.]+\s*[a-zA-Z]*\s*", value):
        raise ValueError("give bytes, or a number and a unit, such as 4GiB")
    return value


def _possible_size(size: int) -> int:
    if size >= 2**50:
        raise ValueError("that is over a petabyte")
    return int(size)


Size = Annotated[ByteSize, BeforeValidator(_whole_size), AfterValidator(_possible_size)]


@dataclass(frozen=True)
class Setting:
    """Declared as `name: Annotated[type, "help"] = default`, in a stage or a dataclass."""

    name: str
    annotation: Any
    default: Any

    @property
    def type(self) -> Any:
        annotated = typing.get_origin(self.annotation) is Annotated
        return self.annotation.__origin__ if annotated else self.annotation

    @property
    def help(self) -> str:
        notes = getattr(self.annotation, "__metadata__", ())
        return next((note for note in notes if isinstance(note, str)), "")


def settings_of(owner: Any) -> dict[str, Setting]:
    """A dataclass's fields, or a function's keyword-only parameters.

    `**options: Annotated[Any, Options]` stands for the fields of the dataclass `Options`.
    """
    hints = typing.get_type_hints(owner, include_extras=True)
    settings = {}
    if dataclasses.is_dataclass(owner):
        for field in dataclasses.fields(owner):
            default = REQUIRED if field.default is dataclasses.MISSING else field.default
            if field.default_factory is not dataclasses.MISSING:
                default = field.default_factory()
            key = field.name.removesuffix("_")  # a keyword, such as `from`, can't name a field
            settings[key] = Setting(field.name, hints[field.name], default)
    else:
        for name, parameter in inspect.signature(owner).parameters.items():
            if parameter.kind is parameter.KEYWORD_ONLY:
                settings[name] = Setting(name, hints.get(name, Any), parameter.default)
            elif parameter.kind is parameter.VAR_KEYWORD:
                notes = getattr(hints.get(name), "__metadata__", ())
                for options in filter(dataclasses.is_dataclass, notes):
                    settings |= settings_of(options)
    return settings


def leaves(owner: Any, prefix: str = "") -> Iterator[tuple[str, Setting]]:
    """Every setting under its dotted key."""
    for name, setting in settings_of(owner).items():
        if dataclasses.is_dataclass(setting.type):
            yield from leaves(setting.type, f"{prefix}{name}.")
        else:
            yield prefix + name, setting


def check(owner: Any, values: object, prefix: str = "") -> dict[str, Any]:
    """All of `owner`'s settings, typed: those in `values`, and the defaults."""
    settings = settings_of(owner)
    if not isinstance(values, Mapping):
        example = prefix + next(iter(settings), "NAME")
        raise TrtflowError(f"{prefix[:-1]} is a group of settings, such as {example}: {values!r}")
    for name in values:
        if name not in settings:
            known = [prefix + key for key in settings]
            raise TrtflowError(unknown("setting", f"{prefix}{name}", known))
    checked = {}
    for name, setting in settings.items():
        if name in values:
            checked[setting.name] = _convert(setting, values[name], prefix + name)
        elif setting.default is REQUIRED:
            raise TrtflowError(f"{prefix}{name} has no default. Give it:  +{prefix}{name}=VALUE")
        else:
            checked[setting.name] = setting.default
    return checked


def _convert(setting: Setting, value: Any, key: str) -> Any:
    if dataclasses.is_dataclass(setting.type) and isinstance(setting.type, type):
        return setting.type(**check(setting.type, value, f"{key}."))
    if value is None and setting.default == ():
        return ()
    if typing.get_origin(setting.type) is tuple and value is not None:
        value = value if isinstance(value, list | tuple) else [value]
        item = typing.get_args(setting.type)[0]
        if dataclasses.is_dataclass(item):
            one = Setting(setting.name, item, REQUIRED)
            return tuple(_convert(one, each, f"{key}.{i}") for i, each in enumerate(value))
    try:
        config = ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)
        checked = TypeAdapter(setting.annotation, config=config).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise TrtflowError(f"{key}={value!r}: {problem}.\n  {setting.help}".rstrip()) from None
    if isinstance(checked, tuple) and checked and isinstance(checked[0], Path):
        return tuple(path.expanduser() for path in checked)
    return checked.expanduser() if isinstance(checked, Path) else checked


def locate(target: str) -> Any:
    """The function that `module.name` or `module:name` names; the working folder is searched."""
    module_name, _, name = target.replace(":", ".").rpartition(".")
    if not module_name or target.startswith("."):
        raise TrtflowError(f'"{target}" does not name a function. Write it as module.function')
    if not module_name.startswith("trtflow."):
        importlib.invalidate_caches()
        if "" not in sys.path and str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise TrtflowError(f'cannot import "{target}": {describe(error)}') from error
    if not callable(getattr(module, name, None)):
        functions = [key for key, item in vars(module).items() if inspect.isfunction(item)]
        raise TrtflowError(unknown(f"function in {module_name}", name, functions))
    return getattr(module, name)
