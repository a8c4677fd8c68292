"""The other answers that a model could give, where an ArgMax or a TopK is nearly tied."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtflow.graph import io
from trtflow.graph.facts import CHOOSERS
from trtflow.graph.session import Session

Arrays = dict[str, np.ndarray]
_MOST_RANKS = 16


class Alternatives:
    """The model, with each choice of indices open to being forced from outside."""

    def __init__(self, path: Path, scratch: Path) -> None:
        model = io.load(path)
        graph = model.graph
        self._outputs = [str(value.name) for value in graph.outputs]
        self._choices: list[tuple[int, bool]] = []
        for node in [node for node in graph if node.op_type in CHOOSERS]:
            prefix, indices = f"trtflow/tie{len(self._choices)}/", node.outputs[-1]
            forced = ir.val(prefix + "forced", ir.DataType.INT64)
            force = ir.val(prefix + "force", ir.DataType.BOOL)
            graph.inputs.extend([forced, force])
            select = ir.node("Where", [force, forced, indices])
            scores = ir.node("Cast", [node.inputs[0]], {"to": int(ir.DataType.FLOAT)})
            chosen = ir.node("Identity", [indices])
            graph.insert_after(node, [select, scores, chosen])
            indices.replace_all_uses_with(select.outputs[0], replace_graph_outputs=True)
            select.replace_input_with(2, indices)
            chosen.replace_input_with(0, indices)
            select.outputs[0].name, indices.name = indices.name, prefix + "own"
            scores.outputs[0].name, chosen.outputs[0].name = prefix + "scores", prefix + "chosen"
            graph.outputs.extend([scores.outputs[0], chosen.outputs[0]])
            top_k = node.op_type == "TopK"
            largest = node.attributes.get_int("largest", 1) if top_k else node.op_type == "ArgMax"
            self._choices.append(
                (node.attributes.get_int("axis", -1 if top_k else 0), bool(largest))
            )
        model.opset_imports[""] = max(model.opset_imports[""], 9)  # the first with Where
        self._session = Session(io.save(model, scratch / "ties.onnx", external=True))

    def __call__(
        self, inputs: Mapping[str, np.ndarray], got: Arrays, margin: float
    ) -> Iterator[Arrays]:
        """The model's own outputs, then those of choices that score within `margin` of its."""
        free = dict(inputs)
        for number in range(len(self._choices)):
            free[f"trtflow/tie{number}/force"] = np.array(False)
            free[f"trtflow/tie{number}/forced"] = np.array(0)
        own = self._session(free)
        yield {name: own[name] for name in self._outputs}
        for number, (axis, largest) in enumerate(self._choices):
            prefix = f"trtflow/tie{number}/"
            scores, chosen = own[prefix + "scores"], own[prefix + "chosen"]
            picks = chosen if chosen.ndim == scores.ndim else np.expand_dims(chosen, axis)
            for other in _near_ties(scores, picks, axis, largest, got, margin):
                forced = {
                    prefix + "force": np.array(True),
                    prefix + "forced": other.reshape(chosen.shape),
                }
                outputs = self._session(free | forced)
                yield {name: outputs[name] for name in self._outputs}


def _near_ties(
    scores: np.ndarray, picks: np.ndarray, axis: int, largest: bool, got: Arrays, margin: float
) -> Iterator[np.ndarray]:
    if not picks.size:
        return
    count, best = scores.shape[axis], np.take_along_axis(scores, picks, axis)
    typical = np.quantile(np.abs(scores), 0.5, axis=axis, keepdims=True, method="lower")
    reach = margin * np.maximum(np.abs(best), np.where(typical < 1e4, typical, 0))
    order = np.argsort(-scores if largest else scores, axis, kind="stable")
    ranks = np.take_along_axis(np.argsort(order, axis), picks, axis)

    def tied(other: np.ndarray) -> np.ndarray:
        return np.where(
            np.abs(np.take_along_axis(scores, other, axis) - best) <= reach, other, picks
        )

    for array in got.values():  # the engine's own choice, where it shows it
        if array.dtype.kind in "iu" and array.size == picks.size:
            yield tied(array.reshape(picks.shape).astype(np.int64).clip(0, count - 1))
    for distance in range(1, _MOST_RANKS + 1):
        for step in (distance, -distance):
            other = tied(np.take_along_axis(order, (ranks + step).clip(0, count - 1), axis))
            if (other != picks).any():
                yield other
