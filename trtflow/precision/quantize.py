"""Q/DQ pairs, placed by ONNX Runtime's quantizer and put in the form that TensorRT fuses."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from trtflow.config.precisions import Precision
from trtflow.graph.facts import WEIGHTED
from trtflow.graph.nodes import constant, is_float

_QUANTIZERS_LARGEST = 127  # it is always asked for int8


def candidates(model: ir.Model) -> list[ir.Node]:
    return [
        node
        for node in model.graph
        if node.op_type in WEIGHTED
        and is_float(node.outputs[0])
        and constant(node.inputs[0]) is None
        and (weight := constant(node.inputs[1])) is not None
        and weight.ndim >= 2
    ]


def suits_fp8(node: ir.Node) -> bool:
    """TensorRT's fp8 convolutions take channels in sixteens, and filters of 32 values at most."""
    weight = constant(node.inputs[1])
    assert weight is not None
    return not node.op_type.startswith("Conv") or not (
        weight.shape[0] % 16 or weight.shape[1] % 16 or weight[0, 0].size > 32
    )


def channel_axis(node: ir.Node, rank: int) -> int:
    """The axis of a weight along which the node's output channels lie."""
    if node.op_type == "Gemm":
        return 1 - node.attributes.get_int("transB", 0)
    return {"Conv": 0, "ConvTranspose": 1}.get(node.op_type, rank - 1)


def quantize(
    model: ir.Model,
    names: Collection[str],
    peaks: Mapping[str, float],
    precision: Precision,
    for_cpu: bool,
) -> ir.Model:
    """Symmetric: per tensor for activations, per channel for weights. Biases stay as they are."""
    from onnxruntime.quantization import CalibrationMethod, QuantType
    from onnxruntime.quantization.calibrate import TensorsData
    from onnxruntime.quantization.qdq_quantizer import QDQQuantizer
    from onnxruntime.quantization.quant_utils import add_infer_metadata

    chosen = [node for node in model.graph if node.name in names]
    for node in chosen:
        _unalias_bias(node)
    whole = filter(_cpu_fuses_only_whole, chosen) if for_cpu and precision.is_integer else ()
    results = [name for node in whole if peaks.get(name := str(node.outputs[0].name))]
    # The quantizer pairs all results or none; the pairs that are not wanted are taken out again.
    used = [
        str(value.name) for node in chosen for value in (node.inputs[0], *node.outputs) if value
    ]
    tops = {name: np.array(peaks.get(name) or 1, np.float32) for name in used}
    ends = {name: (np.array(-top), top) for name, top in tops.items()}
    options = {
        "ActivationSymmetric": True,
        "WeightSymmetric": True,
        "QuantizeBias": False,
        # TensorRT quantizes weights itself; so does ONNX Runtime only if they come quantized.
        "AddQDQPairToWeight": not (for_cpu and precision.on_cpu),
        "OpTypesToExcludeOutputQuantization": [] if results else list(WEIGHTED),
        "TensorQuantOverrides": {
            str(weight.name): [{"axis": channel_axis(node, len(weight.shape)), "symmetric": True}]
            for node in chosen
            if (weight := node.inputs[1]) is not None and weight.shape is not None
        },
    }
    proto: onnx.ModelProto = ir.to_proto(model)
    add_infer_metadata(proto)  # it has its types; without this mark it is saved and read again
    ranges, int8 = TensorsData(CalibrationMethod.MinMax, ends), QuantType.QInt8
    quantizer = QDQQuantizer(
        proto, True, False, int8, int8, ranges, list(names), [], list(WEIGHTED), options
    )
    result = ir.from_proto(quantizer.quantize_model())
    passes.TopologicalSortPass()(result)
    _spare_other_users(result, names, results)
    passes.RemoveUnusedNodesPass()(result)
    _set_type(result, precision)
    return result


def _unalias_bias(node: ir.Node) -> None:
    """PyTorch shares equal biases through an Identity, which the quantizer logs a warning for."""
    alias = bias.producer() if (bias := (*node.inputs, None)[2]) else None
    if alias and alias.op_type == "Identity":
        node.replace_input_with(2, alias.inputs[0])


def _cpu_fuses_only_whole(node: ir.Node) -> bool:
    """Whether ONNX Runtime computes it in int8 only if its result is quantized too."""
    after = {user.op_type for user in node.outputs[0].consumers()}
    return not node.outputs[0].is_graph_output() and (
        node.op_type == "Conv" or bool(after & {"Relu", "Clip"})
    )


def _spare_other_users(model: ir.Model, names: Collection[str], but: Collection[str]) -> None:
    """The quantizer gives every user of a tensor the rounded one, pinned nodes included."""
    for node in model.graph:
        quantizer = node.inputs[0].producer() if node.inputs and node.inputs[0] else None
        if node.op_type == "DequantizeLinear" and quantizer and (source := quantizer.inputs[0]):
            rounded = node.outputs[0]
            for user, index in list(rounded.uses()) if source.name not in but else ():
                if user.name not in names:
                    user.replace_input_with(index, source)
            for index, output in enumerate(model.graph.outputs):
                if output is rounded:
                    model.graph.outputs[index] = source
                    source.name, rounded.name = rounded.name, source.name
            rounded.type, rounded.shape = source.type, source.shape


def _set_type(model: ir.Model, precision: Precision) -> None:
    """fp8 takes the same places as int8, with the same peaks mapped onto its own range."""
    dtype = ir.DataType[precision.onnx_type]
    assert precision.largest
    pairs = [node for node in model.graph if node.op_type == "QuantizeLinear"]
    for scale, zero in dict.fromkeys((node.inputs[1], node.inputs[2]) for node in pairs):
        values = constant(scale)
        assert scale is not None and zero is not None and values is not None
        scaled = values * _QUANTIZERS_LARGEST / precision.largest
        scale.const_value = ir.tensor(np.asarray(scaled, np.float32))
        zero.const_value, zero.dtype = (
            ir.Tensor(np.zeros(values.shape, dtype.numpy()), dtype),
            dtype,
        )
    for node in pairs:
        node.outputs[0].dtype = dtype
