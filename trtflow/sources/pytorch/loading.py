"""What the worker does with a request."""

import functools
from pathlib import Path
from typing import Any

import torch

from trtflow.flow.typed import locate
from trtflow.sources.pytorch import modules
from trtflow.sources.pytorch.program import Program
from trtflow.sources.pytorch.source import Request
from trtflow.system.errors import TrtflowError, describe


def serve(request: Request, method: str, *arguments: object) -> Any:
    return getattr(_program(request), method)(*arguments)


@functools.lru_cache(maxsize=1)
def _program(request: Request) -> Program:
    torch.manual_seed(0)  # so that weights which a function leaves random are the same in each run
    if request.kind == "pretrained":
        from trtflow.sources.pytorch import pretrained

        return pretrained.program_of(Path(request.place), request.options, request.inputs)
    if request.kind == "saved":
        from trtflow.sources.pytorch import saved

        return saved.program_of(Path(request.place))
    function = locate(request.place)
    try:
        given = function()
    except Exception as error:
        raise TrtflowError(f"{request.place} raised {describe(error)}") from None
    if not (isinstance(given, tuple) and len(given) in (2, 3)):
        raise TrtflowError(
            f"{request.place} must return a module and example inputs, not a {type(given).__name__}:"
            "  return model, torch.randn(2, 3, 224, 224)"
        )
    module, examples, axes = (*given, None)[:3]
    return modules.program_of(module, modules.arguments_of(module, examples), axes)
