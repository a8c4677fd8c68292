"""What to tell a user whose graph the builder does not take. Only what can work is suggested."""

import re
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from pathlib import Path

from trtflow.artifacts import Context, Profiles, Tensor
from trtflow.backends import Backend
from trtflow.backends.options import BuildOptions, Refusal
from trtflow.config.precisions import precision_named
from trtflow.graph.cached import facts_of
from trtflow.graph.facts import WEIGHTED
from trtflow.graph.profiles import dims_override
from trtflow.system.errors import CannotRun, OutOfResources, TrtflowError, listed

_FIRST_OPSET = 7  # that ONNX Runtime has kernels for
_QUANTIZED = re.compile(r"Quantize|^QLinear|^Q[A-Z][a-z]|Integer|NBits")
_REQUANTIZE = (
    "It is quantized in a form that is for ONNX Runtime. Give the model as it was before that,"
    " with precision=int8 and `data`, or quantize it to symmetric int8 Q/DQ."
)


def for_graph(
    path: Path, refusals: Sequence[Refusal], backend: Backend, context: Context, *, converted: bool
) -> str:
    """`converted` says that its precision is this run's choice, and not the model's own."""
    if not refusals and (layers := _batch_first_layers(path)):
        return f"TensorRT ignores layout=1, as in {listed(layers)}. Export the model with layout=0."
    if obstacle := obstacle_to_partitioning(path, refusals, backend, context, converted=converted):
        return obstacle
    operators = [each.operator for each in refusals] or facts_of(path, context).operators
    if not converted and any(map(_QUANTIZED.search, operators)):
        return f"{_REQUANTIZE}\n  Or run it as it is, on the CPU:  backend=onnxruntime"
    if refusals and not _leaves_work(path, refusals):
        return "That leaves TensorRT nothing to do. Run the model on the CPU:  backend=onnxruntime"
    what = "them" if refusals else "what it lacks"
    return f"Run {what} on ONNX Runtime and the rest on TensorRT:  partition.enabled=true"


def obstacle_to_partitioning(
    path: Path, refusals: Sequence[Refusal], backend: Backend, context: Context, *, converted: bool
) -> str | None:
    """Cutting a graph starts with running all of it on ONNX Runtime."""
    from trtflow.graph import io
    from trtflow.graph.session import Session

    precision = precision_named(facts_of(path, context).precision)
    if not precision.on_cpu:
        remedy = "Ask for:  precision=fp16" if converted else "Export the model in fp32 or fp16."
        return f"ONNX Runtime's CPU provider can't take part in {precision.name}. {remedy}"
    try:
        Session(path, optimize=False)
    except CannotRun as error:
        if (opset := io.read(path).opset_imports.get("", _FIRST_OPSET)) < _FIRST_OPSET:
            return (
                f"Opset {opset} is too old for ONNX Runtime as well. Export the model with a later"
                " one, or convert it with onnx.version_converter, which may need fixed sizes."
            )
        if "not a registered function/op" not in str(error) and "No Op registered" not in str(
            error
        ):
            return f"The graph can't be cut around that, as {error}"
        return backend.advice_on_plugins([each.operator for each in refusals])
    return None


def _batch_first_layers(path: Path) -> list[str]:
    from trtflow.graph import io

    nodes = io.read(path).graph.all_nodes()
    return [str(node.name) for node in nodes if node.attributes.get_int("layout") == 1]


def _leaves_work(path: Path, refusals: Sequence[Refusal]) -> bool:
    from trtflow.graph import io

    refused = {each.node for each in refusals}
    nodes = [node for node in io.read(path).graph if node.op_type not in ("Cast", "Identity")]
    heavy = [node for node in nodes if node.op_type in WEIGHTED]
    return any(node.name not in refused for node in heavy or nodes)


def for_sizes(problem: str, inputs: Sequence[Tensor], profiles: Profiles) -> str | None:
    """Where the builder finds a range's end unequal to a smaller size, as at a table's end."""
    if len(profiles) > 1 or not (found := re.search(r"violated: (\d+) != (\d+)", problem)):
        return None
    limit, asked = sorted(map(int, found.groups()))
    for tensor in inputs:
        span = profiles[0][tensor.name]
        for dim, *bounds in zip(tensor.dims, span.min, span.opt, span.max, strict=False):
            if dim and bounds[2] == asked and limit > 1:
                override = dims_override(dim, [min(size, limit) for size in bounds])
                return f'The graph seems to hold "{dim}" to {limit}:  {override}'
    return None


def for_settings(asked: BuildOptions, build: Callable[[BuildOptions], object]) -> str | None:
    """The settings without which the graph builds, if there are such."""
    defaults = {each.name: each.default for each in fields(asked) if each.name in asked.given()}

    def builds_without(names: Sequence[str]) -> bool:
        try:
            build(replace(asked, **{name: defaults[name] for name in names}))  # type: ignore[arg-type]
        except OutOfResources:
            raise
        except TrtflowError:
            return False
        return True

    blamed = list(defaults)
    if not (blamed and builds_without(blamed)):
        return None
    for name in defaults:
        others = [each for each in blamed if each != name]
        if others and builds_without(others):
            blamed = others
    return f"It builds without {' and '.join(f'build.{name}' for name in blamed)}:  {unset(blamed)}"


def unset(names: Sequence[str]) -> str:
    return " ".join(
        f"'build.{name}=[]'" if name == "target_gpus" else f"build.{name}=null" for name in names
    )
