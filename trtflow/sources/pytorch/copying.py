"""A copy of a user's module that trtflow may run and change."""

import copy
import functools
from contextlib import suppress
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
                    FunctionType, lambda function: _rebound(function, copies), value
                )
    return own.eval()


def _rebound(value: Any, copies: dict[int, Any]) -> Any:
    """With the copies in place of what it refers to: deepcopy leaves a lambda its original `self`."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, MethodType) and id(value.__self__) in copies:
        return MethodType(value.__func__, copies[id(value.__self__)])
    if not isinstance(value, FunctionType):
        return value
    copies[id(value)] = value  # it may refer to itself
    cells = []
    for cell in value.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            if (new := _rebound(cell.cell_contents, copies)) is not cell.cell_contents:
                cell = CellType(new)
        cells.append(cell)
    used = {name: value.__globals__.get(name) for name in value.__code__.co_names}
    changed = {
        name: new
        for name, old in used.items()
        if isinstance(old, torch.nn.Module | torch.Tensor | MethodType)
        and (new := _rebound(old, copies)) is not old
    }
    defaults = tuple(_rebound(each, copies) for each in value.__defaults__ or ())
    scope = value.__globals__ | changed if changed else value.__globals__
    rebound = copies[id(value)] = FunctionType(value.__code__, scope, None, defaults, tuple(cells))
    rebound.__kwdefaults__ = value.__kwdefaults__
    return functools.update_wrapper(rebound, value)
