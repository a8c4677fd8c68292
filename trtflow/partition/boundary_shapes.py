"""The shapes at a partition's cuts, seen by running the whole graph at each corner."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtflow.artifacts import CORNERS, Corner, Profile, Profiles, Range, Shape
from trtflow.graph import io
from trtflow.graph.session import Session
from trtflow.graph.shapes import infer_types
from trtflow.partition.cuts import after_data_dependent
from trtflow.system.errors import CannotRun

Samples = Callable[[Corner], Iterable[Mapping[str, np.ndarray]]]
_HEADROOM, _LEAST_ROOM, _MOST_VALUES = 4, 64, 8


def _answers(
    session: Session, samples: Iterable[Mapping[str, np.ndarray]]
) -> Iterator[Iterable[np.ndarray]]:
    """The first sample must run. The others may be random ones that the model refuses."""
    first, *others = samples
    yield session(first).values()
    for inputs in others:
        with suppress(CannotRun):
            yield session(inputs).values()


class BoundaryShapes:
    """Knows every tensor's shapes, and small integer ones' values, so cuts can move freely."""

    def __init__(self, path: Path, profiles: Profiles, samples: Samples, scratch: Path) -> None:
        model = io.load(path)
        infer_types(model)
        graph, self._profiles = model.graph, profiles
        self._uncertain = {str(value.name) for value in after_data_dependent(graph)}
        made = [value for node in graph for value in node.outputs]
        values = [v for v in (*graph.inputs, *made) if v.name and isinstance(v.type, ir.TensorType)]
        whole = [v for v in values if v.dtype in (ir.DataType.INT32, ir.DataType.INT64)]
        graph.outputs.clear()
        for operator, group in (("Shape", values), ("Identity", whole)):
            for value in group:
                tap = ir.node(operator, [value])
                producer = value.producer()
                graph.insert_after(producer, tap) if producer else graph.insert_before(
                    graph[0], tap
                )
                graph.outputs.append(tap.outputs[0])
        names = [str(value.name) for value in (*values, *whole)]
        session = Session(
            io.save(model, scratch / "boundaries.onnx", external=True), optimize=False
        )
        self._shapes: dict[tuple[str, int, str], list[Shape]] = {}
        self._values: dict[tuple[str, int, str], list[Shape]] = {}
        for corner in profiles.corners():
            for seen in _answers(session, samples(corner)):
                for number, (name, array) in enumerate(zip(names, seen, strict=True)):
                    store = self._shapes if number < len(values) else self._values
                    if store is self._shapes or array.size <= _MOST_VALUES:
                        key = (name, corner.profile, corner.name)
                        store.setdefault(key, []).append(tuple(array.ravel().tolist()))

    def _seen(self, name: str, profile: int, of_values: bool) -> list[list[Shape]]:
        store = self._values if of_values else self._shapes
        opt = store.get((name, profile, "opt"), [])
        return [store.get((name, profile, corner), opt) for corner in CORNERS]

    def is_usable(self, name: str, of_values: bool = False) -> bool:
        """Whether it has one rank throughout, as TensorRT needs."""
        seen = [self._seen(name, index, of_values) for index in range(len(self._profiles))]
        return len({len(shape) for profile in seen for corner in profile for shape in corner}) == 1

    def range(self, value: ir.Value, profile: int, of_values: bool = False) -> Range:
        """A size that depends on the data gets room above what was seen."""
        name = str(value.name)
        low, opt, high = self._seen(name, profile, of_values)
        every = np.array([*low, *opt, *high], np.int64)
        least, most = every.min(0), every.max(0)
        if name in self._uncertain and every.size:
            loose = np.any([np.ptp(np.array(corner), 0) > 0 for corner in (low, opt, high)], 0)
            declared = [not isinstance(dim, int) for dim in value.shape or [None] * len(least)]
            if not loose.any() and not of_values and any(declared):
                loose[declared.index(True)] = True
            least = np.where(loose, 1, least)
            most = np.where(loose, np.maximum(most * _HEADROOM, _LEAST_ROOM), most)
        usual = np.clip(np.max(opt, 0), least, most)
        first, second, third = (tuple(map(int, each)) for each in (least, usual, most))
        return Range(name, first, second, third, of_values)

    def shape(self, value: ir.Value) -> ir.Shape:
        """With a free dimension wherever the ranges allow more than one size."""
        ranges = [self.range(value, index) for index in range(len(self._profiles))]
        axes = zip(*(shape for each in ranges for shape in (each.min, each.max)), strict=True)
        return ir.Shape([sizes[0] if len(set(sizes)) == 1 else None for sizes in axes])

    def profiles(self, inputs: Sequence[ir.Value], shape_tensors: Iterable[str]) -> Profiles:
        valued = set(shape_tensors)
        return Profiles(
            tuple(
                Profile(
                    tuple(self.range(v, index, v.name in valued) for v in inputs),
                    own.extra_memory_target,
                )
                for index, own in enumerate(self._profiles)
            )
        )
