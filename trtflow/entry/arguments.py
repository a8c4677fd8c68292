"""Preparing what a user types, on the command line or in Python, before Hydra sees it."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtflow.flow import secrets
from trtflow.flow.errors import TrtflowError, unknown

_FLAGS = {
    "-m": "multirun",
    "--multirun": "multirun",
    "-h": "help",
    "--help": "help",
    "-c": "cfg",
    "--cfg": "cfg",
    "--version": "version",
}
# Paths, URIs and ids: taken as typed, whatever Hydra's grammar would make of them.
_TEXT_KEYS = re.compile(
    r"model|engine|run|data|config|pipeline|resume|register|output_dir|baseline"
    r"|cache\.dir|tracking\.(uri|experiment)|.*[._](file|dir|path|table|name)"
)
_SHAPE_KEYS = re.compile(r"(.*\.)?(shapes\.(min|opt|max)|trt_profile_\w+_shapes)")


@dataclass(frozen=True)
class Arguments:
    flags: frozenset[str]
    overrides: tuple[str, ...]
    """In Hydra's grammar, with secrets hidden."""


def prepare(words: Iterable[str], *, multirun: bool = False) -> Arguments:
    if isinstance(words, str):
        raise TrtflowError(
            'pass the overrides as a list, such as ["model=m.onnx", "precision=fp16"]'
        )
    flags, rest = {"multirun"} if multirun else set(), []
    for word in map(str, words):
        if word.startswith("-"):
            if word not in _FLAGS:
                hint = "\n  Settings are written as KEY=VALUE, such as model=FILE"
                raise TrtflowError(unknown("flag", secrets.scrub(word), _FLAGS) + hint)
            flags.add(_FLAGS[word])
        elif not (word == "job" and "cfg" in flags):  # Hydra's spelling is --cfg job
            rest.append(word)
    return Arguments(frozenset(flags), tuple(_override(word, "multirun" in flags) for word in rest))


def _override(word: str, multirun: bool) -> str:
    key, equals, text = word.partition("=")
    name = key.lstrip("+~")
    if key.startswith("~"):
        return key
    if not equals:
        hint = f"model={word}" if word.endswith(".onnx") else "KEY=VALUE"
        raise TrtflowError(f'cannot read "{secrets.scrub(word)}". Write it as {hint}')
    if not re.fullmatch(r"[\w./@-]+", name, re.ASCII):
        hint = "\n  Set such a dimension through its input:  shapes.opt=NAME:1x3x224x224"
        raise TrtflowError(f'"{name}" can\'t be a key.{hint if name.startswith("dims.") else ""}')
    key = key if name.startswith("hydra") else name
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    if quoted and _parses(f"{key}={text}"):
        parsed = parse(f"{key}={text}")
        if parsed.is_sweep_override():
            return f"{key}={_hidden_inside(parsed, text, name)}"
        return f"{key}={quote(secrets.hide(parsed.value(), name), interpolates=True)}"
    if not text and _TEXT_KEYS.fullmatch(name):  # as an unset shell variable gives
        raise TrtflowError(f"{name}= has no value. Give it one, or leave it out.")
    if text == "null":
        return f"{key}=null"
    if _SHAPE_KEYS.fullmatch(name):
        lists = re.split(r"(?<=[\dr])\],\[", text[1:-1]) if text[:1] + text[-1:] == "[]" else [text]
        return f"{key}={','.join(map(quote, lists))}"
    if text.startswith(("{", "[")) and not _TEXT_KEYS.fullmatch(name) and _parses(f"{key}={text}"):
        return f"{key}={_hidden_inside(parse(f'{key}={text}'), text, name)}"
    hidden = secrets.hide(text, name)
    if _TEXT_KEYS.fullmatch(name) or hidden != text or not _parses(f"{key}={text}"):
        if text.count("[") != text.count("]") and text.startswith("["):
            raise TrtflowError(f'cannot read "{name}={hidden}": a bracket is not closed.')
        several = multirun and name != "run" and not _exists(text)
        return f"{key}={','.join(map(quote, hidden.split(',') if several else [hidden]))}"
    return f"{key}={text}"


def _hidden_inside(parsed: Any, text: str, name: str) -> str:
    """The text of a list, a mapping or a sweep, without the secrets among its values."""
    values = [*parsed.sweep_iterator(_plain)] if parsed.is_sweep_override() else [parsed.value()]
    hidden = secrets.hide(values, name)
    return text if hidden == values else ",".join(map(_spell, hidden))


def _plain(element: Any) -> Any:
    """One value of a sweep, without the wrappers that Hydra keeps its quoted strings in."""
    from hydra.core.override_parser.types import QuotedString

    if isinstance(element, dict):
        return {name: _plain(item) for name, item in element.items()}
    if isinstance(element, list):
        return [_plain(item) for item in element]
    return element.text if isinstance(element, QuotedString) else element


def _spell(value: Any) -> str:
    """In Hydra's grammar."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_spell(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_spell, value)) + "]"
    if isinstance(value, str):
        return quote(value, interpolates=True)
    return "null" if value is None else str(value)


def _exists(text: str) -> bool:
    try:
        return Path(text).expanduser().exists()
    except (OSError, RuntimeError):
        return False


def quote(text: str, *, interpolates: bool = False) -> str:
    """One string in Hydra's grammar. `${` stays text, unless it asks for a variable or the time."""
    from hydra.core.override_parser.types import Quote, QuotedString

    if not interpolates:
        text = re.sub(r"\$\{(?!oc\.env:|now:)", r"\\${", text)
    return QuotedString(text, Quote.single).with_quotes()


def literal(text: str) -> str:
    """Undo `quote`'s escaping of `${`, for a value that is used before OmegaConf reads it."""
    return text.replace("\\${", "${")


@functools.lru_cache(maxsize=4096)
def parse(override: str) -> Any:
    from hydra.core.override_parser.overrides_parser import OverridesParser

    return OverridesParser.create().parse_overrides([override])[0]


def _parses(override: str) -> bool:
    from hydra.errors import HydraException

    try:
        parse(override)
    except HydraException:
        return False
    return True


def as_typed(override: str) -> str:
    """The plainest word that `prepare` turns into this override."""
    key, _, text = override.partition("=")
    if text.startswith("'") and not parse(override).is_sweep_override():
        plain = f"{key}={parse(override).value()}"
        if _override(plain, multirun=False) == override:
            return plain
    return override
