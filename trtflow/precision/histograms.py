"""Ranges that leave out a tensor's rarest values, from ONNX Runtime's calibrators."""

import contextlib
import io as text_io
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from trtflow.graph import io
from trtflow.graph.session import Session
from trtflow.graph.shapes import infer_types
from trtflow.precision import quantize

_PERCENTILE = 99.99
_BINS = {"percentile": 2048, "entropy": 1024}  # the search for entropy's grows with their square


def clipped(
    path: Path,
    calls: Iterable[Mapping[str, np.ndarray]],
    peaks: Mapping[str, float],
    method: str,
    scratch: Path,
) -> dict[str, float]:
    """`peaks`, lowered for the operands of the nodes that are quantized."""
    from onnxruntime.quantization.calibrate import HistogramCollector

    model = io.load(path)
    infer_types(model)
    operands = dict.fromkeys(node.inputs[0] for node in quantize.candidates(model))
    values = [value for value in operands if value is not None and value.name in peaks]
    if not values:
        return dict(peaks)
    model.graph.outputs.clear()
    model.graph.outputs.extend(values)
    session = Session(io.save(model, scratch / "operands.onnx", external=True), optimize=False)
    collector = HistogramCollector(method, True, _BINS[method], 128, _PERCENTILE, "same")
    with contextlib.redirect_stdout(text_io.StringIO()):
        # With the whole range known, the bins need not grow. These two values are then taken out.
        names = [str(value.name) for value in values]
        collector.collect({name: np.array([0, peaks[name]], np.float32) for name in names})
        for histogram in collector.histogram_dict.values():
            histogram[0][:] = 0
        for inputs in calls:
            arrays = session(inputs)
            # Zero is exact at any scale, and a Relu's many zeros would outweigh the rest.
            collector.collect(
                {
                    name: array[(array != 0) & (np.abs(array) <= peaks[name])]
                    for name, array in arrays.items()
                }
            )
        found = collector.compute_collection_result()
    tops = {name: float(max(-low, high)) for name, (low, high, *_) in found.items()}
    return {name: min(tops.get(name) or peak, peak) for name, peak in peaks.items()}
