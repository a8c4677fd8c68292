from contextlib import ExitStack
from typing import Annotated, Literal

from pydantic import Field

from trtflow import backends
from trtflow.artifacts import (
    Benchmark,
    Context,
    Engine,
    Model,
    Profiles,
    Settings,
    Skipped,
    spell_shapes,
)
from trtflow.flow.stage import prechecked
from trtflow.graph.profiles import shapes_within
from trtflow.system import gpu


def _check_shapes(profiles: Profiles, *, shapes: tuple[str, ...]) -> None:
    shapes_within(profiles, shapes)


@prechecked(_check_shapes)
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
    callers: Annotated[
        tuple[Annotated[int, Field(ge=1, le=1024)], ...],
        "Also time this many threads at once, such as [1,8,64], each with the smallest batch.",
    ] = (),
) -> Benchmark:
    """Time the engine through the runtime that `trtflow.load` gives."""
    backend = backends.create(engine.manifest.backend, settings.machine)
    device = backend.device
    if not backend.can_run:
        raise Skipped("there is no GPU")
    from trtflow.measure import runners, timing
    from trtflow.measure.compile_check import require_compiles
    from trtflow.samples.cases import batch_size, cases_for

    if layers and not device:
        context.warn("benchmark.layers: layers are timed only on a GPU.")
    cases = cases_for(model, engine.manifest.inputs, engine.profiles, settings.sampling, context)
    with ExitStack() as stack:
        with gpu.working(device):
            require_compiles(engine, cases, settings.machine, context)
            loaded = stack.enter_context(runners.open_engine(engine, settings.machine))
            calls = []
            for corner in timing.shapes_to_time(loaded, at, shapes):
                calls.append((corner, runners.feed(loaded, cases.at(corner))))
                loaded.warm(calls[-1][1])  # compiling need not wait for a quiet machine
            if callers:
                loaded.prepare()
                request = runners.feed(loaded, cases.at(cases.smallest_batch()))
        context.progress("waiting for a quiet machine")
        points, loads = [], []
        with context.alone(), gpu.alone(device):
            for corner, inputs in calls:
                context.progress(spell_shapes(corner.shapes))
                batch = batch_size(cases.inputs, corner.shapes)
                points.append(
                    timing.time_point(
                        loaded, corner, inputs, batch, warmup=warmup, seconds=seconds, layers=layers
                    )
                )
            for count in callers:
                context.progress(f"{count} callers")
                batch = batch_size(cases.inputs, cases.shapes_of(request))
                loads.append(
                    timing.time_load(loaded, request, batch, count, warmup=warmup, seconds=seconds)
                )
    if noisy := [spell_shapes(p.shapes) for p in points if p.noisy]:
        context.warn(
            f"the timing at {' and '.join(noisy)} varies by over {timing.NOISY:.1%}. "
            "Stop other work on this machine, or raise benchmark.seconds."
        )
    return Benchmark(device.name if device else timing.cpu_name(), tuple(points), tuple(loads))
