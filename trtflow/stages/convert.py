from dataclasses import replace
from pathlib import Path

from trtflow.artifacts import Context, Conversion, Model, Network, Profiles, Settings, Skipped
from trtflow.graph.facts import content_hash, versions


def convert(
    model: Model, network: Network, profiles: Profiles, settings: Settings, context: Context
) -> Network:
    """Rewrite the graph in the asked precision; nodes that it would ruin stay in fp32."""
    if settings.precision == "fp32":
        raise Skipped("precision is fp32")
    if network.precision != "fp32":
        raise Skipped(f"the model is already {network.precision}")
    from trtflow.measure.calibration import Calibration
    from trtflow.measure.cases import cases_for

    samples = Calibration(cases_for(model, network.inputs, profiles, settings, context))

    def rewrite(folder: Path) -> tuple[Path, Conversion, str | None]:
        from trtflow.graph import precision, ranges
        from trtflow.graph.session import CannotRun

        seen, problem = None, None
        try:
            context.progress("measuring ranges")
            seen = ranges.measure(network.path, samples, context.cache.new_folder())
        except CannotRun as error:
            problem = (
                f"ranges were not measured, so only validation guards against overflow: {error}"
            )
        context.progress("rewriting")
        path = folder / "converted.onnx"
        return path, precision.convert(network.path, path, seen, samples.kind), problem

    key = (content_hash(network.path, context), settings.precision, samples.key, versions())
    path, conversion, problem = context.cached(key, rewrite)
    if problem:
        context.warn(problem)
    sha256 = content_hash(path, context)
    return replace(
        network, path=path, sha256=sha256, precision=settings.precision, conversion=conversion
    )
