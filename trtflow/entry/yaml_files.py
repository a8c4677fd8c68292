"""Reading and writing the YAML of configs."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trtflow.system.errors import TrtflowError

Tree = dict[str, Any]
_NAMED_FREELY = ("dims", "params")  # a dot in their keys is part of a name


def read_yaml(path: Path, *, may_be_empty: bool = False) -> Tree:
    try:
        return _parse(path.read_bytes(), may_be_empty)
    except FileNotFoundError:
        raise TrtflowError(f"there is no file at {path.absolute()}") from None
    except Exception as error:  # YAML's, OmegaConf's and the file system's
        # Without YAML's excerpt of the file, where a password may stand.
        where = getattr(error, "problem_mark", None)
        problem = f"line {where.line + 1}: {getattr(error, 'problem', '')}" if where else str(error)
        remedy = "\n  Save it as UTF-8." if hasattr(error, "encoding") else ""
        raise TrtflowError(f"cannot read {path}: {problem.splitlines()[0]}{remedy}") from None


def _parse(content: bytes, may_be_empty: bool) -> Tree:
    import yaml
    from omegaconf import OmegaConf

    is_json = content.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{")
    # JSON may have tabs, which YAML refuses.
    tree = yaml.load(content.replace(b"\t", b" ") if is_json else content, _loader())
    if not tree and may_be_empty:
        return {}
    if not (tree and isinstance(tree, dict)):
        raise ValueError("it is empty, or not a mapping of settings, such as `precision: fp16`")
    checked: Any = OmegaConf.to_container(OmegaConf.create(tree))
    return checked


def _loader() -> Any:
    """OmegaConf's, but YAML 1.1's octal 016, hexadecimal 0x3 and base-60 1:16 stay text, as they
    do on the command line. A setting that takes a number reads such digits as decimal."""
    from omegaconf._utils import get_yaml_loader

    loader = get_yaml_loader()
    construct = loader.construct_yaml_int

    def number(self: Any, node: Any) -> Any:
        is_decimal = re.fullmatch(r"[-+]?(0|[1-9][\d_]*)", node.value)
        return construct(self, node) if is_decimal else node.value

    loader.add_constructor("tag:yaml.org,2002:int", number)
    return loader


def nested(tree: Mapping[Any, Any], *, dotted: bool = True) -> Tree:
    """`validate.tolerance: 0.01` means what it means on the command line."""
    result: Tree = {}
    for key, value in tree.items():
        first, *rest = str(key).split(".", 1) if dotted else [str(key)]
        if rest:
            value = {rest[0]: value}
        if isinstance(value, Mapping):
            value = nested(value, dotted=first not in _NAMED_FREELY if rest else first == "stages")
        result = merge(result, {first: value})
    return result


def merge(base: Mapping[str, Any], top: Mapping[str, Any]) -> Tree:
    """A new tree; neither argument changes."""
    merged = dict(base)
    for key, value in top.items():
        below = merged.get(key)
        both = isinstance(value, Mapping) and isinstance(below, Mapping)
        merged[key] = merge(below, value) if both else value  # type: ignore[arg-type]
    return merged


def to_yaml(tree: Any, *, escapes: bool = True) -> str:
    """YAML that `config=` reads back to the same values."""

    import yaml
    from omegaconf._utils import get_omega_conf_dumper

    def escaped(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: escaped(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [escaped(item) for item in value]
        return value.replace("${", "\\${") if escapes and isinstance(value, str) else value

    return str(
        yaml.dump(
            escaped(tree), Dumper=get_omega_conf_dumper(), sort_keys=False, allow_unicode=True
        )
    )
