"""Where a built graph parts from its model, node by node, on the CPU."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtflow.artifacts import Cause, Context, Conversion, NodeError, OutputError
from trtflow.config.precisions import FP32
from trtflow.graph import io, taps
from trtflow.graph.cached import facts_of
from trtflow.graph.nodes import constant, leading_to, moves
from trtflow.graph.rounding import with_rounding
from trtflow.graph.session import Session
from trtflow.measure.errors import Tally
from trtflow.samples.records import Arrays
from trtflow.system.errors import CannotRun

_SMALLEST = float(np.finfo(np.float16).tiny)
_MASKED = -1e8  # a score that is this low stands for minus infinity, in any type
_MOST_NAMED = 5
_OWN_ERROR = 4  # an engine that is this much worse than its graph adds error of its own


@dataclass(frozen=True)
class Trace:
    nodes: tuple[NodeError, ...]
    """The model's, in order, but for those whose results the built graph does not have."""
    got: Arrays
    right: Arrays
    leading: Collection[str | None]
    """The names of those that lead to an output in question."""
    usual_cause: Cause

    @property
    def cause(self) -> Cause:
        return self.suspects[0].cause if self.suspects else self.usual_cause

    @property
    def suspects(self) -> tuple[NodeError, ...]:
        """Those that add most. What follows an overflow or a gross error says nothing more."""
        nodes = [node for node in self.nodes if node.node in self.leading]
        gross = next((at for at, node in enumerate(nodes) if node.error > 0.5), len(nodes))
        worst = sorted(nodes[: gross + 1], key=lambda node: -node.added)[:_MOST_NAMED]
        return tuple(node for node in worst if node.added > max(worst[0].added / 10, 1e-6))

    def error_of(self, output: str) -> OutputError:
        tally, right = Tally(output), self.right[output]
        rows = len(right) if right.ndim > 1 else 1
        tally.add(self.got[output], right, 0 if right.ndim > 1 else None, ["the sample"] * rows)
        return tally.result(by_variation=False)

    def explains(self, engine: OutputError) -> bool:
        """Whether the graph on the CPU is about as wrong as the engine was."""
        own = self.error_of(engine.name)
        if engine.problem and engine.relative_l2 < engine.error:  # a NaN, or another shape
            return bool(own.problem)
        if engine.basis == "in one value":
            return own.max_abs * _OWN_ERROR > engine.max_abs
        return bool(own.problem) or own.relative_l2 * _OWN_ERROR > engine.relative_l2


def is_noisy(model: Path, inputs: Arrays, context: Context) -> bool:
    """Whether the model itself answers these inputs differently each time."""
    if not facts_of(model, context).is_random:
        return False
    with suppress(CannotRun):
        session = Session(model)
        first, second = session(inputs), session(inputs)
        return any(first[name].tobytes() != second[name].tobytes() for name in first)
    return False


def trace(
    model: Path,
    built: Path,
    inputs: Arrays,
    conversion: Conversion | None,
    context: Context,
    with_tf32: OutputError | None = None,
    failed: Sequence[OutputError] = (),
) -> Trace:
    """Tensors are matched by name: converting and rewriting keep those whose values they keep.

    `with_tf32` is the error of an engine that may use TF32, which is tried as its cause in fp32.
    With `failed`, only nodes that lead to those outputs are suspects.
    """
    original, rounded = taps.prepared(io.load(model)), taps.prepared(with_rounding(built))
    kept = taps.float_results(rounded.graph)
    results = taps.float_results(original.graph)
    shared = [name for name, value in results.items() if name in kept and not _is_alias(value)]
    nodes = list(original.graph)
    blamed = leading_to(original.graph, [each.name for each in failed]) if failed else nodes
    leading = {node.name for node in blamed}
    right, right_taps = taps.tap(original, shared, inputs, context.cache.new_folder())
    quantized = conversion.quantized if conversion else ()

    def trace_of(graph: ir.Model, cause: Cause) -> Trace:
        got, got_taps = taps.tap(graph, shared, inputs, context.cache.new_folder())
        errors = _node_errors(nodes, got_taps, right_taps, quantized, cause)
        return Trace(errors, got, right, leading, cause)

    is_lowered = facts_of(built, context).precision != FP32
    plain = trace_of(rounded, "rounding" if is_lowered else "rewriting")
    is_reshaped = any(plain.got[name].shape != right[name].shape for name in right)
    if is_lowered and is_reshaped and not facts_of(model, context).has_decisions:
        return replace(plain, leading=(), usual_cause="rewriting")  # no rounding changes a shape
    if with_tf32 is None or is_lowered or plain.explains(with_tf32):
        return plain
    truncated = trace_of(taps.prepared(with_rounding(built, tf32=True)), "tf32")
    return truncated if truncated.explains(with_tf32) else plain


def _is_alias(value: ir.Value) -> bool:
    """Exporters keep equal weights once, and give each other use an Identity."""
    node = value.producer()
    return bool(node and node.op_type == "Identity" and constant(node.inputs[0]) is not None)


def _node_errors(
    nodes: Sequence[ir.Node],
    got_taps: Mapping[str, taps.Tap],
    right_taps: Mapping[str, taps.Tap],
    quantized: Collection[str],
    usual_cause: Cause,
) -> tuple[NodeError, ...]:
    states: dict[object, tuple[float, Cause]] = {}
    exact = (0.0, usual_cause)
    found: dict[ir.Node, NodeError] = {}
    for node in nodes:
        state = max([exact, *(states.get(value.name, exact) for value in node.inputs if value)])
        names = [str(value.name) for value in node.outputs]
        pairs = [(got_taps[n], right_taps[n]) for n in names if n in right_taps]
        if pairs := [(one, other) for one, other in pairs if one.shape == other.shape]:
            error, given = max(_error(*pair) for pair in pairs), state[0]
            added = math.sqrt(max(error**2 - given**2, 0))  # independent errors add as squares
            # Without a cause of its own, a node magnifies what its inputs came with.
            maker = _maker(node, right_taps)
            state = (error, _own_cause(str(maker.name), pairs, quantized) or state[1])
            lost = _divides_by_lost_values(node, got_taps, right_taps)
            if state[1] == "overflow" and given < 1 and lost in found:
                state = (error, "underflow")
                found[lost] = replace(found[lost], added=added, cause="underflow")
            if maker not in found or added > found[maker].added:
                found[maker] = NodeError(str(maker.name), maker.op_type, error, added, state[1])
        states |= dict.fromkeys(names, state)
    return tuple(found.values())


def _maker(node: ir.Node, compared: Collection[str]) -> ir.Node:
    """The node that computed what this one only moves, if a rewrite hid that node's result."""
    while node.inputs and moves(node, 0) and node.op_type != "Concat":
        source = node.inputs[0]
        if source is None or source.name in compared or not (producer := source.producer()):
            break
        node = producer
    return node


def _divides_by_lost_values(
    node: ir.Node, got_taps: Mapping[str, taps.Tap], right_taps: Mapping[str, taps.Tap]
) -> ir.Node | None:
    """The node that gave it zeros for small numbers, if it makes infinities of those."""
    value = node.inputs[-1] if node.op_type in ("Log", "Div", "Reciprocal") else None
    if value is None or value.name not in right_taps:
        return None
    got, right = (each[str(value.name)].values for each in (got_taps, right_taps))
    is_lost = got.shape == right.shape and ((got == 0) & (right != 0)).any()
    return value.producer() if is_lost else None


def _overflows(got: taps.Tap, right: taps.Tap) -> bool:
    return right.is_finite and not got.is_finite and not (right.values < _MASKED).any()


def _error(got: taps.Tap, right: taps.Tap) -> float:
    """The relative L2 error, which is 1 at most."""
    counts = np.isfinite(right.values) & (right.values > _MASKED)
    one, other = (tap.values[counts].astype(np.float64) for tap in (got, right))
    if _overflows(got, right) or not np.isfinite(one).all():
        return 1.0
    miss = float(np.linalg.norm(one - other))
    return min(miss / (float(np.linalg.norm(other)) or miss), 1.0) if miss else 0.0


def _own_cause(
    name: str, pairs: Sequence[tuple[taps.Tap, taps.Tap]], quantized: Collection[str]
) -> Cause | None:
    if any(_overflows(*pair) for pair in pairs):
        return "overflow"
    if name in quantized:
        return "quantization"
    return (
        "underflow"
        if all(0 < r.peak < _SMALLEST for _, r in pairs)
        and any(_error(*pair) > 0.01 for pair in pairs)
        else None
    )


def in_words(node: NodeError) -> str:
    if node.cause == "overflow" and node.added:
        return f'"{node.node}" ({node.operator}) overflows'
    if node.cause == "underflow" and node.added > node.error:
        return f'"{node.node}" ({node.operator}) underflows to zero'
    before = math.sqrt(max(node.error**2 - node.added**2, 0))
    how = "TF32, at its worst" if node.cause == "tf32" else node.cause
    return (
        f'"{node.node}" ({node.operator}) takes it from {before:.2g} to {node.error:.2g}, by {how}'
    )
