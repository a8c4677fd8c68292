"""The other answers that a model could give, where one of its decisions is a near tie."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtflow.graph import io
from trtflow.graph.dependence import CHOOSERS, COMPARISONS, ROUNDERS, Dependence
from trtflow.graph.session import Session
from trtflow.graph.shapes import infer_types
from trtflow.system.errors import CannotRun

Arrays = dict[str, np.ndarray]
_MOST_RANKS = 16
_MOST_NUDGED_ALONE = 8
_ENOUGH_SCORES = 64  # to tell their usual size from
_FLOAT = int(ir.DataType.FLOAT)


@dataclass(frozen=True)
class Answer:
    """With `is_bound`, every whole number between the model's own answer and this one is right."""

    outputs: Arrays
    is_bound: bool = False


@dataclass(frozen=True)
class _Decision:
    name: str
    node: ir.Node

    @property
    def rounds(self) -> bool:
        casts = self.node.op_type == "Cast" and self.node.outputs[0].dtype != ir.DataType.BOOL
        return casts or self.node.op_type in ROUNDERS


class Alternatives:
    """The model, with each choice of indices open to being forced, and each other score nudged.

    `others` gives the inputs of other calls, for decisions with too few scores in one.
    """

    def __init__(self, path: Path, scratch: Path, others: Callable[[], Iterable[Arrays]]) -> None:
        model = io.load(path)
        infer_types(model)
        graph, self._others = model.graph, others
        self._outputs = [str(value.name) for value in graph.outputs]
        self._choices: list[_Decision] = []
        self._nudged: list[_Decision] = []
        self._free: Arrays = {}
        for number, node in enumerate(Dependence(graph).decisions()):
            decision = _Decision(f"trtflow/tie{number}/", node)
            if node.op_type in CHOOSERS:
                self._choices.append(decision)
                self._free |= _open_choice(graph, decision)
            else:
                self._nudged.append(decision)
                self._free |= _open_scores(graph, decision)
        model.opset_imports[""] = max(model.opset_imports[""], 9)  # the first with Where
        self._session = Session(io.save(model, scratch / "ties.onnx", external=True))

    def __call__(
        self, inputs: Mapping[str, np.ndarray], got: Arrays, margin: float
    ) -> Iterator[Answer]:
        """The model's own answer, then those that scores within `margin` of its own would give."""
        own = self._session({**inputs, **self._free})
        yield Answer({name: own[name] for name in self._outputs})
        changes = itertools.chain(self._forced(own, got, margin), self._nudges(own, margin))
        for change, is_bound in changes:
            try:
                outputs = self._session({**inputs, **self._free, **change})
            except CannotRun:  # another decision can give shapes that later nodes refuse
                continue
            yield Answer({name: outputs[name] for name in self._outputs}, is_bound)

    def _forced(self, own: Arrays, got: Arrays, margin: float) -> Iterator[tuple[Arrays, bool]]:
        for each in self._choices:
            attributes, top_k = each.node.attributes, each.node.op_type == "TopK"
            axis = attributes.get_int("axis", -1 if top_k else 0)
            largest = attributes.get_int("largest", 1) if top_k else each.node.op_type == "ArgMax"
            scores, chosen = own[each.name + "scores"], own[each.name + "chosen"]
            picks = chosen if chosen.ndim == scores.ndim else np.expand_dims(chosen, axis)
            if picks.size:
                reach = self._reach(each, own, margin)
                for other in _near_ties(scores, reach, picks, axis, bool(largest), got):
                    forced = other.reshape(chosen.shape)
                    yield {each.name + "force": np.array(True), each.name + "forced": forced}, False

    def _nudges(self, own: Arrays, margin: float) -> Iterator[tuple[Arrays, bool]]:
        """All scores up and all down, then each decision's alone."""
        steps: dict[_Decision, np.ndarray] = {}
        for each in self._nudged:
            scores, reach = own[each.name + "scores"], self._reach(each, own, margin)
            if each.rounds:  # whole numbers are labels that only travel as floats
                reach = reach * (scores != np.round(scores)).any()
            elif each.node.op_type != "NonMaxSuppression":
                # An exact tie comes from the graph's form, as in Relu(x) > 0, and not from rounding.
                gap = np.abs(own.get(each.name + "gap", scores))
                reach = np.where((gap > 0) & (gap <= reach), reach, 0)
            if reach.any():
                steps[each] = np.asarray(reach, np.float32)
        groups = [list(steps)] if steps else []
        if len(steps) > 1:
            groups += [[each] for each in list(steps)[-_MOST_NUDGED_ALONE:]]
        for group, sign in itertools.product(groups, (1, -1)):
            change = {each.name + "nudge": np.asarray(sign * steps[each]) for each in group}
            yield change, all(each.rounds for each in group)

    def _reach(self, decision: _Decision, own: Arrays, margin: float) -> np.ndarray:
        """How far rounding may move each score."""
        scores = own[decision.name + "scores"].astype(np.float64)
        pool = scores.ravel()
        if pool.size < _ENOUGH_SCORES:
            others = [call[decision.name + "scores"].ravel() for call in self._other_calls]
            pool = np.concatenate([pool, *others])
        reach = margin * _scale(scores, pool)
        if pool.size and pool.min() >= 0 and pool.max() <= 1:  # its logit is what is rounded
            logit_reach = margin * _scale(_logit(scores), _logit(pool[(pool > 0) & (pool < 1)]))
            reach = np.maximum(reach, logit_reach * scores * (1 - scores))
        return np.nan_to_num(reach, posinf=0)

    @functools.cached_property
    def _other_calls(self) -> list[Arrays]:
        calls = (self._session(inputs | self._free) for inputs in self._others())
        return [{k: v for k, v in call.items() if k.endswith("/scores")} for call in calls]


def _scale(scores: np.ndarray, pool: np.ndarray) -> np.ndarray:
    """As for outputs: a score's size or the usual one, but at most ten times their variation."""
    pool = pool[np.isfinite(pool)]
    unmasked = pool[pool > -1e4]
    pool = unmasked if unmasked.size else pool
    if not pool.size:
        return np.zeros_like(scores)
    return np.minimum(
        np.maximum(np.abs(scores), np.median(np.abs(pool))), 10 * pool.std() or np.inf
    )


def _logit(probabilities: np.ndarray) -> np.ndarray:
    inside = probabilities.clip(1e-7, 1 - 1e-7)
    return np.log(inside / (1 - inside))


def _tap(graph: ir.Graph, node: ir.Node, name: str) -> None:
    node.outputs[0].name = name
    graph.outputs.append(node.outputs[0])


def _open_choice(graph: ir.Graph, decision: _Decision) -> Arrays:
    """Returns the inputs that leave the node as it was."""
    node, prefix = decision.node, decision.name
    indices = node.outputs[-1]
    forced = ir.val(prefix + "forced", ir.DataType.INT64)
    force = ir.val(prefix + "force", ir.DataType.BOOL)
    graph.inputs.extend([forced, force])
    select = ir.node("Where", [force, forced, None])
    graph.insert_after(node, select)
    indices.replace_all_uses_with(select.outputs[0], replace_graph_outputs=True)
    select.replace_input_with(2, indices)
    select.outputs[0].name, indices.name = indices.name, prefix + "own"
    taps = {"scores": ir.node("Cast", node.inputs[:1], {"to": _FLOAT})}
    taps["chosen"] = ir.node("Identity", [indices])
    graph.insert_after(node, list(taps.values()))
    for role, tap in taps.items():
        _tap(graph, tap, prefix + role)
    return {prefix + "force": np.array(False), prefix + "forced": np.array(0)}


def _open_scores(graph: ir.Graph, decision: _Decision) -> Arrays:
    """Returns the inputs that leave the node as it was."""
    node, prefix = decision.node, decision.name
    first = node.inputs[0]
    assert first is not None
    index = int(node.op_type == "NonMaxSuppression" or first.const_value is not None)
    source = node.inputs[index]
    assert source is not None and source.dtype is not None
    nudge = ir.val(prefix + "nudge", ir.DataType.FLOAT)
    graph.inputs.append(nudge)
    scores = ir.node("Cast", [source], {"to": _FLOAT})
    typed = ir.node("Cast", [nudge], {"to": int(source.dtype)})
    moved = ir.node("Add", [source, typed.outputs[0]])
    graph.insert_before(node, [scores, typed, moved])
    _tap(graph, scores, prefix + "scores")
    if node.op_type in COMPARISONS:
        other = ir.node("Cast", [node.inputs[1 - index]], {"to": _FLOAT})
        gap = ir.node("Sub", [scores.outputs[0], other.outputs[0]])
        graph.insert_before(node, [other, gap])
        _tap(graph, gap, prefix + "gap")
    node.replace_input_with(index, moved.outputs[0])
    return {prefix + "nudge": np.array(0, np.float32)}


def _near_ties(
    scores: np.ndarray, reach: np.ndarray, picks: np.ndarray, axis: int, largest: bool, got: Arrays
) -> Iterator[np.ndarray]:
    count, best = scores.shape[axis], np.take_along_axis(scores, picks, axis)
    reach = np.take_along_axis(reach, picks, axis)
    order = np.argsort(-scores if largest else scores, axis, kind="stable")
    ranks = np.take_along_axis(np.argsort(order, axis), picks, axis)

    def tied(other: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            gap = np.abs(np.take_along_axis(scores, other, axis) - best)
        return np.where(gap <= reach, other, picks)

    for array in got.values():  # the engine's own choice, where it shows it
        if array.dtype.kind in "iu" and array.size == picks.size:
            yield tied(array.reshape(picks.shape).astype(np.int64).clip(0, count - 1))
    for distance in range(1, _MOST_RANKS + 1):
        for step in (distance, -distance):
            other = tied(np.take_along_axis(order, (ranks + step).clip(0, count - 1), axis))
            if (other != picks).any():
                yield other
