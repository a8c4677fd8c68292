"""What NVIDIA's Deep Learning Accelerator takes, and which layers a build gave it."""

from collections.abc import Iterable

from trtflow.artifacts import Library, Profiles
from trtflow.backends.tensorrt.packages import numbers
from trtflow.config.precisions import precision_named
from trtflow.system.errors import TrtflowError, listed


def require_precision(library: Library, precision: str) -> None:
    row = precision_named(precision)
    if not row.on_dla:
        raise TrtflowError("DLA computes in fp16 or int8. Ask for one:  precision=fp16")
    if row.is_quantized and numbers(library.version) < (11,):
        raise TrtflowError(
            f"with {library}, DLA takes no Q/DQ pairs, so those layers would run on the GPU."
            " Ask for:  precision=fp16"
        )


def require_one_shape(profiles: Profiles) -> None:
    if len(profiles) > 1 or not profiles[0].is_one_shape:
        raise TrtflowError(
            f"DLA runs one shape only. Give one size for each dimension.{profiles.listing}"
        )


def placement(log: Iterable[str]) -> dict[str, list[str]]:
    """From the builder's log, which lists the layers that run on each device."""
    found: dict[str, list[str]] = {"dla_layers": [], "gpu_layers": []}
    for line in log:
        for key, mark in (("dla_layers", "[DlaLayer] "), ("gpu_layers", "[GpuLayer] ")):
            if line.startswith(mark):
                found[key].append(line.removeprefix(mark).strip())
    return found


def summary(on_dla: list[str], on_gpu: list[str]) -> str:
    if not (on_dla or on_gpu):
        return "the builder did not say which layers run on DLA. Its words are in builder.log."
    return f"layers on DLA: {listed(on_dla, 5)}. On the GPU: {listed(on_gpu, 5)}."
