"""A .pt2 of `torch.export.save`, as a `Program`."""

from pathlib import Path

import torch
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from trtflow.sources.pytorch.modules import output_tensors
from trtflow.sources.pytorch.program import Dims, Program, input_shapes
from trtflow.system.errors import TrtflowError, describe

_USUAL_NAMES = {(2, 1): "sequence", (3, 1): "sequence", (4, 2): "height", (4, 3): "width"}


def program_of(path: Path) -> Program:
    try:
        saved = move_to_device_pass(torch.export.load(path), "cpu")
    except Exception as error:
        reason = " ".join(describe(error).split())[:300]
        raise TrtflowError(f"{path} is not a whole file of torch.export.save: {reason}") from None
    inputs = saved.graph_signature.user_inputs
    values = {n.name: n.meta.get("val") for n in saved.graph.nodes if n.op == "placeholder"}
    names = [name for name in inputs if isinstance(values.get(name), torch.Tensor)]
    symbols: dict[str, str] = {}
    examples, dims = {}, {}
    for name, shape in zip(names, input_shapes(saved), strict=True):
        sizes = [size if isinstance(size, int) else size.node.hint or 2 for size in shape]
        examples[name] = torch.ones(sizes, dtype=values[name].dtype)
        dims[name] = _dims(name, shape, symbols)
    module = saved.module(check_guards=False)

    def call(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        leaves = [tensors[each] if each in names else each for each in inputs]
        args, kwargs = pytree.tree_unflatten(leaves, saved.call_spec.in_spec)
        return output_tensors(module(*args, **kwargs))

    program = Program(module, call, examples, dims)
    program.traced = saved
    for symbol, span in saved.range_constraints.items():
        if dim := symbols.get(str(symbol)):
            # Tracing says 2 for a size that may also be 1.
            least = int(span.lower) if span.lower > 2 else 0
            program.limits[dim] = (least, int(min(span.upper, 2**31)))
    return program


def _dims(name: str, shape: tuple[object, ...], symbols: dict[str, str]) -> Dims:
    """A saved program has lost the names of its dimensions. `symbols` holds those given so far."""
    for axis, size in enumerate(shape):
        if not isinstance(size, int) and str(size) not in symbols:
            usual = _USUAL_NAMES.get((len(shape), axis)) if axis else "batch"
            symbols[str(size)] = (
                usual if usual and usual not in symbols.values() else f"{name}_{axis}"
            )
    return tuple(symbols.get(str(size)) for size in shape)
