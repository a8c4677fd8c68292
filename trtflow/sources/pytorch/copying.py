"""A copy of a user's module that trtflow may run and change."""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch.utils import _pytree as pytree

HALVES = {torch.float16: "fp16", torch.bfloat16: "bf16"}


def on_cpu(tensor: torch.Tensor, *, copy: bool = False) -> torch.Tensor:
    """In fp32, since the pipeline itself chooses what may be lower."""
    dtype = torch.float32 if tensor.dtype in HALVES else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=copy)


@torch.inference_mode(False)
def inference_copy(module: torch.nn.Module) -> torch.nn.Module:
    """On the CPU, in fp32 and in eval mode. It shares no weight, as `eval` or a call may change one."""
    copies: dict[int, Any] = {
        id(weight): torch.nn.Parameter(on_cpu(weight, copy=True), requires_grad=False)
        for weight in module.parameters()
    }
    for leaf in pytree.tree_leaves([list(vars(each).values()) for each in module.modules()]):
        if isinstance(leaf, torch.device):
            copies[id(leaf)] = torch.device("cpu")
        elif isinstance(leaf, torch.Tensor) and id(leaf) not in copies:
            copies[id(leaf)] = on_cpu(leaf, copy=True)
    own = copy.deepcopy(module, copies)
    for each in own.modules():
        for name, value in vars(each).items():
            if any(isinstance(leaf, FunctionType) for leaf in pytree.tree_leaves(value)):
                vars(each)[name] = pytree.tree_map_only(
                    FunctionType, lambda function: _with_copies(function, copies), value
                )
    return own.eval()


def _rebound(value: Any, copies: dict[int, Any]) -> Any:
    """With copied modules in place of the originals: deepcopy leaves a lambda its original `self`."""
    if isinstance(value, torch.nn.Module):
        return copies.get(id(value), value)
    if isinstance(value, MethodType) and isinstance(value.__self__, torch.nn.Module):
        return MethodType(value.__func__, _rebound(value.__self__, copies))
    return value


def _with_copies(function: FunctionType, copies: dict[int, Any]) -> Any:
    cells = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            if (new := _rebound(cell.cell_contents, copies)) is not cell.cell_contents:
                cell = CellType(new)
        cells.append(cell)
    defaults = tuple(_rebound(each, copies) for each in function.__defaults__ or ())
    rebound = FunctionType(function.__code__, function.__globals__, None, defaults, tuple(cells))
    rebound.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(rebound, function)


@contextmanager
def evaluating(original: torch.nn.Module) -> Iterator[None]:
    """While its copy runs, which can still reach it, as through a global or a partial."""
    training = [each for each in original.modules() if each.training]
    for each in training:
        each.training = False
    try:
        yield
    finally:
        for each in training:
            each.training = True
