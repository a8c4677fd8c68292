"""An execution context with its own stream and buffers: all that one call in flight needs."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from trtflow.artifacts import Shape
from trtflow.backends.tensorrt.engine import Binding, NativeEngine
from trtflow.runtime import cuda, leases, transfer
from trtflow.runtime.calls import Call
from trtflow.runtime.gpu_arrays import Framework, GpuArray
from trtflow.runtime.graph import Graph, capture
from trtflow.runtime.padding import Outputs, Shapes, copied, fill

ALIGNMENT = 256  # TensorRT's rule for a tensor's address
_SECONDS_OF_A_COMPILATION = 0.1  # or more
_MOST_PINNED_AHEAD = 2**26  # more is pinned only once a call needs it
Addresses = tuple[int, ...]
"""Per input, where the caller's GPU array is, or 0 for the slot's own buffer."""


class Place(NamedTuple):
    """Where a tensor lies in a block that holds all inputs, or all outputs."""

    name: str
    shape: Shape
    dtype: np.dtype
    offset: int
    size: int

    def view(self, block: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, block, self.offset)


def _pack(tensors: Sequence[tuple[Binding, Shape]]) -> tuple[list[Place], int]:
    places, end = [], 0
    for tensor, shape in tensors:
        dtype = np.dtype(tensor.dtype)
        size = math.prod(shape) * dtype.itemsize
        places.append(Place(tensor.name, shape, dtype, end, size))
        end += max(size + -size % ALIGNMENT, ALIGNMENT)
    return places, end


class Slot:
    """A dedicated slot has a `home` in the pool. It keeps one shape, and a CUDA graph.

    It needs a context to itself, since TensorRT ties a graph to its context's state. A slot that
    is not dedicated takes any shape of its profile. Use one with the CUDA context current.
    """

    def __init__(
        self, engine: NativeEngine, device: cuda.Device, profile: int, *, specialize: bool
    ) -> None:
        self.is_specialized, self._device = specialize, device
        self._inputs = [each for each in engine.bindings if each.mode == "input"]
        self._outputs = [each for each in engine.bindings if each.mode == "output"]
        self.context = engine.context("user_managed", specialize=specialize)
        self.stream, self._done = cuda.Stream(), cuda.Event()
        self._engine = engine
        self.use_profile(profile)
        self._scratch, self._in, self._out = cuda.Memory(), cuda.Memory(), cuda.Memory()
        self._staging, self._landing = cuda.Pinned(), cuda.Pinned()
        self._grown: dict[str, cuda.Memory] = {}  # outputs whose size depends on the data
        self._grown_shapes: dict[str, Shape] = {}
        self._on_host: dict[str, np.ndarray] = {}
        self._is_busy = False  # a call on GPU arrays may still be running
        self._is_new = True
        self.graph: Graph | None = None
        self.shapes: Shapes | None = None
        self.addresses: Addresses | None = None
        self.home: Any = None
        self.on_compiled: Callable[[], None] | None = None
        self.binds = 0

    @property
    def device_bytes(self) -> int:
        return self._scratch.size + self._in.size + self._out.size

    def use_profile(self, profile: int) -> None:
        """Bind it afterwards."""
        self.profile = profile
        with self._engine.first_time(("profile", profile, self.is_specialized)):
            self.context.set_profile(profile, self.stream.handle)
        self.stream.synchronize()

    def bind(self, shapes: Shapes) -> None:
        self._wait()
        with self._engine.lock:
            self._bind(shapes)

    def _bind(self, shapes: Shapes) -> None:
        self.binds += 1
        self.shapes, context = None, self.context
        for tensor, shape in zip(self._inputs, shapes, strict=True):
            if tensor.is_shape_tensor:
                self._bind_host(tensor, np.array(shape, tensor.dtype).reshape(tensor.shape))
            elif -1 in tensor.shape:
                context.set_input_shape(tensor.name, shape)
        fixed = []
        for tensor in self._outputs:
            shape = context.get_tensor_shape(tensor.name)
            if tensor.on_host:
                self._bind_host(tensor, np.zeros(shape, tensor.dtype))
            elif -1 not in shape:
                fixed.append((tensor, shape))
            elif tensor.name not in self._grown:
                memory = self._grown[tensor.name] = cuda.Memory()
                notify = functools.partial(self._grown_shapes.__setitem__, tensor.name)
                context.allocate_output_with(tensor.name, memory.reserve, notify)
        sent = [
            (t, () if t.is_shape_tensor else s) for t, s in zip(self._inputs, shapes, strict=True)
        ]
        self._in_places, self.in_size = _pack(sent)
        self._out_places, self.out_size = _pack(fixed)
        self._in.reserve(self.in_size)
        self._out.reserve(self.out_size)
        self._staged: list[np.ndarray] | None = None
        for place in self._out_places:
            context.set_tensor_address(place.name, self._out.address + place.offset)
        self._point(None)
        self._scratch.reserve(context.device_memory_size())
        context.set_device_memory(self._scratch.address, self._scratch.size)
        self._irregular = bool(self._grown) or any(each.on_host for each in self._outputs)
        self.shapes = shapes

    def _bind_host(self, tensor: Binding, array: np.ndarray) -> None:
        self._on_host[tensor.name] = array
        self.context.set_tensor_address(tensor.name, array.ctypes.data)

    def _point(self, addresses: Addresses | None) -> None:
        self._drop_graph()  # it is tied to shapes and addresses
        for index, place in enumerate(self._in_places):
            if not self._inputs[index].is_shape_tensor:
                address = (addresses and addresses[index]) or self._in.address + place.offset
                self.context.set_tensor_address(place.name, address)
        self.addresses = addresses

    def read_from(self, addresses: Addresses | None) -> None:
        """Read inputs where they are."""
        if addresses != self.addresses:
            self._point(addresses)

    def rehearse(self) -> None:
        """Run on zeros, so that kernels are compiled and memory is locked before a caller waits."""
        self.stream.zero(self._in.address, self.in_size)
        self.launch(self.stream)
        if self.in_size + self.out_size <= _MOST_PINNED_AHEAD:
            self._stage()
            self._landing.reserve(self.out_size)
        self.stream.synchronize()

    def _wait(self) -> None:
        if self._is_busy:
            self._done.synchronize()
            self._is_busy = False

    def _stage(self) -> list[np.ndarray]:
        self._wait()
        if self._staged is None:
            self._staging.reserve(self.in_size)
            self._staged = [place.view(self._staging.array) for place in self._in_places]
        return self._staged

    def upload(self, arrays: Sequence[Any], stream: cuda.Stream, *, borrow: bool = False) -> None:
        """Send the host arrays among `arrays`.

        The caller may reuse them once this returns; with `borrow`, only once the stream is done.
        """
        staged, start = self._stage(), 0
        for index, array in enumerate(arrays):
            place = self._in_places[index]
            on_gpu = type(array) is GpuArray
            if on_gpu or place.size >= transfer.ALONE_FROM:
                self.send(stream, start, place.offset)
                start, target = place.offset + place.size, self._in.address + place.offset
                if not on_gpu:
                    transfer.upload(self._device, stream, target, staged[index], array, borrow)
            elif not self._inputs[index].is_shape_tensor:
                staged[index][...] = array
        self.send(stream, start, self.in_size)

    def gather(self, calls: Sequence[Call], stream: cuda.Stream, *, borrow: bool) -> None:
        """As `upload`, for calls whose rows go one after another, with zeros around them."""
        staged, start = self._stage(), 0
        for index, place in enumerate(self._in_places):
            arrays = [call.arrays[index] for call in calls]
            if type(arrays[0]) is GpuArray:
                self.send(stream, start, place.offset)
            elif arrays[0].nbytes >= transfer.ALONE_FROM and all(
                array.shape[1:] == place.shape[1:] for array in arrays
            ):
                self.send(stream, start, place.offset)
                address = self._in.address + place.offset
                sent = transfer.upload_rows(
                    self._device, stream, address, staged[index], arrays, borrow
                )
                stream.zero(address + sent, place.size - sent)
            else:
                fill(staged[index], arrays)
                continue
            start = place.offset + place.size
        self.send(stream, start, self.in_size)

    def send(self, stream: cuda.Stream, start: int, end: int) -> None:
        """Small neighbours go in one copy."""
        if end - start >= ALIGNMENT:
            stream.upload(self._in.address + start, self._staging.address + start, end - start)

    def launch(self, stream: cuda.Stream) -> None:
        if self.graph:
            self.graph.launch(stream)
            return
        with self._engine.lock:
            has_compiled = self._enqueue(stream) > _SECONDS_OF_A_COMPILATION
            if self._is_new:
                self._is_new = False
                if self.home and not self._irregular:
                    stream.synchronize()
                    self._capture()
                if self._engine.races:
                    if not self.graph:
                        self.context.keep_in_order()
                    self.launch(stream)  # the first run compiled the kernels, but may be wrong
            if has_compiled and self.on_compiled and not self._irregular:
                self.on_compiled()

    def _enqueue(self, stream: cuda.Stream) -> float:
        """Gives the seconds that it took."""
        started = time.perf_counter()
        if self._engine.api.is_rtx:
            self._engine.compiling.set()
        try:
            self.context.enqueue(stream.handle)
        finally:
            self._engine.compiling.clear()
        return time.perf_counter() - started

    def _capture(self) -> None:
        own, in_order = self.stream, bool(self._engine.races)
        if self.context.can_capture(own.handle):
            self.graph = capture(own, lambda: self.context.enqueue(own.handle), in_order=in_order)

    def _drop_graph(self) -> None:
        if self.graph:
            self.graph.close()
        self.graph = None

    def download(self, stream: cuda.Stream) -> Outputs | None:
        """Start the copy back. Gives the arrays that it fills, if the caller can keep those."""
        if self.out_size >= leases.LEASE_FROM and (
            lent := leases.lease(self._device, self.out_size)
        ):
            stream.download(lent[1], self._out.address, self.out_size)
            return {place.name: place.view(lent[0]) for place in self._out_places}
        self.land(stream)
        return None

    def land(self, stream: cuda.Stream) -> None:
        stream.download(self._landing.reserve(self.out_size), self._out.address, self.out_size)

    def landed(self, stream: cuda.Stream) -> Outputs:
        """After `land`: views of the slot's own memory."""
        if self._irregular:
            return self.collect(None, stream)
        stream.synchronize()
        return {place.name: place.view(self._landing.array) for place in self._out_places}

    def collect(self, outputs: Outputs | None, stream: cuda.Stream) -> Outputs:
        stream.synchronize()
        if outputs is None:
            landed = self._landing.array
            outputs = {place.name: copied(place.view(landed)) for place in self._out_places}
        if not self._irregular:
            return outputs
        for tensor in self._outputs:
            if tensor.on_host:
                outputs[tensor.name] = self._on_host[tensor.name].copy()
            elif tensor.name in self._grown:
                array = outputs[tensor.name] = np.empty(
                    self._grown_shapes[tensor.name], tensor.dtype
                )
                stream.download(array.ctypes.data, self._grown[tensor.name].address, array.nbytes)
        stream.synchronize()
        return {tensor.name: outputs[tensor.name] for tensor in self._outputs}

    def run_on_gpu(
        self, call: Call, framework: Framework, stream: cuda.Stream, owner: cuda.Stream
    ) -> Outputs:
        """Enqueue on `stream`, in order with `owner`, the arrays' own stream. Does not wait."""
        if self._is_busy:  # equal handles can be two streams, such as two threads' default ones
            stream.wait(self._done)
        rows = call.fit.rows if call.fit and call.shapes != self.shapes else None
        if any(type(array) is not GpuArray for array in call.arrays):
            if rows:
                self.gather([call], stream, borrow=False)
            else:
                self.upload(call.arrays, stream)
        self._order(owner, stream)
        for index, array in enumerate(call.arrays):
            if type(array) is GpuArray and not (self.addresses and self.addresses[index]):
                place = self._in_places[index]
                size = place.size // place.shape[0] * rows if rows else place.size
                stream.copy(self._in.address + place.offset, array.address, size)
                stream.zero(self._in.address + place.offset + size, place.size - size)
        self.launch(stream)
        sources = {p.name: (p.shape, self._out.address + p.offset) for p in self._out_places}
        if self._irregular:
            stream.synchronize()
            sources |= {n: (self._grown_shapes[n], m.address) for n, m in self._grown.items()}
        outputs, copies = {}, []
        for tensor in self._outputs:
            if tensor.on_host:
                array = self._on_host[tensor.name]
                outputs[tensor.name] = (array[:rows] if rows else array).copy()
                continue
            shape, source = sources[tensor.name]
            shape = (rows, *shape[1:]) if rows else shape
            outputs[tensor.name], target = framework.empty(shape, tensor.dtype, self._device.index)
            copies.append((target, source, math.prod(shape) * tensor.bytes_per_component))
        # Work on `owner` may still use the memory that was just given out.
        self._order(owner, stream)
        for copy in copies:
            stream.copy(*copy)
        stream.record(self._done)
        self._is_busy = True
        if owner.handle != stream.handle:
            owner.wait(self._done)
        return outputs

    def _order(self, first: cuda.Stream, second: cuda.Stream) -> None:
        if first.handle != second.handle:
            first.record(self._done)
            second.wait(self._done)

    def settle(self, stream: cuda.Stream) -> None:
        """After a call that was cut short: let what it enqueued end."""
        with suppress(cuda.CudaError):
            stream.synchronize()

    def close(self) -> None:
        with suppress(cuda.CudaError):
            self._wait()
        self.settle(self.stream)
        with self._engine.lock, cuda.exclusive:
            self._drop_graph()
            del self.context, self._engine
        memories = (self._scratch, self._in, self._out, self._staging, self._landing)
        for memory in (*memories, *self._grown.values()):
            memory.close()
        self._done.close()
        self.stream.close()
