"""A PyTorch model with named tensors in and out: tracing it, exporting it and running it."""

import contextlib
import functools
import hashlib
import io
import logging
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from trtflow.graph import io as graphs
from trtflow.sources.pytorch.idioms import FilledUnderMasks, any_batch, any_length
from trtflow.sources.pytorch.source import Export
from trtflow.system.errors import TrtflowError

Dims = tuple[str | None, ...]
Forward = Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]]
_LIBRARY = Path(torch.__file__).parent


class _Flat(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, call: Forward, inputs: Sequence[str]) -> None:
        super().__init__()
        self.model, self._call, self._inputs = module, call, inputs

    def forward(self, tensors: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        with FilledUnderMasks():
            return tuple(self._call(dict(zip(self._inputs, tensors, strict=True))).values())


class Program:
    """`call` runs `module` on tensors by name. `dims` names each input's axes that may vary."""

    def __init__(
        self,
        module: torch.nn.Module,
        call: Forward,
        examples: Mapping[str, torch.Tensor],
        dims: Mapping[str, Dims],
        note: str | None = None,
    ) -> None:
        self.module, self._call, self._note = module, call, note
        self.examples, self.dims = dict(examples), dict(dims)
        self.limits: dict[str, tuple[int, int]] = {}

    def answers(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        tensors = {name: as_tensor(arrays[name]) for name in self.examples}
        return {name: as_array(value) for name, value in self._outputs(tensors).items()}

    def _outputs(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        with inference(), _explained("the PyTorch model raised"):
            outputs = self._call({name: tensor.clone() for name, tensor in tensors.items()})
        if not outputs:
            raise TrtflowError("the PyTorch model returns no tensor.")
        return {f"{n}_out" if n in tensors else n: value for n, value in outputs.items()}

    @functools.cached_property
    def example_outputs(self) -> dict[str, torch.Tensor]:
        first = self._outputs(self.examples)
        state = [buffer.clone() for buffer in self.module.buffers()]
        second = self._outputs(self.examples)
        # A buffer that the first call fills and the second leaves alone is only a cache.
        is_steady = all(map(same, state, self.module.buffers()))
        if not (is_steady and all(map(same, first.values(), second.values()))):
            raise TrtflowError(
                "the PyTorch model draws random numbers or changes its own state, which an engine"
                " can't.\n  If that is dropout or batch norm, call .eval() before you export it."
            )
        return first

    @functools.cached_property
    def traced(self) -> Any:
        """Tracing fixes an axis of size 1, so such examples are doubled, if the model allows it."""
        self.example_outputs  # noqa: B018  (examples that the model refuses are no fault of tracing)
        doubled = {
            name: tensor.repeat(
                [
                    2 if dim and size == 1 else 1
                    for dim, size in zip(dims, tensor.shape, strict=True)
                ]
            )
            for (name, tensor), dims in zip(self.examples.items(), self.dims.values(), strict=True)
        }
        if any(doubled[name].shape != tensor.shape for name, tensor in self.examples.items()):
            with contextlib.suppress(TrtflowError):
                if not self._fixed(program := self._trace(doubled)):
                    return program
        return self._trace(self.examples)

    def _trace(self, examples: Mapping[str, torch.Tensor]) -> Any:
        free = [
            {axis: torch.export.Dim.AUTO for axis, dim in enumerate(dims) if dim}
            for dims in self.dims.values()
        ]
        # Cloned, since one tensor that is given twice would be traced as one input.
        tensors = tuple(tensor.clone() for tensor in examples.values())
        flat = _Flat(self.module, self._call, list(examples))
        flat.training = False
        trace = functools.partial(
            torch.export.export, flat, (tensors,), dynamic_shapes=(tuple(free),)
        )
        with inference(), any_length(), _quiet(), _explained("PyTorch can't trace the model"):
            # Some code needs `len` to be an int, as for a key.
            with contextlib.suppress(TypeError), any_batch(self.module):
                return trace()
            return trace()

    def _fixed(self, program: Any) -> dict[str, int]:
        return {
            dim: int(size)
            for dims, shape in zip(self.dims.values(), input_shapes(program), strict=True)
            for dim, size in zip(dims, shape, strict=True)
            if dim and (isinstance(size, int) or size.node.expr.is_number)
        }

    def _assumed(self) -> tuple[str, ...]:
        dims = list(self.dims.values())

        def named(match: re.Match[str]) -> str:
            return dims[int(match[1])][int(match[2])] or match[0]

        guards = getattr(self.traced, "_guards_code", ())
        spelled = (re.sub(r"L\['tensors'\]\[(\d+)\]\.size\(\)\[(\d+)\]", named, g) for g in guards)
        return tuple(dict.fromkeys(g for g in spelled if not re.fullmatch(r"(\w+) == \1", g)))

    def fingerprint(self) -> str:
        """The hash of the traced graph, its weights and its names."""
        program = self.traced
        graphs_ = [m for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule)]
        tensors = program.state_dict | program.constants
        described = (
            [each.code for each in graphs_],
            [(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()],
            [tensor.dtype for tensor in self.examples.values()],
            (self.dims, input_shapes(program), list(self.example_outputs), self._assumed()),
        )
        hasher = hashlib.sha256(repr(described).encode())
        for tensor in tensors.values():
            hasher.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy())
        return hasher.hexdigest()

    def export(self, folder: Path) -> Export:
        """The fused attention of some models, such as T5 and timm's MaxViT, does not export."""
        self.example_outputs  # noqa: B018  (its errors are not the exporter's)
        try:
            return self._export(folder)
        except TrtflowError:
            models = [m for m in self.module.modules() if hasattr(m, "set_attn_implementation")]
            fused = [m for m in self.module.modules() if getattr(m, "fused_attn", False)]
            if not (models or fused):
                raise
        for layer in fused:
            layer.fused_attn = False
        for model in models:
            model.set_attn_implementation("eager")
        vars(self).pop("traced", None)
        return self._export(folder)

    def _export(self, folder: Path) -> Export:
        program = self.traced
        with (
            inference(),
            any_length(),
            _quiet(),
            _explained("PyTorch can't export the model to ONNX"),
        ):
            model = torch.onnx.export(
                program,
                input_names=list(self.examples),
                output_names=list(self.example_outputs),
                verbose=False,
            ).model
        _name_dims(model, self.dims)
        for node in model.graph.all_nodes():
            node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)  # paths on this machine
        path = graphs.save(model, folder / "model.onnx")
        return Export(path, self._fixed(program), self._assumed(), self._note, self.limits)


def input_shapes(program: Any) -> list[Any]:
    names = set(program.graph_signature.user_inputs)
    values = (node.meta["val"] for node in program.graph.nodes if node.name in names)
    return [tuple(value.shape) for value in values if isinstance(value, torch.Tensor)]


def _name_dims(model: ir.Model, dims: Mapping[str, Dims]) -> None:
    """In place of tracing's symbols, such as s77, also inside an expression."""
    names: dict[str, str] = {}
    for value in model.graph.inputs:
        assert value.shape is not None
        sizes = list(zip(value.shape, dims[str(value.name)], strict=True))
        names |= {str(size): dim for size, dim in sizes if dim and str(size).isidentifier()}
        value.shape = ir.Shape([dim or size for size, dim in sizes])
    for value in (value for node in model.graph.all_nodes() for value in node.outputs):
        if value.shape is not None and not value.shape.is_static():
            value.shape = ir.Shape(
                [
                    size
                    if isinstance(size, int) or size.value is None
                    else re.sub(r"\w+", lambda word: names.get(word[0], word[0]), size.value)
                    for size in value.shape
                ]
            )


def as_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(np.array(array))


def as_array(tensor: torch.Tensor) -> np.ndarray:
    return np.asarray((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach())


def same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, 1e-5, 1e-7, equal_nan=True)


@contextlib.contextmanager
def inference() -> Iterator[None]:
    """Without nn.Transformer's fast path, which can't be traced and gives padding other values."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        # Whatever the caller's modes and default device are.
        with (
            torch.inference_mode(False),
            torch.autocast("cpu", enabled=False),
            torch.no_grad(),
            torch.device("cpu"),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter prints whole graphs, and warns of its own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    """The cause in a line, and the line of the model's code that met it."""
    try:
        yield
    except (TrtflowError, MemoryError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0][:300]}"
        if "data-dependent" in reason:
            reason = "it branches on a tensor's values. Write that with torch.where or torch.cond"
        frames = [
            frame
            for frame in traceback.extract_tb(cause.__traceback__)
            if frame.line
            and not any(map(Path(frame.filename).is_relative_to, (_LIBRARY, Path(__file__).parent)))
            and not frame.filename.endswith("contextlib.py")
        ]
        place = "".join(f"\n  {f.filename}:{f.lineno}:  {f.line}" for f in frames[-1:])
        raise TrtflowError(f"{what}: {reason}{place}") from error
