"""GPU arrays of PyTorch and CuPy: read in place, and made by their own allocators."""

import functools
import sys
from typing import Any, Protocol

import numpy as np

from trtflow.artifacts import Shape
from trtflow.system.errors import InputError


class Framework(Protocol):
    def on_gpu(self, array: Any) -> bool: ...

    def dense(self, array: Any, dtype: str | None = None) -> Any:
        """The array itself where it is C-contiguous and of that type; else a copy that is."""

    def empty(self, shape: Shape, dtype: str, device: int) -> tuple[Any, int]: ...

    def to_host(self, array: Any) -> np.ndarray: ...

    def from_host(self, array: np.ndarray, device: int) -> Any: ...

    def describe(self, array: Any) -> tuple[int, str, int]:
        """Its address, type and device."""

    def current_stream(self, device: int) -> int: ...


class _Torch:
    def __init__(self) -> None:
        self._torch = sys.modules["torch"]

    def on_gpu(self, array: Any) -> bool:
        return bool(array.is_cuda)

    def dense(self, array: Any, dtype: str | None = None) -> Any:
        array = array.detach() if array.requires_grad else array
        return (array.to(getattr(self._torch, dtype)) if dtype else array).contiguous()

    def empty(self, shape: Shape, dtype: str, device: int) -> tuple[Any, int]:
        array = self._torch.empty(shape, dtype=getattr(self._torch, dtype), device=device)
        return array, array.data_ptr()

    def current_stream(self, device: int) -> int:
        # What PyTorch's own compiler calls: the public form takes twenty times as long.
        return int(self._torch._C._cuda_getCurrentRawStream(device))

    def describe(self, array: Any) -> tuple[int, str, int]:
        return array.data_ptr(), str(array.dtype).removeprefix("torch."), array.get_device()

    def to_host(self, array: Any) -> np.ndarray:
        return np.asarray(array.cpu())

    def from_host(self, array: np.ndarray, device: int) -> Any:
        return self._torch.tensor(array, device=device)


class _CuPy:
    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]

    def on_gpu(self, array: Any) -> bool:
        return True

    def dense(self, array: Any, dtype: str | None = None) -> Any:
        return array.astype(dtype or array.dtype, order="C", copy=False)

    def empty(self, shape: Shape, dtype: str, device: int) -> tuple[Any, int]:
        array = self._cupy.empty(shape, dtype)
        return array, array.data.ptr

    def current_stream(self, device: int) -> int:
        return int(self._cupy.cuda.get_current_stream(device).ptr)

    def describe(self, array: Any) -> tuple[int, str, int]:
        return array.data.ptr, array.dtype.name, array.device.id

    def to_host(self, array: Any) -> np.ndarray:
        return np.asarray(array.get())

    def from_host(self, array: np.ndarray, device: int) -> Any:
        return self._cupy.asarray(array)


@functools.cache
def framework_of(kind: type) -> Framework | None:
    homes = {base.__module__.partition(".")[0] for base in kind.__mro__}
    return _Torch() if "torch" in homes else _CuPy() if "cupy" in homes else None


class GpuArray:
    """A dense array on a GPU, kept alive for as long as this is."""

    __slots__ = ("address", "array", "device", "dtype", "framework", "shape")

    def __init__(self, array: Any, framework: Framework, dtype: str | None = None) -> None:
        self.framework, self.array = framework, framework.dense(array, dtype)
        self.address, self.dtype, self.device = framework.describe(self.array)
        self.shape: Shape = tuple(self.array.shape)


def as_array(name: str, value: Any) -> np.ndarray | GpuArray:
    framework = framework_of(type(value))  # type: ignore[arg-type]
    if framework and framework.on_gpu(value):
        return GpuArray(value, framework)
    if not framework and hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == 2:
        raise InputError(
            f'"{name}": pass GPU arrays through torch.from_dlpack or cupy.from_dlpack.'
        )
    return np.asarray(framework.dense(value) if framework else value)
