"""TensorRT's execution context, for callers who manage memory and streams themselves."""

import typing
from typing import Any, Self

from trtflow.artifacts import Shape
from trtflow.backends.tensorrt.engine import NativeEngine, Strategy
from trtflow.runtime import cuda
from trtflow.system.errors import InputError, unknown


def stream_handle(stream: Any) -> int:
    """Of a PyTorch, CuPy or cuda-python stream, or an address as it is."""
    for attribute in ("cuda_stream", "ptr", "handle"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    return int(stream)


class ExpertContext:
    """Runs one inference at a time. Whatever TensorRT refuses raises."""

    def __init__(self, engine: NativeEngine, device: cuda.Device, strategy: Strategy) -> None:
        if strategy not in typing.get_args(Strategy):
            raise InputError(unknown("allocation strategy", strategy, typing.get_args(Strategy)))
        self.allocation_strategy, self._device = strategy, device
        self._has_memory = strategy != "user_managed"
        self._lock = engine.lock
        with device:
            self._context = engine.context(strategy, specialize=True)
            if engine.races:
                self._context.keep_in_order()

    @property
    def profile(self) -> int:
        return self._context.profile

    def set_profile(self, index: int, stream: Any) -> None:
        with self._device, self._lock:
            self._context.set_profile(index, stream_handle(stream))

    def set_input_shape(self, name: str, shape: Shape) -> None:
        with self._device, self._lock:
            self._context.set_input_shape(name, shape)

    def get_tensor_shape(self, name: str) -> Shape:
        with self._device, self._lock:
            return self._context.get_tensor_shape(name)

    def set_tensor_address(self, name: str, address: int) -> None:
        self._context.set_tensor_address(name, address)

    def get_tensor_address(self, name: str) -> int:
        return self._context.get_tensor_address(name)

    def device_memory_size(self) -> int:
        """The bytes that the current shapes need. Ask again after every change of shape."""
        with self._device, self._lock:
            return self._context.device_memory_size()

    def set_device_memory(self, address: int, size: int) -> None:
        with self._device, self._lock:
            self._context.set_device_memory(address, size)
        self._has_memory = True

    def enqueue(self, stream: Any) -> None:
        if not self._has_memory:
            raise InputError("a user_managed context needs set_device_memory first.")
        with self._device, self._lock:
            self._context.enqueue(stream_handle(stream))

    def close(self) -> None:
        with self._device, self._lock, cuda.exclusive:
            vars(self).pop("_context", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
