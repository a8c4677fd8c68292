"""Checking an engine against its model and its budget."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from trtflow.artifacts import Context, Engine, Model, Shape, Skipped, Validation
from trtflow.backends import Backend
from trtflow.backends.onnxruntime import OnnxRuntime
from trtflow.config.precisions import FP16
from trtflow.config.settings import Sampling
from trtflow.graph.cached import facts_of
from trtflow.measure import runners
from trtflow.measure.budget import Budget, explanations, too_few, worst_output
from trtflow.measure.compile_check import require_compiles
from trtflow.measure.coverage import with_likely_further
from trtflow.measure.evidence import Evidence
from trtflow.measure.reference import Reference
from trtflow.measure.validation import Comparison, Runner, planned
from trtflow.samples.cases import Cases, cases_for
from trtflow.samples.probes import largest_float
from trtflow.system import gpu
from trtflow.system.errors import CannotRun, Rejected

_COPIES = 10  # of the weights: room for the builder's and ONNX Runtime's at once, twice over


def check(
    engine: Engine,
    model: Model,
    graph: Path | None,
    backend: Backend,
    budget: Budget,
    sampling: Sampling,
    context: Context,
    evidence: Evidence | None = None,
) -> Validation:
    """Raises unless it passes. `graph` stands in, on the CPU, for an engine that can't run here."""
    manifest = engine.manifest
    reference = context.take((Reference, model.sha256), lambda: Reference(model, context))
    device, machine = backend.device, backend.machine
    cases = cases_for(
        model,
        manifest.inputs,
        engine.profiles,
        sampling,
        context,
        calibrated=manifest.is_calibrated,
        columns=bool(budget.max_drops),
    )
    with gpu.working(device), runners.OnEngine(engine, machine, context) as on_engine:
        if graph:
            run = _stand_in(graph, model, manifest.precision, reference, context)
        else:
            require_compiles(engine, cases, machine, context)
            run = on_engine
        sizes = manifest.batching.sizes if manifest.batching and device else ()
        comparison = Comparison(cases, reference, run, budget, context)
        found = comparison.findings(largest_float(manifest), sizes)
        held_back = on_engine.loaded.held_back if on_engine.loaded else 0
    if not found.cases:
        raise CannotRun(
            f"{reference.refusal}\n  Give `data` with expected outputs as the reference."
        )
    validation = Validation(
        ran_on=OnnxRuntime.name if graph else backend.name,
        data="real" if cases.data else "random",
        passed=True,
        error=found.error,
        tolerance=budget.tolerance,
        engine_sha256=engine.sha256,
        outputs=found.outputs,
        cases=found.cases,
        unchecked=found.unchecked,
        reference="data" if found.used_expected else OnnxRuntime.name,
        metric=budget.metric,
        metric_value=found.metric,
        gpu=device.name if device else None,
        samples=cases.data.origin if cases.data else None,
        seed=sampling.seed,
        held_back=held_back,
        unexercised=found.unexercised,
        metric_decides=budget.metric_decides,
        waived=budget.waived,
        tolerances=budget.tolerances,
        scores=found.scores,
        detector=budget.detector,
    )
    breaches = budget.breaches(validation)
    worst = worst_output(validation)
    if evidence and (breaches or evidence.always) and (case := comparison.call_with(worst)):
        evidence.keep(cases, case, worst.worst_sample)
        if breaches:
            tf32 = not graph and backend.uses_tf32(manifest.build.get("tf32"))
            breaches += evidence.causes(cases, case, validation, engine_ran=not graph, tf32=tf32)
    if breaches:
        breaches += too_few(validation.scores)
        breaches += explanations(facts_of(model.path, context).operators)
        if not budget.detector and any("box" in each.name.lower() for each in model.outputs):
            breaches.append("To compare only a detector's confident boxes, set validate.detector.")
        if not cases.data:
            breaches.append("Random inputs can be harder than real ones. Give those:  data=FILE")
        if manifest.conversion and context.data_part == "all":
            breaches.append("For the fastest engine that meets the budget:  pipeline=tune")
        if manifest.optimization and context.data_part == "all":
            breaches.append("To rule out the rewrites:  'optimize.rewrites=[]'")
        message = "\n  ".join(["the engine does not match the model:", *breaches])
        raise Rejected(message, replace(validation, passed=False))
    return validation


def compute_references(
    cases: Cases, sizes: Sequence[dict[str, Shape]], context: Context
) -> Iterator[None]:
    """Into the cache, one a step, where `check` finds them."""
    model = cases.model
    size = sum(file.stat().st_size for file in model.files)
    if context.cache.enabled and psutil.virtual_memory().available > _COPIES * size:
        reference = context.once((Reference, model.sha256), lambda: Reference(model, context))
        for case in with_likely_further(planned(cases, sizes, context), cases, context):
            reference(case)
            yield


def _stand_in(
    graph: Path, model: Model, precision: str, reference: Reference, context: Context
) -> Runner:
    if refusal := reference.refusal:
        raise Skipped(f"there is no GPU, and {refusal}")
    if graph == model.path and precision != FP16:  # one run serves both sides
        return lambda case: [reference.run(case.inputs)]
    return runners.on_cpu(graph, context)
