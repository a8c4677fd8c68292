"""Reading a model's inputs, outputs and operators, and which values its inputs may take."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from trtflow.artifacts import Tensor
from trtflow.config.precisions import PRECISIONS
from trtflow.graph import io
from trtflow.graph.dependence import Dependence
from trtflow.graph.facts import Domain, Facts
from trtflow.graph.nodes import constant, dim_name, moves
from trtflow.graph.shapes import infer_types
from trtflow.system.errors import TrtflowError

# Inputs whose values set the shape of an operator's output.
_SIZES = {("Reshape", 1), ("Resize", 3), ("Expand", 1), ("Tile", 1), ("ConstantOfShape", 0)}
_SIZES |= {
    ("TopK", 1),
    ("Pad", 1),
    *(("Slice", i) for i in (1, 2)),
    *(("Range", i) for i in (0, 1)),
}


def survey(path: Path) -> Facts:
    model = io.read(path)
    infer_types(model)
    graph = model.graph
    tensors = [value.const_value for value in io.initializers(model)]
    external = [t for t in tensors if isinstance(t, ir.ExternalTensor)]
    ends = sorted((str(t.location), (t.offset or 0) + t.nbytes) for t in external)
    operators = Counter(node.op_type for node in graph.all_nodes())
    for value in graph.inputs:
        if isinstance(value.type, ir.TensorType) and value.shape is None:
            raise TrtflowError(f'input "{value.name}" has no shape. Export it with its rank.')
    dependence = Dependence(graph)
    comparisons = list(dependence.comparisons())
    domains = {}
    for value in graph.inputs:
        compared = {number for sources, number in comparisons if value.name in sources}
        domains[str(value.name)] = replace(_domain(value), compared=tuple(sorted(compared)))
    return Facts(
        inputs=tuple(_tensor(index, value) for index, value in enumerate(graph.inputs)),
        outputs=tuple(_tensor(index, value) for index, value in enumerate(graph.outputs)),
        operators=dict(operators.most_common()),
        weights=dict(ends),
        domains=domains,
        precision=_precision(model),
        sources={str(value.name): dependence.sources(value) for value in graph.outputs},
        branches=dependence.branches(),
        labelled_outputs=tuple(dependence.labelled_outputs()),
        has_decisions=bool(dependence.decisions()),
        special_sizes=tuple(dependence.special_sizes()),
        row_hazard=dependence.row_hazard(),
    )


def _tensor(index: int, value: ir.Value) -> Tensor:
    if not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.STRING:
        raise TrtflowError(
            f'"{value.name}" is of type {value.type}; inputs and outputs must be numeric tensors.'
        )
    dims = list(value.shape or ())
    shape = tuple(dim if isinstance(dim, int) and dim >= 0 else -1 for dim in dims)
    return Tensor(
        index, str(value.name), value.type.dtype.numpy().name, shape, tuple(map(dim_name, dims))
    )


def _precision(model: ir.Model) -> str:
    """The lowest precision that the model computes in as it arrives."""
    nodes = list(model.graph.all_nodes())
    quantized = {
        node.inputs[0].dtype
        for node in nodes
        if node.op_type == "DequantizeLinear" and node.inputs[0] is not None
    }
    is_quantized = bool(quantized) or any(
        re.fullmatch("QLinear.+|(MatMul|Conv)Integer", node.op_type) for node in nodes
    )
    computed = {value.dtype for node in nodes if node.op_type != "Cast" for value in node.outputs}
    # The CPU can't even take such a tensor in or give it out.
    computed |= {ir.DataType.BFLOAT16} & {
        v.dtype for v in (*model.graph.inputs, *model.graph.outputs)
    }
    rows = [row for row in PRECISIONS.values() if row.is_quantized == is_quantized]
    types = quantized if is_quantized else computed
    present = [row for row in rows if ir.DataType[row.onnx_type] in types]
    return (present[-1] if present else rows[0]).name


def _domain(source: ir.Value) -> Domain:
    """Follow an input to the operators that limit its values."""
    assert source.dtype is not None
    name, rank = str(source.name).lower(), len(source.shape or ())
    if rank and "mask" in name and (rank <= 2 or not source.dtype.is_floating_point()):
        return Domain("mask")
    low, highs, uses = 0, [], set()
    waiting, seen = [(source, 0)], {source}
    while waiting:
        value, offset = waiting.pop()
        for node, index in value.uses():
            uses.add((node.op_type, index))
            if (size := _indexed_size(node, index)) is not None:
                low = max(low, -offset)
                highs.append(size - offset)
            added = constant(node.inputs[1 - index]) if node.op_type == "Add" else None
            shifts = added is not None and added.size == 1 and added.dtype.kind == "i"
            if (moves(node, index) or node.op_type == "Cast" or shifts) and node.outputs[
                0
            ] not in seen:
                seen.update(node.outputs)
                step = added.item() if added is not None else 0
                waiting += [(output, offset + step) for output in node.outputs]
    if source.dtype.is_floating_point() and not highs:
        if uses & {("Acos", 0), ("Asin", 0), ("Atanh", 0)}:
            return Domain("unit")
        positive = {("Log", 0), ("Sqrt", 0), ("Div", 1), ("Reciprocal", 0)}
        return Domain("positive" if uses & positive else "any")
    if rank <= 1 and uses & _SIZES and source.shape is not None and source.shape.is_static():
        return Domain("shape")
    if highs:
        return Domain("integer", low, max(min(highs), low + 1))
    if re.search(r"len(s|gths?)?$", name) or uses & {("LSTM", 4), ("GRU", 4), ("RNN", 4)}:
        return Domain("length")
    if uses & {("Div", 1), ("Mod", 1)}:
        return Domain("integer", 1, 8)
    pixels = {ir.DataType.UINT8: (0, 256), ir.DataType.INT8: (-128, 128)}
    return Domain("integer", *pixels.get(source.dtype, (0, 2)))


def _indexed_size(node: ir.Node, index: int) -> int | None:
    """How many entries there are to choose from, if input `index` is a choice among them."""
    if node.op_type == "OneHot" and index == 0 and (depth := constant(node.inputs[1])) is not None:
        return int(depth.item())
    if index != 1 or not node.op_type.startswith(("Gather", "Scatter")):
        return None
    shape = node.inputs[0].shape if node.inputs[0] is not None else None
    if shape is None:
        return 1
    axes = (
        list(shape) if node.op_type.endswith("ND") else [shape[node.attributes.get_int("axis", 0)]]
    )
    return min(size if isinstance(size, int) else 1 for size in axes)
