"""Turn a model into a TensorRT engine that you can trust and build again."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trtflow.entry.api import run
    from trtflow.entry.compiling import compile
    from trtflow.records.result import Result, RunFailed
    from trtflow.sources.loading import load
    from trtflow.sweeps.sweep import sweep
    from trtflow.system.errors import TrtflowError

__version__ = "0.1.0"
__all__ = ["Result", "RunFailed", "TrtflowError", "compile", "load", "run", "sweep"]

# Each library reads its switch as it is imported, and child processes inherit them.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

_HOMES = {
    "run": "entry.api",
    "compile": "entry.compiling",
    "sweep": "sweeps.sweep",
    "load": "sources.loading",
    "Result": "records.result",
    "RunFailed": "records.result",
    "TrtflowError": "system.errors",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that calling an engine loads neither Hydra, MLflow nor ONNX."""
    if name not in _HOMES:
        raise AttributeError(f"module 'trtflow' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trtflow.{_HOMES[name]}"), name)
