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
from trtflow.graph.dequantizing import quantized_biases, quantized_weights
from trtflow.graph.domains import domain_of
from trtflow.graph.facts import WEIGHTED, Facts
from trtflow.graph.fused.expansion import expand
from trtflow.graph.nodes import dim_name, why_not_standard
from trtflow.graph.shapes import infer_types
from trtflow.system.errors import TrtflowError


def survey(path: Path) -> Facts:
    model, repairs = io.read_with_faults(path)
    infer_types(model)
    graph = model.graph
    tensors = [value.const_value for value in io.initializers(model)]
    external = [t for t in tensors if isinstance(t, ir.ExternalTensor)]
    ends = sorted((str(t.location), (t.offset or 0) + t.nbytes) for t in external)
    inline = sum(t.nbytes for t in tensors if isinstance(t, ir.LazyTensor))
    operators = Counter(node.op_type for node in graph.all_nodes())
    for value in graph.inputs:
        if isinstance(value.type, ir.TensorType) and value.shape is None:
            raise TrtflowError(f'input "{value.name}" has no shape. Export it with its rank.')
    precision = _precision(model)
    expansions = expand(model)  # standard operators show what their inputs may be
    if quantized_biases(model):
        expansions.append("int32 biases")
    dependence = Dependence(graph)
    comparisons = list(dependence.comparisons())
    domains = {}
    for value in graph.inputs:
        compared = {number for sources, number in comparisons if value.name in sources}
        domains[str(value.name)] = replace(domain_of(value), compared=tuple(sorted(compared)))
    return Facts(
        inputs=tuple(_tensor(index, value) for index, value in enumerate(graph.inputs)),
        outputs=tuple(_tensor(index, value) for index, value in enumerate(graph.outputs)),
        operators=dict(operators.most_common()),
        weights=dict(ends),
        domains=domains,
        precision=precision,
        sources={str(value.name): dependence.sources(value) for value in graph.outputs},
        branches=dependence.branches(),
        labelled_outputs=tuple(dependence.labelled_outputs()),
        has_decisions=bool(dependence.decisions()),
        special_sizes=tuple(dependence.special_sizes()),
        row_hazard=dependence.row_hazard(),
        repairs=tuple(repairs),
        expansions=tuple(expansions),
        with_quantized_weights=tuple(op for op in WEIGHTED if quantized_weights(model, [op])),
        is_mostly_inline_floats=inline > 0.9 * path.stat().st_size,
        has_namesakes=any(why_not_standard(n.domain, n.op_type) for n in graph.all_nodes()),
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
