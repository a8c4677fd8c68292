"""The least time that a GPU could take for each layer: its products at full rate, or its bytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from trtflow.artifacts import Layer, Optimization, Shape
from trtflow.config.precisions import precision_named
from trtflow.graph import io, taps
from trtflow.graph.facts import WEIGHTED, Seen
from trtflow.graph.rounding import with_rounding
from trtflow.graph.shapes import infer_types
from trtflow.precision import shares
from trtflow.samples.records import Arrays
from trtflow.system.gpu import Gpu

# Dense fp16 multiply-adds on one multiprocessor's tensor cores in one cycle, from NVIDIA's data sheets.
_A_CYCLE = {75: 512, 80: 1024, 86: 512, 87: 1024, 89: 512, 90: 2048, 100: 4096, 120: 512}


@dataclass(frozen=True)
class Peak:
    """What a GPU can do in a millisecond."""

    fp16_multiply_adds: float
    bytes: float


def peak_of(gpu: Gpu) -> Peak | None:
    from cuda.bindings import driver as cu

    from trtflow.runtime.cuda import check

    if not (a_cycle := _A_CYCLE.get(int(gpu.capability.removeprefix("sm")))):
        return None
    check(cu.cuInit(0))
    device = check(cu.cuDeviceGet(gpu.index))
    attributes = (
        cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
        cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CLOCK_RATE,
        cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
        cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
    )
    count, khz, memory_khz, bits = (check(cu.cuDeviceGetAttribute(a, device)) for a in attributes)
    return Peak(count * khz * a_cycle, 2 * memory_khz * bits / 8)


def least_ms(
    layers: Sequence[Layer],
    graph: Path,
    optimization: Optimization | None,
    inputs: Arrays,
    peak: Peak,
    scratch: Path,
) -> list[float]:
    """For each layer of the engine that was built from `graph`, in a call on `inputs`.

    A node that several layers name counts for the slowest of them.
    """
    model = io.read(graph)
    infer_types(model)
    shapes = _shapes(graph, inputs, scratch)
    counts = shares.operations(model, {name: Seen(shape=shape) for name, shape in shapes.items()})
    slowest_first = sorted(range(len(layers)), key=lambda at: -layers[at].ms)
    holders: dict[str, list[int]] = {}
    for at in slowest_first:
        for name in layers[at].nodes:
            holders.setdefault(name, []).append(at)
    members: list[list[ir.Node]] = [[] for _ in layers]
    for node in model.graph:
        names = optimization.originals([str(node.name)]) if optimization else (str(node.name),)
        found = [at for name in names[:1] for at in holders.get(name, ())]
        whole = [at for at in found if set(names) <= set(layers[at].nodes)]
        if whole and node.name in counts:
            members[whole[0]].append(node)
    return [_least_ms(nodes, counts, shapes, peak) if nodes else 0.0 for nodes in members]


def _shapes(graph: Path, inputs: Arrays, scratch: Path) -> dict[str, Shape]:
    model = taps.prepared(with_rounding(graph))
    _, seen = taps.tap(model, list(taps.float_results(model.graph)), inputs, scratch)
    return {name: tuple(map(int, each.shape)) for name, each in (seen | inputs).items()}


def _least_ms(
    nodes: Sequence[ir.Node], counts: dict[str, int], shapes: dict[str, Shape], peak: Peak
) -> float:
    """It must at least read its first operand and its weights, and write its last result."""

    def size(node: ir.Node, value: ir.Value | None) -> int:
        if value is None:
            return 0
        shape = shapes.get(str(value.name)) or value.shape or ()
        return _width(node) * math.prod(dim for dim in shape if isinstance(dim, int))

    products = [node for node in nodes if node.op_type in WEIGHTED]
    moved = size(nodes[0], nodes[0].inputs[0]) + size(nodes[-1], nodes[-1].outputs[0])
    moved += sum(size(node, node.inputs[1]) for node in products)
    as_fp16 = sum(counts[str(node.name)] * _width(node) / 2 for node in products)
    return max(as_fp16 / peak.fp16_multiply_adds, moved / peak.bytes)


def _width(node: ir.Node) -> int:
    """In bytes. Products in a type half as wide are twice as fast."""
    name = shares.precision_of(node)
    return int(ir.DataType[precision_named(name).onnx_type].itemsize) if name else 0
