"""A module that is called like the user's, and runs an engine."""

import functools
import inspect
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from trtflow.records.result import Result
from trtflow.runtime.base import LoadedEngine
from trtflow.sources.pytorch.copying import HALVES, evaluating, inference_copy
from trtflow.sources.pytorch.modules import (
    Arguments,
    named_leaves,
    output_tensors,
)
from trtflow.sources.pytorch.program import Program, inference, same
from trtflow.system.errors import InputError, TrtflowError, listed

_PLAIN = (torch.Tensor, type(None), bool, int, float, str)
_trying = threading.Lock()  # `inference` changes a setting of the whole process


def half_type(module: torch.nn.Module) -> Any:
    """fp16 or bf16, if its weights are."""
    weights = (each.dtype for each in module.parameters() if each.is_floating_point())
    return dtype if (dtype := next(weights, None)) in HALVES else None


class _Unread(torch.Tensor):
    """Stands for a tensor that the engine does not take. Any use of it, even of its shape, raises."""

    class Read(Exception):
        pass

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise cls.Read


class _Recorder(TorchDispatchMode):
    """Lists the operations that run, with the arguments that are no tensors."""

    supports_higher_order_operators = True  # such as torch.cond

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[str] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Else, in torch 2.11, the user's own torch.cond fails from then on."""
        return True

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        plain = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.shape, (args, kwargs))
        plain = pytree.tree_map_only(callable, lambda _: "a branch", plain)
        if function is torch.ops.aten.lift_fresh.default:  # a tensor made of Python's values
            plain = (plain, args[0].tolist())
        self.operations.append(f"{function}{plain}")
        return function(*args, **kwargs or {})


class _Returned:
    """The structure of what the module returns, with places for the engine's outputs."""

    def __init__(self, outputs: Any, half: Any) -> None:
        leaves, self._structure = pytree.tree_flatten(outputs)
        self._places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        self._types = [
            (half or leaves[at].dtype) if leaves[at].dtype == torch.float32 else leaves[at].dtype
            for at in self._places
        ]
        self._leaves = [None if at in self._places else leaf for at, leaf in enumerate(leaves)]

    def around(self, arrays: list[Any]) -> Any:
        leaves = self._leaves.copy()
        for place, dtype, array in zip(self._places, self._types, arrays, strict=True):
            tensor = array if type(array) is torch.Tensor else torch.from_numpy(array)
            leaves[place] = tensor if tensor.dtype is dtype else tensor.to(dtype)
        return self._structure.unflatten(leaves)


def _spelled(value: Any) -> str:
    """With an object's plain attributes, as its own repr may be only its address."""
    if not hasattr(value, "__dict__"):
        return repr(value)
    return repr(
        [value, *(each for each in vars(value).values() if isinstance(each, int | float | str))]
    )


def _warning_first(method: Any) -> Any:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        warnings.warn(
            f"{method.__name__} is the original's method. It runs in PyTorch, and what it changes"
            " does not reach the engine.",
            stacklevel=2,
        )
        return method(*args, **kwargs)

    return call


class CompiledModule(torch.nn.Module):
    """`engine` is the loaded engine, and `result` its run. Other attributes are the original's."""

    def __init__(
        self,
        module: torch.nn.Module,
        example: Arguments,
        program: Program,
        engine: LoadedEngine,
        result: Result,
    ) -> None:
        super().__init__()
        self.engine, self.result, self.training = engine, result, False
        self._original = module
        self._program, self._signature = program, inspect.signature(module.forward)
        self._types = {tensor.name: getattr(torch, tensor.dtype) for tensor in engine.inputs}
        self._outputs = [tensor.name for tensor in result.model.outputs] if result.model else []
        self._operations: list[str] = []
        self._names: dict[object, list[str]] = {}
        # transformers picks a module's arguments by the signature of its `forward`.
        self.forward = functools.wraps(module.forward)(functools.partial(self._forward))
        self._numbers = {
            name: leaf
            for name, leaf in named_leaves(example.values).items()
            if type(leaf) in (int, float, str)
        }
        self._returned = {self._split(example.values)[1]: self._try(example)}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_original" not in vars(self):
            raise AttributeError(name)
        found = getattr(self._original, name)
        is_plain = not inspect.ismethod(found) or name.startswith(("_", "get_", "can_"))
        return found if is_plain else _warning_first(found)

    def __setattr__(self, name: str, value: Any) -> None:
        """The original is no submodule, or `to` and `train` would change it."""
        is_own = name.startswith("_") or name in vars(self) or "_returned" not in vars(self)
        if not is_own and getattr(self._original, name, value) is not value:
            raise AttributeError(
                f"the engine would not follow {name}. Compile it again from the changed original."
            )
        object.__setattr__(self, name, value)

    def parameters(self, recurse: bool = True) -> Iterator[torch.nn.Parameter]:
        """Views of the original's, from which callers read a module's device and type."""
        for each in self._original.parameters(recurse):
            yield torch.nn.Parameter(each.detach(), requires_grad=False)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        form = (len(args), *kwargs)
        if form not in self._names:
            self._names[form] = Arguments(self._signature, args, kwargs).names
        values = dict(zip(self._names[form], (*args, *kwargs.values()), strict=True))
        tensors, constants = self._split(values)
        if constants not in self._returned:
            self._returned[constants] = self._try(Arguments(self._signature, args, kwargs))
        for name, dtype in self._types.items():
            if dtype.is_floating_point and tensors[name].dtype is not dtype:
                tensors[name] = tensors[name].to(dtype)
        outputs = self.engine(tensors)
        return self._returned[constants].around([outputs[name] for name in self._outputs])

    def _split(self, values: Mapping[str, Any]) -> tuple[dict[str, torch.Tensor], object]:
        """A call's tensors, and a key for its other arguments."""
        if not all(isinstance(value, _PLAIN) for value in values.values()):
            values = named_leaves(values)
        tensors, others = {}, []
        for name, value in values.items():
            if not isinstance(value, torch.Tensor):
                others.append((name, _spelled(value)))
            elif name in self._types:
                tensors[name] = value
            else:
                others.append((name, "a tensor"))
        if len(tensors) < len(self._types):
            missing = listed(name for name in self._types if name not in tensors)
            raise InputError(
                f"this call lacks the tensors {missing}. Compile it with the same ones."
            )
        return tensors, tuple(others)

    def _try(self, arguments: Arguments) -> _Returned:
        """What the engine does not take is fixed in it, so new arguments must change no operation."""
        extra = [name for name in arguments.tensors() if name not in self._types]
        leaves = named_leaves(arguments.values)
        given = {name: leaf for name, leaf in leaves.items() if not isinstance(leaf, torch.Tensor)}
        with torch.inference_mode(False):
            examples = {name: tensor.clone() for name, tensor in self._program.examples.items()}
            examples |= {name: torch.empty(0).as_subclass(_Unread) for name in extra}
        try:
            module = inference_copy(self._program.module)
            with _trying, evaluating(self._original), inference(), _Recorder() as recorder:
                outputs = arguments.call(module, examples)
        except _Unread.Read:
            raise InputError(
                f"the module reads {listed(extra)}, which was not among its example inputs."
                " Compile it with the same ones."
            ) from None
        found, compiled = list(output_tensors(outputs).values()), self._program.example_outputs
        is_same = len(found) == len(compiled) and all(map(same, found, compiled.values()))
        self._operations = self._operations or recorder.operations  # the example comes first
        is_same = is_same and recorder.operations == self._operations
        if not is_same or any(given.get(n, value) != value for n, value in self._numbers.items()):
            spelled = listed(f"{name}={value!r}" for name, value in given.items())
            raise InputError(
                f"with these arguments ({spelled}), the module is not the one that was compiled."
                " Compile it with them, or pass what varies as a tensor."
            )
        return _Returned(outputs, half_type(self._original))

    def __reduce_ex__(self, _: Any) -> Any:
        raise TrtflowError(
            f"a compiled module can't be copied or pickled. Its engine is saved in {self.result.folder}"
        )

    def extra_repr(self) -> str:
        return f"{type(self._original).__name__}, {self.engine!r}"
