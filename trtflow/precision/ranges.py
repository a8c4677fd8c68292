"""Measuring how large and how small every fp32 tensor gets on a set of samples."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtflow.graph import io
from trtflow.graph.facts import Seen
from trtflow.graph.nodes import floats, lift, subgraphs, walk
from trtflow.graph.session import Session
from trtflow.graph.shapes import infer_types


def measure(
    path: Path, samples: Iterable[tuple[Mapping[str, np.ndarray], bool]], scratch: Path
) -> dict[str, Seen]:
    """By the names of `io.load`. Tensors in a branch that no sample takes are absent."""
    tapped, names = _save_tapped(path, scratch)
    if not names:
        return {}
    session = Session(tapped, optimize=False)
    seen: dict[str, Seen] = {}
    for sample, is_worst_case in samples:
        taps = list(session(sample).values())
        for name, top, bottom, shape in zip(names, taps[::3], taps[1::3], taps[2::3], strict=True):
            if -1 not in shape:
                record = seen.setdefault(name, Seen(shape=tuple(shape.tolist())))
                peak = float(np.fmax(np.fmax(top, -bottom), 0)) if 0 not in shape else 0.0
                record.worst = max(record.worst, peak)
                if not is_worst_case:
                    record.high = max(record.high, peak)
                    record.low = min(record.low, peak or record.low)
    return seen


def _save_tapped(path: Path, scratch: Path) -> tuple[Path, list[str]]:
    model = io.load(path)
    infer_types(model)
    graph = model.graph
    values = floats([*graph.inputs, *(value for node in walk(graph) for value in node.outputs)])
    owners = {sub: node for node in walk(graph) for sub in subgraphs(node)}
    graph.outputs.clear()
    for value in values:
        producer = value.producer()
        home = producer.graph if producer else graph
        assert home is not None
        taps = [ir.node(op, [value], {"keepdims": 0}) for op in ("ReduceMax", "ReduceMin")]
        taps.append(ir.node("Shape", [value]))
        # Right behind the producer, so that the tensor is freed as early as without taps.
        home.insert_after(producer, taps) if producer else home.insert_before(home[0], taps)
        for tap, unreached in zip(
            taps, (np.float32(0), np.float32(0), np.array([-1])), strict=True
        ):
            graph.outputs.append(lift(tap.outputs[0], home, owners, ir.tensor(np.array(unreached))))
    names = [str(value.name) for value in values]
    return io.save(model, scratch / "tapped.onnx", external=True), names
