"""Recurrent layers with `layout=1`, which ONNX Runtime refuses, as usual ones between Transposes."""

from pathlib import Path

import onnx

from trtflow.graph.repairs import graphs_in

_SWAP = (1, 0, 2)
_INPUTS = {0: _SWAP, 5: _SWAP, 6: _SWAP}  # the sequence, and the first states
_OUTPUTS = {0: (2, 0, 1, 3), 1: _SWAP, 2: _SWAP}


def time_major(source: Path | bytes) -> bytes:
    """External weights stay in their files."""
    model = onnx.load_from_string(source.read_bytes() if isinstance(source, Path) else source)
    for graph in reversed(list(graphs_in(model.graph))):  # a body before the node that holds it
        nodes = [new for node in graph.node for new in _standing_in(node)]
        graph.ClearField("node")
        graph.node.extend(nodes)
    return bytes(model.SerializeToString())


def _standing_in(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    layouts = [each for each in node.attribute if each.name == "layout" and each.i]
    if node.op_type not in ("LSTM", "GRU", "RNN") or not layouts:
        return [node]
    layouts[0].i, before, after = 0, [], []
    stem = f"{next(filter(None, node.output))}/time_major"
    for index, name in enumerate(node.input):
        if name and index in _INPUTS:
            node.input[index] = f"{stem}/in{index}"
            before.append(_transpose(name, node.input[index], _INPUTS[index]))
    for index, name in enumerate(node.output):
        if name:
            node.output[index] = f"{stem}/out{index}"
            after.append(_transpose(node.output[index], name, _OUTPUTS[index]))
    return [*before, node, *after]


def _transpose(source: str, target: str, order: tuple[int, ...]) -> onnx.NodeProto:
    return onnx.helper.make_node("Transpose", [source], [target], perm=order)
