"""Mending what exporters write and one runtime or another can't read. No repair changes a value."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

# Exporters write these for a dimension that has no name; they don't mean that two are equal.
_NO_NAMES = ("?", "*", "-", "-1", "none", "null", "n/a")
# These may be a real name, unless one input has it twice.
_VAGUE_NAMES = ("dynamic", "dyn", "unk", "unknown", "any", "variable")
# Exporters often end these operators' inputs with "", and every runtime takes that.
_TAKE_EMPTY_INPUTS = ("Clip", "Pad", "Resize", "Slice", "Dropout", "Loop", "LSTM", "GRU", "RNN")


def repair(model: onnx.ModelProto) -> list[str]:
    """Change the model in place, and say what was wrong with it."""
    graphs = list(graphs_in(model.graph))
    found = {
        "dimension names without a meaning": _drop_meaningless_names(graphs),
        "repeated node names": _rename_repeated_nodes([n for graph in graphs for n in graph.node]),
        "repeated outputs": _drop_repeated_outputs(model.graph),
        "sparse weights": sum(map(_densify, graphs)),
        "empty optional inputs": sum(map(_drop_empty_inputs, graphs)),
        # TensorRT's parser ignores the domain. Reading the model inlines every function.
        "functions named like operators": sum(onnx.defs.has(f.name) for f in model.functions),
        "undeclared operator domains": _declare_domains(model, graphs),
    }
    return [fault for fault, count in found.items() if count]


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def _drop_meaningless_names(graphs: Sequence[onnx.GraphProto]) -> bool:
    """TensorRT requires sizes of one name to be equal, and ONNX Runtime shares their buffers."""
    vague = set()
    for info in graphs[0].input:
        names = Counter(dim.dim_param for dim in info.type.tensor_type.shape.dim)
        vague |= {name for name in names if names[name] > 1 and name.lower() in _VAGUE_NAMES}
    dropped: Counter[str] = Counter()
    for graph in graphs:
        for info in (*graph.input, *graph.value_info, *graph.output):
            for dim in info.type.tensor_type.shape.dim:
                if dim.dim_param in vague or dim.dim_param.strip().lower() in _NO_NAMES:
                    dropped[dim.dim_param] += 1
                    dim.ClearField("dim_param")
    return any(count > 1 for count in dropped.values())


def _rename_repeated_nodes(nodes: Sequence[onnx.NodeProto]) -> int:
    taken = {node.name for node in nodes}
    seen: Counter[str] = Counter()
    for node in (node for node in nodes if node.name):
        name = node.name
        seen[name] += 1
        if (number := seen[name]) > 1:
            while f"{name}_{number}" in taken:
                number += 1
            node.name = f"{name}_{number}"
            taken.add(node.name)
    return seen.total() - len(seen)


def _drop_repeated_outputs(graph: onnx.GraphProto) -> int:
    names = [info.name for info in graph.output]
    repeats = [index for index, name in enumerate(names) if name in names[:index]]
    for index in reversed(repeats):
        del graph.output[index]
    return len(repeats)


def _densify(graph: onnx.GraphProto) -> int:
    count = len(graph.sparse_initializer)
    graph.initializer.extend(map(_dense, graph.sparse_initializer))
    graph.ClearField("sparse_initializer")
    for node in (node for node in graph.node if node.op_type == "Constant"):
        for attribute in (each for each in node.attribute if each.name == "sparse_value"):
            attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))
            count += 1
    return count


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    """Its indices are either flat, or one row of coordinates for each value."""
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.zeros(sparse.dims, values.dtype)
    if indices.ndim == 2:
        dense[tuple(indices.T)] = values
    else:
        dense.flat[indices] = values
    return numpy_helper.from_array(dense, sparse.values.name)


def _drop_empty_inputs(graph: onnx.GraphProto) -> int:
    """ONNX Runtime takes a last input of "" for a tensor in some operators, and crashes."""
    count = 0
    for node in (node for node in graph.node if node.op_type not in _TAKE_EMPTY_INPUTS):
        while node.input and not node.input[-1]:
            del node.input[-1]
            count += 1
    return count


def _declare_domains(model: onnx.ModelProto, graphs: Sequence[onnx.GraphProto]) -> int:
    """ONNX infers no type at all in a graph that uses a domain without importing it."""
    used = {node.domain for graph in graphs for node in graph.node} - {"", "ai.onnx"}
    lacking = sorted(used - {each.domain for each in model.opset_import})
    model.opset_import.extend(onnx.helper.make_opsetid(domain, 1) for domain in lacking)
    return len(lacking)
