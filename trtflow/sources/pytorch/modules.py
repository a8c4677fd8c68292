"""A user's module with example inputs, as a `Program`."""

import dataclasses
import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from trtflow.sources.pytorch.copying import evaluating, inference_copy, on_cpu
from trtflow.sources.pytorch.program import Dims, Program
from trtflow.system.errors import TrtflowError, unknown

Axes = Mapping[str, Sequence[str | None] | Mapping[int, str]]


class Arguments:
    """A call's arguments under the names of `forward`'s parameters, however they were passed."""

    def __init__(
        self, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
    ):
        try:
            bound = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TrtflowError(f"the inputs don't fit forward{signature}: {error}") from None
        names = []
        for name, value in bound.items():
            kind = signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_POSITIONAL:
                names += [f"{name}_{index}" for index in range(len(value))]
            elif kind is not inspect.Parameter.VAR_KEYWORD and name not in kwargs:
                names.append(name)
        self.names = [*names, *kwargs]
        self.values = dict(zip(self.names, (*args, *kwargs.values()), strict=True))
        self._positional = len(args)

    def tensors(self) -> dict[str, torch.Tensor]:
        return {
            name: leaf
            for name, leaf in named_leaves(self.values).items()
            if isinstance(leaf, torch.Tensor)
        }

    def call(self, module: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
        """The same call with other tensors."""
        leaves = [tensors.get(name, leaf) for name, leaf in named_leaves(self.values).items()]
        values = pytree.tree_unflatten(leaves, pytree.tree_structure(self.values))
        args = [values.pop(name) for name in self.names[: self._positional]]
        return module(*args, **values)


def split_examples(examples: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A dict is the keyword arguments, a tuple the positional ones, and anything else the only one."""
    if isinstance(examples, Mapping):
        return (), dict(examples)
    return tuple(examples) if isinstance(examples, tuple | list) else (examples,), {}


def named_leaves(tree: Any, prefix: str = "") -> dict[str, Any]:
    """What is inside tuples, lists, dicts and transformers' outputs, each by its path."""
    leaves: dict[str, Any] = {}
    for path, leaf in pytree.tree_flatten_with_path(tree)[0]:
        steps = [str(step).strip("[].'") for step in path]
        if prefix and not (steps and not steps[0].isdecimal()):
            steps.insert(0, prefix)
        name = re.sub(r"\W", "_", "_".join(steps))
        while name in leaves:
            name += "_"
        leaves[name] = leaf
    return leaves


def output_tensors(outputs: Any) -> dict[str, torch.Tensor]:
    """Numbers among the outputs are constants: tracing gives any other a type of its own."""
    leaves = named_leaves(outputs, "output")
    for kind in {type(leaf) for leaf in leaves.values() if dataclasses.is_dataclass(leaf)}:
        torch.export.register_dataclass(kind)
        return output_tensors(outputs)
    for name, leaf in leaves.items():
        if not (isinstance(leaf, torch.Tensor | str | int | float) or leaf is None):
            hint = ", or pass use_cache=False" if "cache" in type(leaf).__name__.lower() else ""
            raise TrtflowError(
                f"the model's output \"{name}\" is a {type(leaf).__name__}, which an engine can't"
                f" give. Return tensors, or tuples and dicts of them{hint}."
            )
    return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}


def program_of(module: Any, arguments: Arguments, axes: Axes | None) -> Program:
    examples = {name: on_cpu(tensor) for name, tensor in arguments.tensors().items()}
    if not examples:
        raise TrtflowError("the example inputs hold no tensor.")
    own = inference_copy(module)

    def call(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        with evaluating(module):
            return output_tensors(arguments.call(own, tensors))

    return Program(own, call, examples, _dims(examples, axes or {}))


def arguments_of(module: Any, examples: Any) -> Arguments:
    if not isinstance(module, torch.nn.Module):
        raise TrtflowError(f"the model must be a torch.nn.Module, not a {type(module).__name__}.")
    try:
        return Arguments(inspect.signature(module.forward), *split_examples(examples))
    except TrtflowError as error:
        if not isinstance(examples, Mapping | list):
            raise
        raise TrtflowError(f"{error}\n  If they are one argument, give:  (examples,)") from None


def _dims(examples: Mapping[str, torch.Tensor], axes: Axes) -> dict[str, Dims]:
    """An input that `axes` leaves out has the batch first, if it has as many rows as the first one."""
    for name in (name for name in axes if name not in examples):
        raise TrtflowError(f"axes: {unknown('input', name, examples)}")
    rows = next((len(tensor) for tensor in examples.values() if tensor.ndim), None)
    dims = {}
    for name, tensor in examples.items():
        given = axes.get(name, ["batch"] if tensor.ndim and len(tensor) == rows else [])
        pairs: Iterable[tuple[int, str | None]] = (
            given.items() if isinstance(given, Mapping) else enumerate(given)
        )
        named: list[str | None] = [None] * tensor.ndim
        for axis, dim in pairs:
            if isinstance(given, str) or not -tensor.ndim <= axis < tensor.ndim:
                raise TrtflowError(
                    f'axes: "{name}" has the shape {list(tensor.shape)}. Give a list with a name'
                    f" or None for each axis, not {given!r}."
                )
            named[axis] = dim
        dims[name] = tuple(named)
    return dims
