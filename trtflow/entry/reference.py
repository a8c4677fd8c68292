"""`--help` and docs/settings.md, both made from the declarations of the settings."""

import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trtflow.config.settings import Settings
from trtflow.entry.pipelines import chain, known, shipped
from trtflow.entry.yaml_files import merge, nested, read_yaml
from trtflow.flow.typed import REQUIRED, Setting, leaves, locate

_USAGE = """\
Turn an ONNX model into a verified, timed TensorRT engine, recorded in MLflow.

usage: python -m trtflow [FLAG ...] [KEY=VALUE ...]

  python -m trtflow                                     a small built-in model
  python -m trtflow model=m.onnx '+dims.batch=[1,8,32]' precision=fp16
  python -m trtflow -m model=m.onnx precision=fp32,fp16 +dims.batch=1,8,32
  python -m trtflow pipeline=verify --help              another pipeline's settings

  -m                  sweep over every combination of comma-separated values
  --cfg               print the composed config, and run nothing;  --info  says where it came from
  --config-name NAME  start from conf/NAME.yaml;  --config-path, --config-dir  look in another folder
  --hydra-help        Hydra's other flags;  --version
  '~stages.NAME'      drop a stage;  +stages.NAME._target_=module.function  adds one"""


def _default(setting: Setting) -> str:
    value = setting.default
    if value is REQUIRED:
        return "required"
    return str(value) if isinstance(value, str | Path) else json.dumps(value, default=repr)


def _stages(pipeline: str) -> Iterator[tuple[str, Any]]:
    tree: dict[str, Any] = {}
    for file in chain(pipeline, [Path("conf")]):
        tree = merge(tree, nested(read_yaml(file)))
    for name, config in (tree.get("stages") or {}).items():
        if config and "_target_" in config:
            yield name, locate(config["_target_"])


def _summary(function: Any) -> str:
    return (inspect.getdoc(function) or "").partition("\n")[0]


def _purpose(path: Path) -> str:
    first = path.read_text("utf-8-sig").partition("\n")[0]
    return first.lstrip("# ") if first.startswith("#") else ""


def help_text(words: list[str]) -> str:
    def rows(owner: Any, prefix: str = "") -> list[str]:
        return [
            f"  {f'{key}={_default(each)}':<36} {each.help}" for key, each in leaves(owner, prefix)
        ]

    named = [word.partition("=")[2] for word in words if word.startswith("pipeline=")]
    lines = [_USAGE, "", "pipelines:"]
    lines += [f"  {name:<10} {_purpose(path)}" for name, path in known([Path("conf")]).items()]
    groups: dict[str, list[str]] = {}
    for file in sorted(Path("conf").glob("*/**/*.yaml")):
        groups.setdefault(file.parent.relative_to("conf").as_posix(), []).append(file.stem)
    if groups:
        lines += ["", "config groups:", *(f"  {k:<10} {', '.join(v)}" for k, v in groups.items())]
    lines += ["", "settings:", *rows(Settings)]
    for name, function in _stages(named[-1] if named else "default"):
        lines += ["", f"{name}: {_summary(function)}", *rows(function, f"{name}.")]
    return "\n".join(lines)


def markdown() -> str:
    def table(owner: Any, prefix: str = "") -> list[str]:
        rows = [
            f"| `{key}` | `{_default(each)}` | {each.help} |" for key, each in leaves(owner, prefix)
        ]
        return ["", "| key | default | meaning |", "| --- | --- | --- |", *rows] if rows else []

    pipelines = sorted(shipped("pipelines").glob("*.yaml"))
    lines = [
        "# Settings",
        "",
        "Every setting, for look-up. Give one as `KEY=VALUE`, or in a [config file](configuring.md).",
        "This prints the same for the default pipeline:",
        "",
        "```sh",
        "python -m trtflow --help",
        "```",
        "",
        "The page is made from the code by `python -m trtflow.entry.reference > docs/settings.md`.",
    ]
    lines += [
        *table(Settings),
        "",
        "## Pipelines",
        "",
        "| pipeline | stages | |",
        "| --- | --- | --- |",
    ]
    stages: dict[str, Any] = {}
    for path in pipelines:
        own = dict(_stages(str(path)))
        lines.append(f"| `{path.stem}` | {', '.join(own)} | {_purpose(path)} |")
        stages |= own
    for name, function in stages.items():
        lines += ["", f"## {name}", "", _summary(function), *table(function, f"{name}.")]
    return "\n".join(lines)


if __name__ == "__main__":
    print(markdown())
