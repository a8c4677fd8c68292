"""A deserialized engine and its execution contexts. Here, a refused call raises."""

import json
import re
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

from trtflow.artifacts import Layer, Manifest, Profile, Range, Shape, Tensor, spell
from trtflow.backends.tensorrt.library import Api, input_name
from trtflow.backends.tensorrt.races import can_race, racing_kernels
from trtflow.system.errors import InputError, TrtflowError, unknown
from trtflow.system.gpu import Gpu

Strategy = Literal["static", "on_profile_change", "user_managed"]


@dataclass(frozen=True)
class Binding(Tensor):
    """An input or output of a loaded engine."""

    mode: Literal["input", "output"] = "input"
    bytes_per_component: int = 4
    on_host: bool = False


class NativeEngine:
    """Call everything here with the GPU's CUDA context current."""

    def __init__(self, api: Api, plan: bytes, manifest: Manifest | None, gpu: Gpu) -> None:
        self.api, built = api, manifest.build if manifest else {}
        self.races = len(racing_kernels(plan)) if api.is_rtx and can_race(gpu.capability) else 0
        self._runtime = api.trt.Runtime(api.logger)
        if built.get("version_compatible"):  # such a plan carries the runtime that it was built for
            self._runtime.engine_host_code_allowed = True
        self.uses_dla = built.get("dla_core") is not None
        if self.uses_dla:
            self._runtime.DLA_core = built["dla_core"]
        self._engine = engine = self._runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise api.failure(f"{api.library} can't load this engine")
        self._kernels = api.kernel_cache(engine)
        self.was_given_kernels = False
        self.lock = api.engine_lock()
        self._compiled: set[Hashable] = set()
        self.compiling = threading.Event()
        """Set during a run outside a graph, which may compile."""
        self.name: str = engine.name
        self.bindings = tuple(self._binding(index) for index in range(engine.num_io_tensors))
        self.profiles = tuple(map(self._profile, range(engine.num_optimization_profiles)))

    def _binding(self, index: int) -> Binding:
        engine = self._engine
        name = engine.get_tensor_name(index)
        if engine.get_tensor_format(name).name != "LINEAR":
            layout = engine.get_tensor_format_desc(name)
            raise TrtflowError(f'"{name}" has the layout {layout}. Build it with linear I/O.')
        shape, dtype = tuple(engine.get_tensor_shape(name)), engine.get_tensor_dtype(name)
        is_input = engine.get_tensor_mode(name).name == "INPUT"
        # TensorRT says -1 unless the format is vectorized; a linear one has one component.
        size = engine.get_tensor_bytes_per_component(name)
        return Binding(
            index,
            name,
            self.api.dtype(dtype),
            shape,
            (None,) * len(shape),
            is_shape_tensor=engine.is_shape_inference_io(name),
            mode="input" if is_input else "output",
            bytes_per_component=size if size > 0 else int(dtype.itemsize),
            on_host=engine.get_tensor_location(name).name == "HOST",
        )

    def as_in_model(self, binding: Binding) -> Binding:
        """With the name that callers use."""
        if binding.mode == "output":
            return binding
        outputs = [each.name for each in self.bindings if each.mode == "output"]
        return replace(binding, name=input_name(binding.name, outputs))

    def _profile(self, index: int) -> Profile:
        ranges = []
        for each in self.bindings:
            if each.mode == "output":
                continue
            if each.is_shape_tensor:
                corners = self._engine.get_tensor_profile_values(index, each.name)
            elif -1 in each.shape:
                corners = self._engine.get_tensor_profile_shape(each.name, index)
            else:
                corners = [each.shape] * 3
            low, opt, high = (tuple(corner) for corner in corners)
            ranges.append(Range(self.as_in_model(each).name, low, opt, high, each.is_shape_tensor))
        return Profile(tuple(ranges))

    @property
    def activation_bytes(self) -> int:
        """The most that a context needs, at any shape."""
        return int(self._engine.device_memory_size_v2)

    def serialize(self) -> bytes:
        plan = self._engine.serialize()
        if plan is None:
            raise self.api.failure("TensorRT can't serialize this engine")
        return bytes(plan)

    @contextmanager
    def first_time(self, what: Hashable) -> Iterator[None]:
        """Around making a context or choosing its profile, which compiles only the first time."""
        with nullcontext() if what in self._compiled else self.lock:
            yield
        self._compiled.add(what)

    def load_kernels(self, saved: bytes) -> None:
        """Adds to those that it has. Those of another GPU or driver are refused, and compiled anew."""
        if self._kernels is not None and self._kernels.deserialize(saved):
            self.was_given_kernels = True
        else:
            self.api.errors()

    def forget_kernels(self) -> None:
        """Empty its cache. Contexts keep the kernels that they have."""
        if self._kernels is not None:
            self._kernels.reset()

    def kernels(self) -> bytes | None:
        with self.lock:
            saved = self._kernels.serialize() if self._kernels is not None else None
        return None if saved is None else bytes(saved)

    def context(self, strategy: Strategy, *, specialize: bool = False) -> "ExecutionContext":
        with self.first_time(("context", specialize)):
            native, held = self.api.create_context(
                self._engine, strategy, self._kernels, specialize
            )
        if native is None:
            raise self.api.failure("TensorRT can't create an execution context")
        # The plan keeps every layer's details, which each run would hand to NVTX.
        native.nvtx_verbosity = self.api.trt.ProfilingVerbosity.NONE
        return ExecutionContext(self, native, held, strategy)

    def layers(self, context: Any) -> list[dict[str, Any]]:
        """The inspector's record of each layer in a context's profile, if the plan has those."""
        context.nvtx_verbosity = self._engine.profiling_verbosity  # it limits the inspector too
        inspector = self._engine.create_engine_inspector()
        inspector.execution_context = context
        text = inspector.get_engine_information(self.api.trt.LayerInformationFormat.JSON)
        return [layer for layer in json.loads(text)["Layers"] if isinstance(layer, dict)]


class ExecutionContext:
    """One inference at a time: set shapes and addresses, then enqueue."""

    def __init__(self, engine: NativeEngine, native: Any, held: Any, strategy: Strategy) -> None:
        self._native, self._held, self._engine = native, held, engine  # released in this order
        self._names = {binding.name for binding in engine.bindings}
        self.allocation_strategy = strategy

    def _check(
        self, succeeded: object, action: str, kind: type[TrtflowError] = TrtflowError
    ) -> None:
        if not succeeded:
            raise self._engine.api.failure(f"TensorRT refused to {action}", kind)

    def _known(self, name: str) -> str:
        if name not in self._names:
            raise InputError(unknown("tensor", name, sorted(self._names)))
        return name

    @property
    def profile(self) -> int:
        return int(self._native.active_optimization_profile)

    def set_profile(self, index: int, stream: int) -> None:
        if index != self.profile:
            self._check(
                self._native.set_optimization_profile_async(index, stream), f"use profile {index}"
            )

    def set_input_shape(self, name: str, shape: Shape) -> None:
        done = self._native.set_input_shape(self._known(name), tuple(shape))
        self._check(done, f'give "{name}" the shape {spell(shape)}', InputError)

    def get_tensor_shape(self, name: str) -> Shape:
        """Has -1 where the size depends on the data."""
        name = self._known(name)
        try:
            return tuple(self._native.get_tensor_shape(name))
        except (RuntimeError, ValueError):  # which of them depends on the version
            reason = self._engine.api.errors()
            raise InputError(f"the inputs' shapes are not set, or don't agree: {reason}") from None

    def set_tensor_address(self, name: str, address: int) -> None:
        self._check(self._native.set_tensor_address(self._known(name), address), f'bind "{name}"')

    def get_tensor_address(self, name: str) -> int:
        return int(self._native.get_tensor_address(self._known(name)))

    def device_memory_size(self) -> int:
        """What the current shapes need. Ask again whenever they change."""
        return int(self._native.update_device_memory_size_for_shapes())

    def set_device_memory(self, address: int, size: int) -> None:
        self._native.set_device_memory(address, size)

    def allocate_output_with(
        self, name: str, allocate: Callable[[int], int], notify: Callable[[Shape], None]
    ) -> None:
        """For an output whose size depends on the data: `allocate` gives an address for a size."""

        class Allocator(self._engine.api.trt.IOutputAllocator):  # type: ignore[name-defined]
            def reallocate_output_async(self, _: str, __: int, size: int, *___: int) -> int:
                return allocate(size)

            def notify_shape(self, _: str, shape: Any) -> None:
                notify(tuple(shape))

        self._check(self._native.set_output_allocator(name, Allocator()), f'allocate "{name}"')

    def can_capture(self, stream: int) -> bool:
        """DLA's work can't be part of a CUDA graph."""
        return not self._engine.uses_dla and self._engine.api.can_capture(self._native, stream)

    def enqueue(self, stream: int) -> None:
        self._check(self._native.execute_async_v3(stream), "run the engine")

    def _profile(self, report: Callable[[str, float], None]) -> None:
        class Profiler(self._engine.api.trt.IProfiler):  # type: ignore[name-defined]
            def report_layer_time(self, name: str, ms: float) -> None:
                report(name, ms)

        self._native.profiler = Profiler()

    def keep_in_order(self) -> None:
        """For a plan that races: a profiler puts an event between kernels, so none starts early."""
        self._profile(lambda name, ms: None)
        self._native.enqueue_emits_profile = False

    def time_layers(self, stream: int, runs: int) -> list[Layer]:
        """Median time of each layer. The context can't be used for anything else afterwards."""
        times: dict[str, list[float]] = {}
        self._profile(lambda name, ms: times.setdefault(name, []).append(ms))
        for _ in range(runs):
            self.enqueue(stream)
        nodes = {
            layer["Name"]: re.findall(
                r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f\[]|$)", layer.get("Metadata", "")
            )
            for layer in self._engine.layers(self._native)
        }
        return [
            Layer(name, tuple(dict.fromkeys(nodes.get(name, ()))), sorted(ms)[len(ms) // 2])
            for name, ms in times.items()
        ]
