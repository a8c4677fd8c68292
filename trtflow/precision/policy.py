"""Deciding which nodes must stay in fp32, and why."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from trtflow.graph.facts import Seen
from trtflow.graph.nodes import SHAPE_ONLY, constant, floats, walk
from trtflow.precision import patterns, positions

# A quarter of fp16's largest number, since real inputs go further than samples do.
LARGEST = 16_000.0
_LARGEST_AT_WORST = 56_000.0
# Just above its smallest normal number: below that, digits are lost one by one.
SMALLEST = 1e-4
# Adding any score under LARGEST to this stays finite.
MASK = -49_152.0

_SENSITIVE = {
    "CumSum": "a running sum",
    "LpNormalization": "a normalization that squares its input",
    "LRN": "a normalization that squares its input",
    "MeanVarianceNormalization": "a normalization that squares its input",
    "NonMaxSuppression": "takes coordinates",
    "Loop": "a loop, whose values can't be measured",
    "Scan": "a loop, whose values can't be measured",
}
_BIAS_INPUT = {"Conv": 2, "ConvTranspose": 2, "Gemm": 2, "LayerNormalization": 2}


def keep_in_fp32(
    model: ir.Model, seen: Mapping[str, Seen] | None, *, narrow: bool
) -> dict[ir.Node, str]:
    """`seen` is None where nothing could be measured.

    With `narrow` (fp16), also keep nodes whose values leave its range, and fit Softmax masks to it.
    """
    nodes = [node for node in walk(model.graph) if floats([*node.inputs, *node.outputs])]
    kept = {node: _SENSITIVE[node.op_type] for node in nodes if node.op_type in _SENSITIVE}
    for reason, found in (
        ("part of a normalization", patterns.normalizations(nodes)),
        ("takes a large offset from an input", patterns.standardizations(nodes)),
        ("guards a division with a tiny constant", patterns.guarded_divisions(nodes, SMALLEST)),
        ("arithmetic on sizes, positions or masks", patterns.index_arithmetic(nodes)),
        ("TensorRT pads its sequences with fp32 zeros", filter(_takes_lengths, nodes)),
        ("computes or takes coordinates", positions.coordinates(nodes)),
        ("computes or takes a phase", positions.phases(nodes, seen or {})),
    ):
        for node in found:
            kept.setdefault(node, reason)
    masked = _fit_masks(nodes) if narrow else set()
    for node in nodes if narrow else ():
        if node not in kept and (problem := _out_of_range(node, seen, masked)):
            kept[node] = problem
    return {node: why for node, why in kept.items() if node.op_type not in SHAPE_ONLY}


def _takes_lengths(node: ir.Node) -> bool:
    return node.op_type in ("LSTM", "GRU", "RNN") and any(node.inputs[4:5])


def _fit_masks(nodes: Sequence[ir.Node]) -> set[ir.Value]:
    """Raise Softmax masks to MASK, so that attention stays one fused fp16 kernel."""
    sources = {value: constant(value) for node in nodes for value in floats(node.inputs)}
    for node in nodes:
        if node.op_type == "ConstantOfShape" and "value" in node.attributes:
            sources[node.outputs[0]] = node.attributes["value"].as_tensor().numpy()
    masked: set[ir.Value] = set()
    for source, array in sources.items():
        if array is None or not array.size or not array.min() < -LARGEST:
            continue
        carriers = patterns.masked_scores(source)
        # The order among masked scores counts for nothing only if all are equally far down.
        if carriers and np.isin(array, (0, array.min())).all():
            masked |= carriers
            fitted = ir.tensor(
                np.where(np.isinf(array), array, np.maximum(array, np.float32(MASK)))
            )
            if producer := source.producer():
                producer.attributes["value"] = ir.AttrTensor("value", fitted)
            else:
                source.const_value = fitted
    return masked


def _out_of_range(
    node: ir.Node, seen: Mapping[str, Seen] | None, masked: set[ir.Value]
) -> str | None:
    for index, value in enumerate([*node.inputs, *node.outputs]):
        if not floats([value]) or value in masked or value is None:
            continue
        if (array := constant(value)) is not None:
            peak = float(max(array.max(initial=0), -array.min(initial=0)))
            # A bias that rounds to zero is lost in what it is added to anyway.
            added = node.op_type in ("Add", "Sub", "BatchNormalization")
            low = 1.0 if added or _BIAS_INPUT.get(node.op_type) == index else peak or 1.0
            record = Seen(peak, low)
        elif seen is None:
            continue
        elif value.name in seen:
            record = seen[str(value.name)]
        else:
            return "no sample reaches it"
        if record.high > LARGEST:
            return f"values reach {record.high:.3g}"
        if record.worst > _LARGEST_AT_WORST:
            return f"values reach {record.worst:.3g} on random inputs of 0 to 255"
        if record.low < SMALLEST:
            return f"values stay under {record.low:.3g}"
    return None
