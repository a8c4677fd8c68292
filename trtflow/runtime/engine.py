"""Calling a TensorRT engine."""

import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from trtflow.artifacts import Layer, Manifest
from trtflow.backends.tensorrt.engine import NativeEngine, Strategy
from trtflow.runtime import cuda
from trtflow.runtime.base import LoadedEngine, Outputs, Shapes
from trtflow.runtime.expert import ExpertContext, stream_handle
from trtflow.runtime.gpu_arrays import GpuArray
from trtflow.runtime.kernels import KernelFile
from trtflow.runtime.pool import Pool
from trtflow.runtime.slot import ALIGNMENT, Slot
from trtflow.system.errors import InputError, TrtflowError

IN_FLIGHT = 3  # in `map`: one batch copying in, one computing, one copying out
Started = tuple[Slot, cuda.Stream, Outputs | None]


class TensorRTEngine(LoadedEngine):
    def __init__(
        self,
        native: NativeEngine,
        device: cuda.Device,
        manifest: Manifest | None,
        kernels: KernelFile | None,
        *,
        stream: Any,
        max_graphs: int,
        max_memory: int,
    ) -> None:
        named = {t.name: t.dims for t in (*manifest.inputs, *manifest.outputs)} if manifest else {}
        tensors = [replace(each, dims=named.get(each.name, each.dims)) for each in native.bindings]
        profiles = manifest.profiles if manifest else native.profiles
        super().__init__(native.name, native.api.library, tensors, profiles, manifest)
        self.device = device.index
        self._native, self._device, self._kernels = native, device, kernels
        self._stream = None if stream is None else cuda.borrowed_stream(stream_handle(stream))
        # The pool must not keep this object alive, or an engine that is dropped would never close.
        choose = weakref.WeakMethod(self.profile_for)
        self._pool = Pool(
            partial(Slot, native, device),
            [profile.is_one_shape for profile in native.profiles],
            lambda *call: choose()(*call),  # type: ignore[misc]
            max_graphs,
            max_memory,
        )
        self._release = weakref.finalize(self, _release, device, self._pool, kernels)

    def __call__(self, inputs: Any, *, profile: int | None = None, stream: Any = None) -> Outputs:
        """NumPy in gives NumPy out. GPU arrays give the same kind, in order on their stream."""
        arrays, shapes, on_gpu = self._checked(inputs)
        chosen = self._stream if stream is None else cuda.borrowed_stream(stream_handle(stream))
        with self._device:
            if on_gpu:
                return self._call_on_gpu(arrays, shapes, on_gpu, profile, chosen)
            return self._finish(self._start(arrays, shapes, profile, chosen, borrow=True))

    def _start(
        self,
        arrays: list[Any],
        shapes: Shapes,
        profile: int | None,
        stream: cuda.Stream | None,
        borrow: bool = False,
    ) -> Started:
        slot = self._pool.take(shapes, profile)
        stream = stream or slot.stream
        try:
            slot.upload(arrays, stream, borrow=borrow)
            slot.launch(stream)
            return slot, stream, slot.download(stream)
        except BaseException:
            self._abandon((slot, stream, None))
            raise

    def _finish(self, started: Started) -> Outputs:
        slot, stream, outputs = started
        try:
            return slot.collect(outputs, stream)
        finally:
            self._pool.give(slot)

    def _abandon(self, started: Started) -> None:
        started[0].settle(started[1])
        self._pool.give(started[0])

    def _call_on_gpu(
        self,
        arrays: list[Any],
        shapes: Shapes,
        one: GpuArray,
        profile: int | None,
        stream: cuda.Stream | None,
    ) -> Outputs:
        addresses = []
        for array in arrays:
            on_gpu = type(array) is GpuArray
            if on_gpu and array.device != self.device:
                raise InputError(f"an input is on GPU {array.device}, the engine on {self.device}.")
            if on_gpu and type(array.framework) is not type(one.framework):
                raise InputError("pass GPU arrays of one library, so that they share a stream.")
            addresses.append(array.address if on_gpu and not array.address % ALIGNMENT else 0)
        owner = cuda.borrowed_stream(one.framework.current_stream(self.device))
        slot = self._pool.take(shapes, profile, tuple(addresses) if any(addresses) else None)
        try:
            return slot.run_on_gpu(arrays, one.framework, stream or owner, owner)
        except BaseException:
            slot.settle(stream or owner)
            raise
        finally:
            self._pool.give(slot)

    def map(self, batches: Iterable[Any], *, profile: int | None = None) -> Iterator[Outputs]:
        """The outputs of each batch, in order; the copies of one overlap another's compute.

        A batch is consumed before the next is asked for, so its buffer can be refilled.
        """
        flying: deque[Started] = deque()

        def land(keep: int) -> Iterator[Outputs]:
            while len(flying) > keep:
                with self._device:
                    outputs = self._finish(flying.popleft())
                yield outputs

        try:
            try:
                for batch in self._several(batches):
                    arrays, shapes, on_gpu = self._checked(batch)
                    if on_gpu:  # nothing to overlap: such a call does not wait
                        yield from land(0)
                        yield self(batch, profile=profile)
                        continue
                    with self._device:
                        flying.append(self._start(arrays, shapes, profile, self._stream))
                    yield from land(IN_FLIGHT - 1)
            except Exception:
                yield from land(0)  # the batches before a bad one are not lost
                raise
            yield from land(0)
        finally:
            with self._device:
                for started in flying:
                    self._abandon(started)

    def warm(self, inputs: Any, *, profile: int | None = None, callers: int = 1) -> None:
        _, shapes, _ = self._checked(inputs)
        with self._device:
            self._pool.dedicate(shapes, profile, callers)
        self(inputs, profile=profile)

    def prepare(self) -> None:
        """Compile each profile's opt shapes, and save the kernels for the next load."""
        with self._device:
            for profile in self.profiles:
                self._pool.dedicate(tuple(profile[each.name].opt for each in self.inputs), None)
            if self._kernels:
                self._kernels.save()

    @contextmanager
    def slot(self, inputs: Any, profile: int | None) -> Iterator[Slot]:
        """The slot that a call on host arrays would use, with those inputs on the GPU."""
        arrays, shapes, _ = self._checked(inputs)
        with self._device:
            started = self._start(arrays, shapes, profile, None)  # staged, so it can be sent again
            try:
                started[1].synchronize()
                yield started[0]
            finally:
                self._abandon(started)

    def time_layers(
        self, inputs: Any, *, profile: int | None = None, runs: int = 20
    ) -> list[Layer]:
        """Each layer's median time on host arrays, measured outside a CUDA graph."""
        arrays, shapes, _ = self._checked(inputs)
        index = self.profile_for(shapes, profile)
        with self._device, closing(Slot(self.native, self._device, index, dedicated=True)) as slot:
            slot.bind(shapes)
            slot.upload(arrays, slot.stream)
            with self.native.lock:
                return slot.context.time_layers(slot.stream.handle, runs)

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

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._release()
            with self._device, cuda.exclusive:
                del self._native, self._kernels


def _release(device: cuda.Device, pool: Pool, kernels: KernelFile | None) -> None:
    with device:
        pool.close()
        if kernels:
            kernels.save()
