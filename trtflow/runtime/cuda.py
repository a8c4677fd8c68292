"""The CUDA driver objects that the runtime uses. Each is released by `close`."""

import functools
import mmap
import threading
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from trtflow.system.errors import TransientError
from trtflow.system.gpu import OUT_OF_MEMORY

# Freeing waits for the whole device, which would break a capture in another thread.
exclusive = threading.RLock()


_locked: dict[int, np.ndarray] = {}  # NumPy must never reuse memory that CUDA still has locked


class CudaError(TransientError):
    pass


def check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        name = cu.CUresult(result[0]).name
        if name == "CUDA_ERROR_OUT_OF_MEMORY":
            raise CudaError(OUT_OF_MEMORY)
        raise CudaError(f"CUDA failed with {name}.")
    return result[-1]


def is_pinned(address: int) -> bool:
    return not cu.cuMemHostGetDevicePointer(address, 0)[0]


def ignore_captures() -> None:
    """Keep this thread's allocations from ending a capture that the user has begun in another."""
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    check(cu.cuThreadExchangeStreamCaptureMode(relaxed))


class Device:
    """`with device:` makes its primary context current, and then puts the caller's back.

    The context is the one that PyTorch and CuPy use, and is kept until the process ends.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        check(cu.cuInit(0))
        self.context = check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(index))))

    def __enter__(self) -> None:
        check(cu.cuCtxPushCurrent(self.context))

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()


device = functools.cache(Device)


class Stream:
    """A stream of our own, or the caller's by its handle."""

    def __init__(self, handle: int | None = None) -> None:
        self._owned = handle is None
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        self.native = check(cu.cuStreamCreate(flags)) if handle is None else cu.CUstream(handle)
        self.handle = int(self.native)
        self.is_default = self.handle in (0, 1, 2)  # null, legacy, and the thread's own

    def upload(self, target: int, source: int, size: int) -> None:
        check(cu.cuMemcpyHtoDAsync(target, source, size, self.native))

    def download(self, target: int, source: int, size: int) -> None:
        check(cu.cuMemcpyDtoHAsync(target, source, size, self.native))

    def copy(self, target: int, source: int, size: int) -> None:
        check(cu.cuMemcpyDtoDAsync(target, source, size, self.native))

    def zero(self, target: int, size: int) -> None:
        if size:
            check(cu.cuMemsetD8Async(target, 0, size, self.native))

    def record(self, event: "Event") -> None:
        check(cu.cuEventRecord(event.handle, self.native))

    def wait(self, event: "Event") -> None:
        check(cu.cuStreamWaitEvent(self.native, event.handle, 0))

    def synchronize(self) -> None:
        check(cu.cuStreamSynchronize(self.native))

    def close(self) -> None:
        if self._owned:
            cu.cuStreamDestroy(self.native)


borrowed_stream = functools.lru_cache(maxsize=256)(Stream)


class Event:
    def __init__(self, *, timing: bool = False) -> None:
        flags = 0 if timing else cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
        self.handle = check(cu.cuEventCreate(flags))

    def synchronize(self) -> None:
        check(cu.cuEventSynchronize(self.handle))

    def ms_since(self, earlier: "Event") -> float:
        return float(check(cu.cuEventElapsedTime(earlier.handle, self.handle)))

    def close(self) -> None:
        cu.cuEventDestroy(self.handle)


class Memory:
    """Device memory that grows on demand, and loses its content when it does."""

    def __init__(self) -> None:
        self.address = self.size = 0

    def reserve(self, size: int) -> int:
        if size > self.size or not self.address:
            # Some room to spare, or ever larger shapes would allocate on every call.
            size = max(size + size // 4 if self.size else size, 512)
            self.close()
            self.address, self.size = self._allocate(size), size
        return self.address

    def close(self) -> None:
        if self.address:
            with exclusive:
                self._free()
        self.address = self.size = 0

    def _allocate(self, size: int) -> int:
        return int(check(cu.cuMemAlloc(size)))

    def _free(self) -> None:
        cu.cuMemFree(self.address)


class Pinned(Memory):
    """Page-locked host memory. Locking NumPy's own is ten times faster than CUDA's allocator."""

    def _allocate(self, size: int) -> int:
        page = mmap.PAGESIZE
        size += -size % page
        whole = np.empty(size + page, np.uint8)
        start = -whole.ctypes.data % page
        self.array = whole[start : start + size]
        address = int(self.array.ctypes.data)
        check(cu.cuMemHostRegister(address, size, cu.CU_MEMHOSTREGISTER_PORTABLE))
        _locked[address] = whole
        return address

    def _free(self) -> None:
        cu.cuMemHostUnregister(self.address)
        del self.array, _locked[self.address]
