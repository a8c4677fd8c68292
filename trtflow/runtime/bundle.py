"""Calling a partitioned engine: its parts in turn, with tensors passed through the host."""

import io
import json
import statistics
import time
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtflow.artifacts import Layer, Manifest
from trtflow.graph.session import Session
from trtflow.runtime.base import LoadedEngine, LoadOptions, Outputs, bindings_of
from trtflow.runtime.calls import Call, Ended, Started
from trtflow.runtime.gpu_arrays import GpuArray
from trtflow.system.errors import InputError
from trtflow.system.worker import cores


@dataclass(frozen=True)
class _Step:
    """With both, the graph takes the calls whose sizes are beyond the engine's range."""

    inputs: list[str]
    engine: LoadedEngine | None
    graph: Session | None

    def __call__(self, known: Outputs, profile: int | None, stream: Any, warm: int) -> Outputs:
        if self.engine:
            inputs = {t.name: np.asarray(known[t.name], t.dtype) for t in self.engine.inputs}
            try:
                if warm:
                    self.engine.warm(inputs, profile=profile, callers=warm)
                return self.engine(inputs, profile=profile, stream=stream)
            except InputError:
                if self.graph is None:
                    raise
        assert self.graph is not None
        return self.graph({name: known[name] for name in self.inputs})


class BundledEngine(LoadedEngine):
    is_partitioned = True

    def __init__(
        self,
        content: bytes,
        manifest: Manifest,
        options: LoadOptions,
        load_plan: Callable[[bytes], LoadedEngine],
    ) -> None:
        tensors = bindings_of(manifest.inputs, manifest.outputs)
        super().__init__(
            "model.bundle", manifest.library, tensors, manifest.profiles, manifest, options, cores()
        )
        self._content, self._parts, self._steps = content, manifest.partition, []
        with zipfile.ZipFile(io.BytesIO(content)) as bundle:
            for number, step in enumerate(json.loads(bundle.read("steps.json"))):
                held = {kind: bundle.read(f"{number}.{kind}") for kind in step["members"]}
                engine = load_plan(held["plan"]) if "plan" in held else None
                graph = Session(held["onnx"]) if "onnx" in held else None
                self._steps.append(_Step(step["inputs"], engine, graph))

    def _start(self, calls: Sequence[Call], borrow: bool = True) -> Started:
        return Ended([self._run(call)[0] for call in calls])

    def _run(self, call: Call, warm: int = 0) -> tuple[Outputs, list[float]]:
        arrays, on_gpu, stream = call.arrays, call.on_gpu, call.stream
        chosen, times = self.profile_for(call.shapes, call.profile), []
        known = {
            tensor.name: array.framework.to_host(array.array)
            if isinstance(array, GpuArray)
            else array
            for tensor, array in zip(self.inputs, arrays, strict=True)
        }
        for step in self._steps:
            started = time.perf_counter()
            known |= step(known, chosen, stream, warm)
            times.append((time.perf_counter() - started) * 1e3)
        outputs = {
            tensor.name: np.asarray(known[tensor.name], tensor.dtype) for tensor in self.outputs
        }
        if on_gpu:
            outputs = {
                name: on_gpu.framework.from_host(a, on_gpu.device) for name, a in outputs.items()
            }
        return outputs, times

    def warm(self, inputs: Any, *, profile: int | None = None, callers: int = 1) -> None:
        self._run(self._call(inputs, profile, None), callers)

    def time_layers(self, inputs: Any) -> list[Layer]:
        """Each part as one layer, copies included."""
        call = self._call(inputs, None, None)
        times = zip(*(self._run(call)[1] for _ in range(9)), strict=True)
        return [
            Layer(f"part {number} on {part.backend}", part.nodes, statistics.median(ms))
            for number, (part, ms) in enumerate(zip(self._parts, times, strict=True))
        ]

    @property
    def held_back(self) -> int:
        return sum(step.engine.held_back for step in self._steps if step.engine)

    def serialize(self) -> bytes:
        return self._content

    def _release(self) -> None:
        super()._release()
        while self._steps:
            if engine := self._steps.pop().engine:
                engine.close()
