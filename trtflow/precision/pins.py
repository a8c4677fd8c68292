"""Nodes that the user pins to a precision, by name, pattern or operator."""

import re
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from trtflow.artifacts import Optimization
from trtflow.system.errors import TrtflowError, unknown


def pinned(
    model: ir.Model, pins: Mapping[str, Sequence[str]], optimization: Optimization | None = None
) -> dict[str, str]:
    """Each pinned node's precision. Pins name the nodes as they were before any rewrite."""
    nodes = {str(node.name): node.op_type for node in model.graph.all_nodes()}
    if optimization is None:
        return _matched(nodes, pins)
    original = {
        name: operator for name, operator in nodes.items() if name in optimization.originals([name])
    }
    matched = _matched(original | optimization.replaced, pins)
    found = {
        name: [matched[each] for each in optimization.originals([name]) if each in matched]
        for name in nodes
    }
    return {name: max(asked) for name, asked in found.items() if asked}  # fp32 over fp16


def _matched(nodes: Mapping[str, str], pins: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """A node's own name beats a pattern, and then the higher precision wins."""
    by_pattern: dict[str, str] = {}
    by_name: dict[str, str] = {}
    for precision in sorted(pins):  # fp16, then fp32
        for pin in pins[precision]:
            if pin in nodes:
                by_name[pin] = precision
                continue
            # Only * is special: brackets and question marks are common in names.
            pattern = re.compile(".*".join(map(re.escape, pin.split("*"))))
            operator = pin.removeprefix("op:")
            matched = [
                name for name, op in nodes.items() if op == operator or pattern.fullmatch(name)
            ]
            if not matched:
                known = [*dict.fromkeys(nodes.values()), *nodes]
                raise TrtflowError(
                    f"convert.{precision}: {unknown('node or operator', pin, known)}"
                )
            by_pattern |= dict.fromkeys(matched, precision)
    return by_pattern | by_name
