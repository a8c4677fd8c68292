from contextlib import ExitStack
from typing import Annotated, Literal

from pydantic import Field

from trtflow.artifacts import Benchmark, Context, Engine, Model, Settings, Skipped, spell_shapes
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
    shapes: Annotated[tuple[str, ...], "Shapes to time instead, each spelled as shapes.opt."] = (),
    warmup: Annotated[float, Field(ge=0, le=3600), "Seconds of untimed calls at each shape."] = 0.2,
    seconds: Annotated[float, Field(gt=0, le=3600), "Seconds of timed calls at each shape."] = 0.5,
    layers: Annotated[bool, "Time each layer too, under its ONNX nodes' names."] = False,
) -> Benchmark:
    """Time the engine through the runtime that `trtflow.load` gives."""
    device = gpu.find(settings.device) if engine.manifest.backend == "tensorrt" else None
    if engine.manifest.backend == "tensorrt" and device is None:
        raise Skipped("there is no GPU")
    from trtflow.measure import runners, timing
    from trtflow.measure.cases import batch_size, cases_for
    from trtflow.measure.trial_run import require_compiles

    if layers and not device:
        context.warn("benchmark.layers: ONNX Runtime's layers are not timed.")
    cases = cases_for(model, engine.manifest.inputs, engine.profiles, settings, context)
    with ExitStack() as stack:
        with gpu.working(device):
            require_compiles(engine, cases, settings, context)
            loaded = stack.enter_context(runners.open_engine(engine, settings))
            calls = []
            for corner in timing.shapes_to_time(loaded, at, shapes):
                calls.append((corner, runners.feed(loaded, cases.at(corner))))
                loaded.warm(calls[-1][1])  # compiling need not wait for a quiet machine
        context.progress("waiting for a quiet machine")
        points = []
        with context.alone(), gpu.alone(device):
            for corner, inputs in calls:
                context.progress(spell_shapes(corner.shapes))
                batch = batch_size(cases.inputs, corner.shapes)
                points.append(
                    timing.time_point(
                        loaded, corner, inputs, batch, warmup=warmup, seconds=seconds, layers=layers
                    )
                )
    if noisy := [spell_shapes(p.shapes) for p in points if p.noisy]:
        context.warn(
            f"the timing at {' and '.join(noisy)} varies by over {timing.NOISY:.1%}. "
            "Stop other work on this machine, or raise benchmark.seconds."
        )
    return Benchmark(device.name if device else timing.cpu_name(), tuple(points))
