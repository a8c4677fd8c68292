"""The further Q/DQ pairs that standard TensorRT needs to stay in 8 bits between layers.

It fuses Conv, Add, Relu and the next Q into one kernel only if the Add's other operand arrives quantized,
and a pool takes 8 bits only behind a pair. NVIDIA's Model Optimizer puts its pairs in the same places.
"""

from collections.abc import Collection, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from trtflow.config.precisions import Precision
from trtflow.graph.nodes import constant

_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool")
_FUSED_BEHIND = ("BatchNormalization", "Relu", "Clip", "Add")


def add_pairs(
    model: ir.Model,
    quantized: Collection[str],
    spared: Collection[str],
    peaks: Mapping[str, float],
    precision: Precision,
) -> None:
    """`quantized` nodes have their pairs already. `spared` ones get none."""
    graph = model.graph
    rounded = {
        node.inputs[0]: user.outputs[0]
        for node in graph
        if node.op_type == "QuantizeLinear"
        for user in node.outputs[0].consumers()
    }
    for node, index in list(_places(graph, quantized, pools=precision.is_integer)):
        value = node.inputs[index]
        assert value is not None
        if node.name not in spared and (value in rounded or peaks.get(str(value.name))):
            if value not in rounded:
                rounded[value] = _pair(node, value, peaks[str(value.name)], precision)
            node.replace_input_with(index, rounded[value])
    graph.sort()


def _places(
    graph: ir.Graph, quantized: Collection[str], *, pools: bool
) -> Iterator[tuple[ir.Node, int]]:
    depths: dict[ir.Node | None, int] = {}
    for node in graph:
        depths[node] = 1 + max((depths.get(each, 0) for each in node.predecessors()), default=0)
        operands = [value for value in node.inputs if value is not None]
        if node.op_type == "Add" and all(constant(value) is None for value in operands):
            fusing = [
                i for i in (0, 1) if _comes_from_conv(operands[i], quantized, _FUSED_BEHIND[:1])
            ]
            if fusing:  # of two convolutions, the one that ends the longer path takes the Add
                yield node, 1 - max(fusing, key=lambda i: depths[operands[i].producer()])
        elif (
            pools
            and node.op_type in _POOLS
            and _comes_from_conv(operands[0], quantized, _FUSED_BEHIND)
        ):
            yield node, 0


def _comes_from_conv(
    value: ir.Value | None, quantized: Collection[str], through: Collection[str], steps: int = 3
) -> bool:
    node = value.producer() if value is not None else None
    if node is None or node.op_type.startswith("Conv"):
        return node is not None and node.name in quantized
    return (
        steps > 0
        and node.op_type in through
        and any(_comes_from_conv(each, quantized, through, steps - 1) for each in node.inputs)
    )


def _pair(user: ir.Node, value: ir.Value, peak: float, precision: Precision) -> ir.Value:
    graph, dtype = user.graph, ir.DataType[precision.onnx_type]
    assert graph is not None and precision.largest
    scale = ir.Tensor(np.array(peak / precision.largest, np.float32))
    constants = [
        ir.val(f"{value.name}/{role}", tensor.dtype, tensor.shape, const_value=tensor)
        for role, tensor in (
            ("scale", scale),
            ("zero", ir.Tensor(np.zeros((), dtype.numpy()), dtype)),
        )
    ]
    for each in constants:
        graph.register_initializer(each)
    last = value
    for operator in ("QuantizeLinear", "DequantizeLinear"):
        node = ir.node(operator, [last, *constants], name=f"{value.name}/{operator}")
        graph.insert_before(user, node)
        last = node.outputs[0]
        last.name = node.name
    return last


def fit_scales_to_fp16(model: ir.Model) -> None:
    """Each is rounded up, so that none becomes zero and no peak is cut off."""
    for scale in {node.inputs[1] for node in model.graph if node.op_type == "QuantizeLinear"}:
        if scale is not None and (exact := constant(scale)) is not None:
            near = exact.astype(np.float16)
            above = np.where(near < exact, np.nextafter(near, np.float16(np.inf)), near)
            scale.const_value = ir.Tensor(np.asarray(above, np.float32))
