"""Calling a TensorRT engine."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from trtflow.artifacts import Layer, Length, Manifest, Profile
from trtflow.backends.tensorrt.engine import NativeEngine, Strategy
from trtflow.runtime import cuda, leases
from trtflow.runtime.background import Background
from trtflow.runtime.base import LoadedEngine, LoadOptions
from trtflow.runtime.calls import Call, Ended, Started, sizes_for, split
from trtflow.runtime.expert import ExpertContext, stream_handle
from trtflow.runtime.gpu_arrays import GpuArray
from trtflow.runtime.kernels import KernelFile
from trtflow.runtime.lanes import Lanes
from trtflow.runtime.padding import Outputs, Shapes
from trtflow.runtime.pool import Pool
from trtflow.runtime.slot import ALIGNMENT, Slot
from trtflow.system.errors import InputError, TrtflowError

_LANES = 4  # batches under way at once: some are copied while others compute
_SLOTS_A_SIZE = 2  # each takes 70 ms of a load
_IN_FLIGHT = 3  # in `map`: one batch copying in, one computing, one copying out


@dataclass(slots=True)
class _Running:
    """A batch of host arrays on its slot."""

    pool: Pool
    device: cuda.Device
    slot: Slot
    stream: cuda.Stream
    padded: Sequence[Call]
    """Its calls, unless it is one that fills the slot exactly."""
    length: Length | None
    outputs: Outputs | None = None

    def finish(self) -> list[Outputs]:
        with self.device:
            try:
                if self.padded:
                    return split(self.slot.landed(self.stream), self.padded, self.length)
                return [self.slot.collect(self.outputs, self.stream)]
            except BaseException:
                self.slot.settle(self.stream)
                raise
            finally:
                self.pool.give(self.slot)

    def abandon(self) -> None:
        with self.device:
            self.slot.settle(self.stream)
            self.pool.give(self.slot)


class TensorRTEngine(LoadedEngine):
    def __init__(
        self,
        native: NativeEngine,
        device: cuda.Device,
        manifest: Manifest | None,
        kernels: KernelFile | None,
        options: LoadOptions,
    ) -> None:
        named = {t.name: t.dims for t in (*manifest.inputs, *manifest.outputs)} if manifest else {}
        bindings = map(native.as_in_model, native.bindings)
        tensors = [replace(each, dims=named.get(each.name, each.dims)) for each in bindings]
        profiles = manifest.profiles if manifest else native.profiles
        super().__init__(
            native.name, native.api.library, tensors, profiles, manifest, options, _LANES
        )
        self.device = device.index
        self._in_flight = _SLOTS_A_SIZE if self._sizes.shapes else _IN_FLIGHT
        self._native, self._device, self._kernels = native, device, kernels
        self._stream = _borrowed(options.stream)
        # The plan's profiles go on past the user's, with one for each padded size.
        self._size_profiles = {
            self._opt(profile): index
            for index, profile in enumerate(native.profiles)
            if index >= len(profiles) and self._opt(profile) in self._sizes.shapes
        }
        self._general_lanes = Lanes(_LANES, options.max_queue)
        # The pool must not keep this object alive, or an engine that is dropped would never close.
        choose, background = weakref.WeakMethod(self.plan_profile), Background(device)
        self._pool = Pool(
            partial(Slot, native, device),
            [profile.is_one_shape for profile in native.profiles],
            lambda *call: choose()(*call),  # type: ignore[misc]
            background.add,
            native.compiling,
            options.max_graphs,
            options.max_memory or 0,
        )
        self._closers += [
            weakref.finalize(self, self._general_lanes.close),
            weakref.finalize(self, _release, device, self._pool, background, kernels),
        ]

    def _opt(self, profile: Profile) -> Shapes:
        return tuple(profile[each.name].opt for each in self.inputs)

    def plan_profile(self, shapes: Shapes, asked: int | None) -> int:
        if asked is None and shapes in self._size_profiles:
            return self._size_profiles[shapes]
        return self.profile_for(shapes, asked)

    def _lanes_for(self, call: Call) -> Lanes:
        """A call without a graph may wait for the compiler, so it keeps out of the others' way."""
        if call.fit or self._pool.serves(call.shapes, call.profile):
            return self._lanes
        return self._general_lanes

    def _keep(self, call: Call) -> None:
        call.arrays = [leases.kept(self._device, array) for array in call.arrays]

    def _start(self, calls: Sequence[Call], borrow: bool = True) -> Started:
        first = calls[0]
        stream = _borrowed(first.stream) or self._stream
        with self._device:
            if first.on_gpu:
                return Ended([self._call_on_gpu(first, first.on_gpu, stream)])
            return self._start_on_host(calls, stream, borrow)

    def _start_on_host(
        self, calls: Sequence[Call], stream: cuda.Stream | None, borrow: bool
    ) -> _Running:
        first = calls[0]
        if first.fit:
            slot = self._pool.take_any([size.shapes for size in sizes_for(calls)])
        else:
            slot = self._pool.take(first.shapes, first.profile)
        stream, padded = stream or slot.stream, () if slot.shapes == first.shapes else calls
        running = _Running(self._pool, self._device, slot, stream, padded, self._sizes.length)
        try:
            if padded:
                slot.gather(calls, stream, borrow=borrow)
                slot.launch(stream)
                slot.land(stream)
            else:
                slot.upload(first.arrays, stream, borrow=borrow)
                slot.launch(stream)
                running.outputs = slot.download(stream)
        except BaseException:
            running.abandon()
            raise
        return running

    def _call_on_gpu(self, call: Call, one: GpuArray, stream: cuda.Stream | None) -> Outputs:
        addresses, shapes = [], call.padded_shapes
        for array in call.arrays:
            on_gpu = type(array) is GpuArray
            if on_gpu and array.device != self.device:
                raise InputError(f"an input is on GPU {array.device}, the engine on {self.device}.")
            if on_gpu and type(array.framework) is not type(one.framework):
                raise InputError("pass GPU arrays of one library, so that they share a stream.")
            addresses.append(array.address if on_gpu and not array.address % ALIGNMENT else 0)
        owner = cuda.borrowed_stream(one.framework.current_stream(self.device))
        # A padded size has its slots already, and one more for an address would stall a call.
        in_place = tuple(addresses) if any(addresses) and not call.fit else None
        slot, stream = self._pool.take(shapes, call.profile, in_place), stream or owner
        if stream.is_default and not slot.graph:  # there, TensorRT would wait for the GPU
            stream = slot.stream
        try:
            return slot.run_on_gpu(call, one.framework, stream, owner)
        except BaseException:
            slot.settle(stream)
            raise
        finally:
            self._pool.give(slot)

    def warm(self, inputs: Any, *, profile: int | None = None, callers: int = 1) -> None:
        shapes = self._call(inputs, profile, None).padded_shapes
        with self._device:
            self._pool.dedicate(shapes, profile, min(callers, self._in_flight))
        self(inputs, profile=profile)

    @property
    def usual_shapes(self) -> list[Shapes]:
        """The padded sizes, and each profile's opt shapes that those don't cover."""
        usual = map(self._opt, self.profiles)
        return [*self._sizes.shapes, *(each for each in usual if not self._sizes.fit(each))]

    def kernels(self) -> bytes | None:
        """Those that it has compiled or been given."""
        with self._device:
            return self.native.kernels()

    def add_kernels(self, every: Iterable[bytes]) -> None:
        with self._device:
            for kernels in filter(None, every):
                self.native.load_kernels(kernels)

    def prepare(self, callers: int = _SLOTS_A_SIZE) -> None:
        """Make slots for the usual shapes, and save any kernels that this compiled."""
        with self._device:
            for shapes in self.usual_shapes:
                self._pool.dedicate(shapes, None, insist=False)
            for shapes in self._sizes.shapes:
                self._pool.dedicate(shapes, None, callers, insist=False)
            for index, profile in enumerate(self.profiles):
                if not profile.is_one_shape:
                    opt = self._opt(profile)
                    self._pool.add_general(index, None if self._sizes.fit(opt) else opt)
            if self._kernels:
                self._kernels.save()

    @contextmanager
    def slot(self, inputs: Any, profile: int | None) -> Iterator[Slot]:
        """The slot that a call on host arrays would use, with those inputs on the GPU."""
        with self._device:
            # Not borrowed, so they are staged, and can be sent again.
            running = self._start_on_host([self._call(inputs, profile, None)], None, borrow=False)
            try:
                running.stream.synchronize()
                yield running.slot
            finally:
                running.abandon()

    def time_layers(
        self, inputs: Any, *, profile: int | None = None, runs: int = 20
    ) -> list[Layer]:
        """Each layer's median time on host arrays, measured outside a CUDA graph."""
        call = self._call(inputs, profile, None)
        index = self.plan_profile(call.padded_shapes, profile)
        with self._device, closing(Slot(self.native, self._device, index, specialize=True)) as slot:
            slot.bind(call.padded_shapes)
            if call.fit:
                slot.gather([call], slot.stream, borrow=False)
            else:
                slot.upload(call.arrays, slot.stream)
            with self.native.lock:
                layers = slot.context.time_layers(slot.stream.handle, runs)
        if optimization := self.manifest and self.manifest.optimization:
            return [replace(each, nodes=optimization.originals(each.nodes)) for each in layers]
        return layers

    def context(self, strategy: Strategy = "static") -> ExpertContext:
        """An execution context of the caller's own, with no buffers and no graph."""
        return ExpertContext(self.native, self._device, strategy)

    @property
    def native(self) -> NativeEngine:
        if self.closed:
            raise TrtflowError("this engine is closed.")
        return self._native

    @property
    def held_back(self) -> int:
        return self.native.races

    @property
    def cached(self) -> dict[str, int]:
        """What is held against `max_graphs` and `max_memory`."""
        return {"graphs": self._pool.graphs, "memory": self._pool.memory}

    def serialize(self) -> bytes:
        with self._device:
            return self.native.serialize()

    def _release(self) -> None:
        super()._release()
        with self._device, cuda.exclusive:
            del self._native, self._kernels


def _borrowed(stream: Any) -> cuda.Stream | None:
    return None if stream is None else cuda.borrowed_stream(stream_handle(stream))


def _release(
    device: cuda.Device, pool: Pool, background: Background, kernels: KernelFile | None
) -> None:
    with device:
        pool.close()
        background.close()
        if kernels:
            kernels.save()
