"""Content hashes of values and of code: what cache keys are made of."""

import dataclasses
import functools
import hashlib
import importlib.util
import inspect
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from trtflow.system.files import files_under
from trtflow.system.hashing import sha256

_IMPORT = re.compile(r"^\s*(?:from\s+(\w+)[\w.]*\s+import|import\s+([\w., ]+))", re.MULTILINE)
_PLAIN = (str, bytes, int, float, bool, type(None))
_OWN_PACKAGE = Path(__file__).parents[1]
A_PLACE = {"place": True}
"""The metadata of a field whose path is one to write to, so that its name counts, not its content."""


def digest(value: object) -> str:
    """Hash a value by content: files by their bytes, functions by their code.

    A dataclass field with `compare=False` is not part of the value.
    """
    hasher = hashlib.sha256()
    for piece in _pieces(value):
        hasher.update(b"%d:" % len(piece))
        hasher.update(piece)
    return hasher.hexdigest()


def _pieces(value: Any) -> Iterator[bytes | memoryview]:
    if isinstance(value, _PLAIN):
        yield repr(value).encode()
    elif isinstance(value, Path):
        if value.is_dir():
            yield from _pieces({f.relative_to(value).as_posix(): f for f in files_under(value)})
        else:
            yield b"file " + (sha256(value) if value.exists() else f"absent {value}").encode()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield type(value).__qualname__.encode()
        for field in (field for field in dataclasses.fields(value) if field.compare):
            item = getattr(value, field.name)
            yield from _pieces((field.name, str(item) if field.metadata == A_PLACE else item))
    elif isinstance(value, Mapping):
        yield b"mapping"
        yield from _pieces(list(value.items()))
    elif isinstance(value, list | tuple):
        yield b"sequence %d" % len(value)
        for item in value:
            yield from _pieces(item)
    elif isinstance(value, set | frozenset):
        yield from _pieces(sorted(map(digest, value)))
    elif hasattr(value, "__array_interface__") and not value.dtype.hasobject:
        yield f"array {value.dtype} {value.shape}".encode()
        yield value.ravel().view("uint8").data
    elif isinstance(value, CodeType):
        yield from _pieces((value.co_code, value.co_consts, value.co_names))
    elif inspect.isfunction(value):
        yield code_digest(value).encode()
    else:
        yield pickle.dumps(value)


def code_digest(function: Callable[..., Any]) -> str:
    """Hash the code that a function can reach.

    That is its package and the local packages that it imports, both as on disk and as loaded
    (a notebook can run code that has since been edited), and every installed library's version.
    """
    root = function.__module__.partition(".")[0]
    name = f"{function.__module__}.{function.__qualname__}"
    if root == _OWN_PACKAGE.name:
        return digest((name, _own_code()))
    sources = _local_sources(root)
    loaded = [
        _loaded_code(module)
        for module_name, module in sorted(sys.modules.items())
        if module_name.partition(".")[0] in sources and module_name in _eager(function, sources)
    ]
    return digest((name, sources, loaded, _own_code(), installed()))


def _eager(function: Callable[..., Any], roots: Iterable[str]) -> set[str]:
    """The modules that the function's module holds, directly or through others.

    Modules that are imported inside functions come and go, so their source stands for them.
    """
    found, waiting = set(), [function.__module__]
    while waiting:
        name = waiting.pop()
        if name not in found and name.partition(".")[0] in roots and name in sys.modules:
            found.add(name)
            for item in vars(sys.modules[name]).values():
                if isinstance(item, ModuleType):
                    waiting.append(item.__name__)
                elif inspect.isfunction(item) or inspect.isclass(item):
                    waiting.append(item.__module__ or "")
    return found


def _loaded_code(holder: object) -> list[object]:
    code: list[object] = []
    home = getattr(holder, "__module__", None) or getattr(holder, "__name__", None)
    for name, item in vars(holder).items():
        if inspect.isfunction(item):
            code.append((name, item.__code__, _plain(item.__defaults__)))
        elif inspect.isclass(item) and item.__module__ == home and inspect.ismodule(holder):
            code.append((name, _loaded_code(item)))
        elif not name.startswith("_") or name.isupper():
            code.append((name, _plain(item)))
    return code


def _plain(value: object) -> object:
    """The part of a global that is plain data."""
    if isinstance(value, dict):
        return [_plain(item) for item in value.items()]
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, _PLAIN) else None


def _local_sources(root: str) -> dict[str, list[Path]]:
    """The source files of `root`, and of the packages it imports that no installer manages."""
    sources: dict[str, list[Path]] = {}
    waiting = [root]
    while waiting:
        name = waiting.pop()
        if name in sources or name in sys.stdlib_module_names or name == _OWN_PACKAGE.name:
            continue
        places = _places(name)
        if name != root and any({"site-packages", "dist-packages"} & {*p.parts} for p in places):
            continue
        files = [f for p in places for f in (sorted(p.rglob("*.py")) if p.is_dir() else [p])]
        sources[name] = files
        for file in files:
            for package, modules in _IMPORT.findall(file.read_text("utf-8", errors="replace")):
                waiting += [package] if package else re.findall(r"(?:^|,)\s*(\w+)", modules)
    return sources


def _places(name: str) -> list[Path]:
    if name == "__main__":
        script = Path(getattr(sys.modules[name], "__file__", ""))
        return [script] if script.is_file() else []
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations:
        return [Path(place) for place in spec.submodule_search_locations]
    return [Path(spec.origin)] if spec and spec.origin and spec.has_location else []


@functools.cache
def _own_code() -> str:
    return digest(sorted(_OWN_PACKAGE.rglob("*.py")))


def installed_now() -> dict[str, str]:
    """Every installed library's version. Folder names give it far faster than the metadata does."""
    versions: dict[str, str] = {}
    for entry in sys.path:
        for info in Path(entry).glob("*.dist-info"):
            name, _, version = info.stem.partition("-")
            versions.setdefault(name.lower().replace("_", "-"), version)
    return dict(sorted(versions.items()))


installed = functools.cache(installed_now)
"""As when first asked, which is what this process has imported."""
