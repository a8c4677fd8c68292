"""Which GPU there is. Having none is an answer; having one that doesn't work is an error."""

import ctypes
import functools
import sys
import threading
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

from trtflow.system.errors import TrtflowError
from trtflow.system.timing_lock import TimingLock

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
OUT_OF_MEMORY = "the GPU is out of memory. Free some of it, or use smaller shapes or fewer `jobs`."


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str
    driver: str
    memory: int
    index: int = field(compare=False)
    uuid: str = field(compare=False)

    def __str__(self) -> str:
        return f"{self.name} ({self.capability})"


def working(device: Gpu | None) -> AbstractContextManager[None]:
    """Around any use of the GPU that would disturb a timing of this user's on this machine."""
    return TimingLock(device.uuid).working() if device else nullcontext()


def alone(device: Gpu | None) -> AbstractContextManager[None]:
    return TimingLock(device.uuid).alone() if device else nullcontext()


def find(index: int) -> Gpu | None:
    gpus = all_gpus()
    if gpus and index >= len(gpus):
        there = ", ".join(f"{gpu.index}: {gpu}" for gpu in gpus)
        raise TrtflowError(f"there is no GPU {index}. This machine has {there}")
    return gpus[index] if gpus else None


def require(index: int, purpose: str) -> Gpu:
    if gpu := find(index):
        return gpu
    raise TrtflowError(
        f"{purpose} needs an NVIDIA GPU and its driver, and none was found.\n"
        "  Check that nvidia-smi lists one, and that CUDA_VISIBLE_DEVICES does not hide it."
    )


def all_gpus() -> tuple[Gpu, ...]:
    return _assumed[0] if _assumed else _discover()


def start() -> None:
    """Start CUDA beside this thread. That takes a fifth of a second, which `all_gpus` then saves."""
    with suppress(OSError):
        if not _assumed:
            threading.Thread(target=ctypes.CDLL(_DRIVER).cuInit, args=[0]).start()


def assume(gpus: tuple[Gpu, ...]) -> None:
    """Take a parent process's word: starting CUDA takes longer than a run that is cached."""
    _assumed[:] = [gpus]


_assumed: list[tuple[Gpu, ...]] = []


@functools.cache
def driver_cuda() -> int | None:
    """The newest major version of CUDA that the driver runs. Asking does not start CUDA."""
    version = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL(_DRIVER).cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000 or None


@functools.cache
def _discover() -> tuple[Gpu, ...]:
    try:
        ctypes.CDLL(_DRIVER)
    except OSError as error:
        _refuse_if_present(f"its driver's library does not load: {error}")
        return ()
    from cuda.bindings import driver as cu

    try:
        (status,) = cu.cuInit(0)
    except RuntimeError as error:  # the driver lacks a function that the bindings need
        _refuse_if_present(f"its driver is too old: {error}")
        return ()
    if status != cu.CUresult.CUDA_SUCCESS:
        if status != cu.CUresult.CUDA_ERROR_NO_DEVICE:
            _refuse_if_present(f"CUDA does not start: {status.name}")
        return ()
    version = cu.cuDriverGetVersion()[1]
    driver = f"{_driver_release()} (CUDA {version // 1000}.{version % 1000 // 10})"
    attribute = cu.CUdevice_attribute
    gpus = []
    for index in range(cu.cuDeviceGetCount()[1]):
        device = cu.cuDeviceGet(index)[1]
        major, minor = (
            cu.cuDeviceGetAttribute(which, device)[1]
            for which in (
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        name = cu.cuDeviceGetName(256, device)[1].partition(b"\0")[0].decode()
        memory, uuid = cu.cuDeviceTotalMem(device)[1], cu.cuDeviceGetUuid(device)[1].bytes.hex()
        gpus.append(Gpu(name, f"sm{major}{minor}", driver, memory, index, uuid))
    return tuple(gpus)


def _refuse_if_present(problem: str) -> None:
    if any(Path("/dev").glob("nvidia[0-9]*")):
        raise TrtflowError(
            f"this machine has an NVIDIA GPU, but {problem}\n"
            "  Install or repair the driver; in a container, start it with --gpus all."
        )


def _driver_release() -> str:
    import pynvml

    with suppress(pynvml.NVMLError):  # Jetson has no NVML
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    return "unknown"
