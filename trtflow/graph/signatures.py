"""Types around operators that ONNX's inference does not know, from the operators' signatures.

A signature says which inputs and outputs share a type. That carries a type forward through one of ONNX
Runtime's own operators, and backward from a weight to the output of a plugin.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import onnx
import onnx_ir as ir

_TYPES = {f"tensor({dtype.name.lower()})": dtype for dtype in ir.DataType}


def has_unknown_operators(model: ir.Model) -> bool:
    return any(_onnx_schema(model, node) is None for node in model.graph.all_nodes())


def spread_types(model: ir.Model) -> int:
    """Type the values whose type a signature implies, and count them."""
    groups = [group for node in model.graph.all_nodes() for group in _alike(model, node)]
    count, before = 0, -1
    while count > before:
        before = count
        for values, only in groups:
            known = (value.dtype for value in values if isinstance(value.type, ir.TensorType))
            if (dtype := next(known, only)) is not None:
                for value in (value for value in values if value.type is None):
                    value.dtype = dtype
                    count += 1
    return count


def _alike(model: ir.Model, node: ir.Node) -> Iterator[tuple[list[ir.Value], ir.DataType | None]]:
    """A node's values that have one type, with that type if its operator allows no other."""
    if node.op_type == "Cast":
        yield list(node.outputs), ir.DataType(node.attributes["to"].as_int())
    elif schema := _onnx_schema(model, node) or _runtime_schemas().get((node.domain, node.op_type)):
        allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
        groups = defaultdict(list)
        for name, value in (
            *_named(schema.inputs, node.inputs),
            *_named(schema.outputs, node.outputs),
        ):
            groups[name].append(value)
        for name, values in groups.items():
            types = allowed.get(name, [name])
            yield values, _TYPES.get(types[0]) if len(types) == 1 else None


def _named(
    parameters: Sequence[Any], values: Sequence[ir.Value | None]
) -> Iterator[tuple[str, ir.Value]]:
    """Each value with the name of its type. The two libraries spell a parameter's fields apart."""
    for index, value in enumerate(values if parameters else ()):
        parameter = parameters[min(index, len(parameters) - 1)]
        if isinstance(parameter, onnx.defs.OpSchema.FormalParameter):
            name, is_alike = parameter.type_str, parameter.is_homogeneous
        else:
            name, is_alike = parameter.typeStr, parameter.isHomogeneous
        if value is not None and value.name and is_alike:
            yield name, value


def _onnx_schema(model: ir.Model, node: ir.Node) -> onnx.defs.OpSchema | None:
    key = (node.op_type, model.opset_imports.get(node.domain, 1), node.domain)
    return onnx.defs.get_schema(*key) if onnx.defs.has(*key) else None


@functools.cache
def _runtime_schemas() -> dict[tuple[str, str], Any]:
    from onnxruntime.capi import onnxruntime_pybind11_state as runtime

    # Builds without it still get the types that standard operators imply.
    schemas: list[Any] = getattr(runtime, "get_all_operator_schema", list)()
    return {(schema.domain, schema.name): schema for schema in schemas}
