"""Preparing what a user types, on the command line or in Python, before Hydra sees it."""

import functools
import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from trtflow.system import secrets
from trtflow.system.errors import TrtflowError, unknown

_SHORT_FLAGS = {
    "-m": "--multirun",
    "-r": "--run",
    "-h": "--help",
    "-c": "--cfg",
    "-p": "--package",
    "-i": "--info",
    "-sc": "--shell-completion",
    "-cp": "--config-path",
    "-cn": "--config-name",
    "-cd": "--config-dir",
}
_FLAGS = (*_SHORT_FLAGS.values(), "--version", "--resolve", "--hydra-help")
_CONFIG_FLAGS = ("--config-path", "--config-name", "--config-dir")
_WITH_A_VALUE = (*_CONFIG_FLAGS, "--package")
# Flags whose value may be left out; the first is then meant.
_WITH_A_CHOICE = {
    "--cfg": ("job", "hydra", "all"),
    "--info": ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath"),
}
_SWEEP_FUNCTION = re.compile(r"(choice|glob|range|interval|sort|shuffle|tag)\(.*\)")
# Paths, URIs and ids: taken as typed, whatever Hydra's grammar would make of them.
_TEXT_KEYS = re.compile(
    r"model|engine|run|data|config|pipeline|resume|register|output_dir|baseline"
    r"|preprocess\.from|cache\.dir|tracking\.(uri|experiment)|.*[._](file|dir|path|table|name)"
)
_SHAPE_KEYS = re.compile(r"(.*\.)?(shapes\.(min|opt|max)|trt_profile_\w+_shapes)")


@dataclass(frozen=True)
class Arguments:
    flags: dict[str, str]
    overrides: tuple[str, ...]
    """In Hydra's grammar, with secrets hidden. Flags that choose config files are among them."""


def prepare(words: Iterable[str], *, multirun: bool = False) -> Arguments:
    if isinstance(words, str):
        raise TrtflowError(
            'pass the overrides as a list, such as ["model=m.onnx", "precision=fp16"]'
        )
    waiting = deque(map(str, words))
    flags: dict[str, str] = {"--multirun": ""} if multirun else {}
    rest = []
    while waiting:
        if (word := waiting.popleft()).startswith("-"):
            flags |= _flag(word, waiting)
        else:
            rest.append(word)
    flags.pop("--run", None)
    config = [f"{flag}={flags.pop(flag)}" for flag in _CONFIG_FLAGS if flag in flags]
    return Arguments(flags, (*config, *(_override(word, "--multirun" in flags) for word in rest)))


def _flag(word: str, waiting: deque[str]) -> dict[str, str]:
    name, _, value = word.partition("=")
    name = _SHORT_FLAGS.get(name, name)
    if name not in _FLAGS:
        hint = "\n  Settings are written as KEY=VALUE, such as model=FILE"
        raise TrtflowError(unknown("flag", secrets.scrub(word), _FLAGS) + hint)
    if name in _WITH_A_VALUE and not value:
        if not waiting:
            raise TrtflowError(f"{name} needs a value.")
        value = waiting.popleft()
    if choices := _WITH_A_CHOICE.get(name):
        value = value or (waiting.popleft() if waiting and waiting[0] in choices else choices[0])
        if value not in choices:
            raise TrtflowError(unknown(f"value of {name}", value, choices))
    return {name: value}


def is_flag(word: str) -> bool:
    return word.startswith("--")


def is_sweep(word: str) -> bool:
    return not is_flag(word) and bool(parse(word).is_sweep_override())


def key_of(word: str) -> str:
    return word.partition("=")[0].lstrip("+~")


def first_values(words: Iterable[str]) -> list[str]:
    """Each sweep's first value; a sweep that can't list its values is left out."""
    fixed = []
    for word in words:
        if not is_sweep(word):
            fixed.append(word)
        elif parse(word).is_discrete_sweep() and not is_glob(word):
            fixed += [f"{key_of(word)}={v}" for v in islice(parse(word).sweep_string_iterator(), 1)]
    return fixed


def is_glob(word: str) -> bool:
    return word.partition("=")[2].startswith("glob(")


def _override(word: str, multirun: bool) -> str:
    key, equals, text = word.partition("=")
    name = key.lstrip("+~")
    if key.startswith("~"):
        return key
    if not equals:
        hint = f"model={word}" if word.endswith(".onnx") else "KEY=VALUE"
        raise TrtflowError(f'cannot read "{secrets.scrub(word)}". Write it as {hint}')
    if not re.fullmatch(r"[\w./@-]+", name, re.ASCII) or not _parses(f"{name}=0"):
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
    if multirun and _SWEEP_FUNCTION.fullmatch(text) and _parses(word) and not _exists(text):
        return f"{key}={text}"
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
        values = hidden.split(",") if several else [hidden]
        return f"{key}={','.join(quote(v, interpolates=name.startswith('hydra.')) for v in values)}"
    return f"{key}={text}"


def _hidden_inside(parsed: Any, text: str, name: str) -> str:
    """The text of a list, a mapping or a sweep, without the secrets among its values."""
    values = [*parsed.sweep_iterator(_plain)] if parsed.is_sweep_override() else [parsed.value()]
    hidden = secrets.hide(values, name)
    return text if hidden == values else ",".join(map(spell_value, hidden))


def _plain(element: Any) -> Any:
    """One value of a sweep, without the wrappers that Hydra keeps its quoted strings in."""
    from hydra.core.override_parser.types import QuotedString

    if isinstance(element, dict):
        return {name: _plain(item) for name, item in element.items()}
    if isinstance(element, list):
        return [_plain(item) for item in element]
    return element.text if isinstance(element, QuotedString) else element


def spell_value(value: Any) -> str:
    """In Hydra's grammar."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{spell_value(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(spell_value, value)) + "]"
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
    if text.startswith("'") and not (is_flag(override) or is_sweep(override)):
        plain = f"{key}={parse(override).value()}"
        if _override(plain, multirun=False) == override:
            return plain
    return override
