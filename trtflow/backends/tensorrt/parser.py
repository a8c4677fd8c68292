"""TensorRT's ONNX parser. Runs in a worker."""

import bisect
import re
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtflow.artifacts import Tensor
from trtflow.backends.options import NoPlan, Refusal
from trtflow.backends.tensorrt import library
from trtflow.backends.tensorrt.library import Api
from trtflow.graph.facts import Facts
from trtflow.system.errors import OutOfResources, TrtflowError, lacks_memory, listed
from trtflow.system.gpu import Gpu

if TYPE_CHECKING:
    from trtflow.graph.cutting import Cuttable

_MOST_ROUNDS = 100


def start(name: str, plugins: Sequence[Path], gpu: Gpu | None) -> Api:
    """Load the library, with its log going to the worker's output, on the GPU if it needs one."""
    if gpu is not None:
        from cuda.bindings import driver as cu

        cu.cuInit(0)
        cu.cuCtxSetCurrent(cu.cuDevicePrimaryCtxRetain(cu.cuDeviceGet(gpu.index)[1])[1])
    api = library.load(name)
    api.listener = _log
    api.errors()  # of an earlier call to this worker
    api.load_plugins(plugins)
    return api


def _log(severity: str, message: str) -> None:
    if severity != "VERBOSE":
        print(f"[{severity}] {message}", file=sys.stderr, flush=True)


class Parsed:
    """A network, with the builder and the parser that own its memory."""

    def __init__(
        self, api: Api, path: Path, content: bytes | None = None, *, for_dla: bool = False
    ) -> None:
        self.builder = api.trt.Builder(api.logger)
        self.network = api.create_network(self.builder, for_dla=for_dla)
        self.parser = api.trt.OnnxParser(self.network, api.logger)
        # The path only says where external weights are.
        self.ok = self.parser.parse(content or path.read_bytes(), str(path))
        errors = map(self.parser.get_error, range(self.parser.num_errors))
        self.refusals = [
            Refusal(error.node_name(), error.node_operator(), _reason(error)) for error in errors
        ]
        for each in (each for each in self.refusals if lacks_memory(each.reason)):
            raise OutOfResources(f"{api.library} ran out of memory in the parser: {each.reason}")

    def inputs(self) -> dict[str, Any]:
        """By the model's names."""
        tensors, outputs = (
            map(self.network.get_input, range(self.network.num_inputs)),
            self.outputs(),
        )
        return {library.input_name(tensor.name, outputs): tensor for tensor in tensors}

    def outputs(self) -> dict[str, Any]:
        tensors = map(self.network.get_output, range(self.network.num_outputs))
        return {tensor.name: tensor for tensor in tensors}


def _reason(error: Any) -> str:
    lines = [line for line in error.desc().splitlines() if "catchCudaError" not in line]
    text = library.tidy(" ".join(lines))
    text = re.sub(r"^Invalid Node - \S*\s*|^Assertion failed: (false: )?", "", text)
    return "this operator is not supported" if text in ("", "false") else text


def describe(
    name: str,
    plugins: Sequence[Path],
    gpu: Gpu | None,
    path: Path,
    light: bytes | None,
    facts: Facts,
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]] | list[Refusal] | NoPlan:
    """The network's inputs and outputs, or every node that can't be in it.

    `light` is the graph with its weights left in the file, which is several times as fast to parse.
    """
    api = start(name, plugins, gpu)
    has = {api.dtype(each) for each in api.trt.DataType.__members__.values()} | {"float64"}
    if odd := [f'"{t.name}" is {t.dtype}' for t in facts.inputs if t.dtype not in has]:
        raise TrtflowError(f"{api.library} lacks the type of an input: {listed(odd)}.")
    parsed = Parsed(api, path, light)
    if light and not parsed.ok:  # the parser may refuse the file's name as a place of weights
        parsed = Parsed(api, path)
    never = library.refused_by_builder(api.library).keys() & facts.operators.keys()
    if never or facts.has_namesakes or not parsed.ok:
        return all_refusals(api, path, parsed)
    declared = {tensor.name: tensor for tensor in (*facts.outputs, *facts.inputs)}

    def tensors(found: dict[str, Any]) -> tuple[Tensor, ...]:
        described = []
        for index, (name, tensor) in enumerate(found.items()):
            shape, dims = tuple(tensor.shape), declared[name].dims
            dims = dims if len(dims) == len(shape) else (None,) * len(shape)
            dims = tuple(dim if size < 0 else None for size, dim in zip(shape, dims, strict=True))
            dtype = api.dtype(tensor.dtype)
            described.append(Tensor(index, name, dtype, shape, dims, tensor.is_shape_tensor))
        return tuple(described)

    return tensors(parsed.inputs()), tensors(parsed.outputs())


def all_refusals(api: Api, path: Path, parsed: Parsed) -> list[Refusal] | NoPlan:
    """The parser stops at the first node that fails late, so cut those out and ask again."""
    from trtflow.graph.cutting import Cuttable

    graph = Cuttable(path)
    known, never = graph.operators(), library.refused_by_builder(api.library)
    reasons = {name: never[operator] for name, operator in known.items() if operator in never}
    found = {n: Refusal(n, known[n], why) for n, why in (reasons | graph.namesakes()).items()}
    if not parsed.ok:
        parsed = Parsed(api, path, graph.without(found))
    for _ in range(_MOST_ROUNDS):
        new = {each.node: each for each in parsed.refusals if each.node in known.keys() - found}
        if parsed.refusals and not new and (name := _first_to_fail(api, path, graph, found)):
            new = {name: Refusal(name, known[name], parsed.refusals[0].reason)}
        if not new:
            break
        found |= new
        parsed = Parsed(api, path, graph.without(found))
    if not found:
        said = "; ".join(each.reason for each in parsed.refusals) or api.errors()
        return NoPlan(f"its parser said: {said}")
    return [found[name] for name in known if name in found]


def _first_to_fail(api: Api, path: Path, graph: "Cuttable", cut: Collection[str]) -> str | None:
    """For an error that names no node. None if the weights alone give it."""
    order = [name for name in graph.order if name not in cut]

    def fails(count: int) -> bool:
        return not Parsed(api, path, graph.without({*cut, *order[count:]})).ok

    count = bisect.bisect_left(range(len(order)), True, key=fails)
    return order[count - 1] if count else None
