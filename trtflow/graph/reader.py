"""Reading a graph with ONNX, whose import takes longer than most graphs do.

A command that needs ONNX for nothing else has a worker import it, while its own imports go on.
"""

import importlib
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtflow.graph.importing import import_onnx_ir
from trtflow.system.errors import TrtflowError
from trtflow.system.forking import forget_after_fork
from trtflow.system.worker import Worker

if TYPE_CHECKING:  # its import would delay the start of the worker
    from trtflow.graph.facts import Facts

_started: list[Worker] = []
forget_after_fork(_started.clear)


def start() -> None:
    _started.append(worker := Worker())
    worker.send(f"{__name__}.load")


def load() -> None:
    import_onnx_ir()
    importlib.import_module("trtflow.graph.survey")


def survey(path: Path) -> "Facts":
    facts: Facts = _call("survey", "survey", path)
    return facts


def as_external(path: Path) -> bytes:
    return bytes(_call("inline_weights", "as_external", path))


def _call(module: str, function: str, path: Path) -> Any:
    for worker in _started:
        with suppress(TrtflowError):  # it then fails here too, with its own type and traceback
            return worker.call(f"{__package__}.{module}.{function}", path)
    load()
    return getattr(importlib.import_module(f"{__package__}.{module}"), function)(path)
