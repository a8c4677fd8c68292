from contextlib import nullcontext
from typing import Annotated, Literal

from pydantic import Field

from trtflow.artifacts import Benchmark, Context, Engine, Model, Settings, Skipped
from trtflow.backends import gpu


def benchmark(
    engine: Engine,
    model: Model,
    settings: Settings,
    context: Context,
    *,
    at: Annotated[
        tuple[Literal["min", "opt", "max"], ...], Field(min_length=1), "The corners to time."
    ] = ("min", "opt", "max"),
    warmup: Annotated[float, Field(ge=0), "Seconds of untimed calls at each shape."] = 0.2,
    seconds: Annotated[float, Field(gt=0), "Seconds of timed calls at each shape."] = 0.5,
    layers: Annotated[bool, "Time each layer too, under its ONNX nodes' names."] = False,
) -> Benchmark:
    """Time the engine through the runtime that `trtflow.load` gives."""
    device = gpu.find(settings.device) if engine.manifest.backend == "tensorrt" else None
    if engine.manifest.backend == "tensorrt" and device is None:
        raise Skipped("there is no GPU")
    from trtflow.measure import runners, timing
    from trtflow.measure.cases import batch_size, cases_for

    if layers and not device:
        context.warn("benchmark.layers: ONNX Runtime's layers are not timed.")
    cases = cases_for(model, engine.manifest.inputs, engine.profiles, settings, context)
    points = []
    context.progress("waiting for a quiet machine")
    gpu_alone = device.quiet().alone() if device else nullcontext()
    with context.alone(), gpu_alone, runners.open_engine(engine, settings) as loaded:
        for corner in engine.profiles.corners(at):
            context.progress(str(corner))
            inputs, batch = (
                runners.feed(loaded, cases.at(corner)),
                batch_size(cases.inputs, corner.shapes),
            )
            point = timing.time_point(
                loaded, corner, inputs, batch, warmup=warmup, seconds=seconds, layers=layers
            )
            points.append(point)
    if noisy := [f"{p.corner} of profile {p.profile}" for p in points if p.noisy]:
        context.warn(
            f"the timing at {', '.join(noisy)} varies by over {timing.NOISY:.1%}. "
            "Stop other work on this machine, or raise benchmark.seconds."
        )
    return Benchmark(device.name if device else timing.cpu_name(), tuple(points))
