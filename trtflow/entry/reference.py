"""`--help` and docs/settings.md, both made from the declarations of the settings."""

import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trtflow.entry.pipelines import known, merge, read_pipeline, shipped
from trtflow.flow.typed import REQUIRED, Setting, leaves, locate
from trtflow.settings import Settings

_USAGE = """\
Turn an ONNX model into a verified, timed TensorRT engine, recorded in MLflow.

usage: python -m trtflow [-m] [--cfg] [--version] [KEY=VALUE ...]

  python -m trtflow                                     a small built-in model
  python -m trtflow model=m.onnx '+dims.batch=[1,8,32]' precision=fp16
  python -m trtflow -m model=m.onnx precision=fp32,fp16 +dims.batch=1,8,32
  python -m trtflow pipeline=verify --help              another pipeline's settings

  -m               sweep over every combination of comma-separated values
  --cfg            print the composed config, and run nothing
  '~stages.NAME'   drop a stage;  +stages.NAME._target_=module.function  adds one"""


def _default(setting: Setting) -> str:
    value = setting.default
    if value is REQUIRED:
        return "required"
    return str(value) if isinstance(value, str | Path) else json.dumps(value, default=repr)


def _stages(pipeline: str) -> Iterator[tuple[str, Any]]:
    tree: dict[str, Any] = {}
    for layer in read_pipeline(pipeline):
        tree = merge(tree, layer)
    for name, config in (tree.get("stages") or {}).items():
        if config:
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
    lines += [f"  {name:<10} {_purpose(path)}" for name, path in known(installed=False).items()]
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
        "Made from the code by `python -m trtflow.entry.reference > docs/settings.md`.",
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
