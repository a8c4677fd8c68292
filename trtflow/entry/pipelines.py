"""Finding and reading the YAML of pipelines and of `config=`."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trtflow.flow.errors import TrtflowError, unknown

ENTRY_POINTS = "trtflow.pipelines"
Tree = dict[str, Any]


def shipped(name: str) -> Path:
    """conf/ or pipelines/: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "_shipped" / name if (package / "_shipped").exists() else package.parent / name


def read_yaml(path: Path) -> Tree:
    try:
        return _parse(path.read_bytes())
    except FileNotFoundError:
        raise TrtflowError(f"there is no file at {path.absolute()}") from None
    except Exception as error:  # YAML's, OmegaConf's and the file system's
        # Without YAML's excerpt of the file, where a password may stand.
        where = getattr(error, "problem_mark", None)
        problem = f"line {where.line + 1}: {getattr(error, 'problem', '')}" if where else str(error)
        remedy = "\n  Save it as UTF-8." if hasattr(error, "encoding") else ""
        raise TrtflowError(f"cannot read {path}: {problem.splitlines()[0]}{remedy}") from None


@functools.lru_cache(maxsize=64)
def _parse(content: bytes) -> Tree:
    import yaml
    from omegaconf import OmegaConf

    is_json = content.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{")
    # JSON may have tabs, which YAML refuses.
    tree = yaml.load(content.replace(b"\t", b" ") if is_json else content, _loader())
    if not (tree and isinstance(tree, dict)):
        raise ValueError("it is empty, or not a mapping of settings, such as `precision: fp16`")
    checked: Any = OmegaConf.to_container(OmegaConf.create(tree))
    return _nested(checked)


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


def _nested(tree: Mapping[Any, Any], *, dotted: bool = True) -> Tree:
    """`validate.tolerance: 0.01` means what it means on the command line."""
    result: Tree = {}
    for key, value in tree.items():
        first, *rest = str(key).split(".", 1) if dotted else [str(key)]
        if rest:
            value = {rest[0]: value}
        if isinstance(value, Mapping):
            value = _nested(value, dotted=first != "dims" if rest else first == "stages")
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


def known(*, installed: bool) -> dict[str, Path]:
    """By name: the working folder's beat the built-in ones, and those the installed packages'."""
    folders = [shipped("pipelines"), Path("pipelines")]
    if installed:
        from importlib import metadata, resources

        packages = metadata.entry_points(group=ENTRY_POINTS)
        folders[:0] = [Path(str(resources.files(package.module))) for package in packages]
    return {file.stem: file for folder in folders for file in sorted(folder.glob("*.y*ml"))}


def read_pipeline(name: str, extending: tuple[Path, ...] = ()) -> list[Tree]:
    """The pipeline's layers: those that it extends, then its own."""
    path: Path | None = Path(name).expanduser()
    if not name.endswith((".yaml", ".yml")):
        path = known(installed=False).get(name) or known(installed=True).get(name)
        if path and path.resolve() in extending:  # a user's `default` that extends the built-in one
            path = shipped("pipelines") / f"{name}.yaml"
    if path is None:
        raise TrtflowError(unknown("pipeline", name, known(installed=True)))
    if path.resolve() in extending:
        raise TrtflowError(f"{path} extends itself.")
    own = dict(read_yaml(path))
    base = own.pop("extends", None)
    return [*(read_pipeline(str(base), (*extending, path.resolve())) if base else []), own]


def to_yaml(tree: Any) -> str:
    """YAML that `config=` reads back to the same values."""

    import yaml
    from omegaconf._utils import get_omega_conf_dumper

    def escaped(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: escaped(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [escaped(item) for item in value]
        return value.replace("${", "\\${") if isinstance(value, str) else value

    return str(
        yaml.dump(
            escaped(tree), Dumper=get_omega_conf_dumper(), sort_keys=False, allow_unicode=True
        )
    )
