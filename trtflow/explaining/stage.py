import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from trtflow import backends
from trtflow.artifacts import (
    Benchmark,
    Context,
    Corner,
    Description,
    Explanation,
    ModuleTime,
    Plan,
    Profiles,
    Settings,
    Validation,
)
from trtflow.entry.job import Job
from trtflow.entry.yaml_files import merge, to_yaml
from trtflow.measure.budget import failed_outputs, too_few, worst_output
from trtflow.records.encryption import cipher_for
from trtflow.records.result import EVIDENCE_GRAPH, EVIDENCE_SAMPLE, Result
from trtflow.report.accuracy import in_brief
from trtflow.sources import lookup
from trtflow.sweeps.replay import Replay
from trtflow.system import files
from trtflow.system.errors import TrtflowError
from trtflow.system.gpu import Gpu

if TYPE_CHECKING:
    from trtflow.samples.cases import Cases
    from trtflow.samples.records import Arrays

_PASSING, _BUG_REPORT = "passing.yaml", "bug-report"
_LONGEST_OVERRIDE = 400
_CAUSES = {
    "overflow": "overflow: a value leaves the range of its precision",
    "underflow": "underflow: values are too small for their precision",
    "rounding": "rounding",
    "tf32": "probably TF32: fp32 products may drop the bits that fp16 would round, and such errors add up",
    "quantization": "quantization",
    "rewriting": "a rewrite, or a stage of your own, changed what the graph computes",
    "library": "the library: on a CPU, the graph that it was given is far more exact",
}


def explain(
    settings: Settings,
    context: Context,
    *,
    allow_code: Annotated[
        bool, "Run the stages, scores and data function that the record names."
    ] = False,
) -> tuple[Explanation, Description]:
    """Find where the engine of `run` parts from its model, what makes it pass, and where its time goes."""
    import numpy as np

    from trtflow.measure import tracing
    from trtflow.report import explanation as page
    from trtflow.samples.cases import cases_for

    record = _built_by(settings, context)
    replay = Replay(record, settings, context, "explain", allow_code=allow_code)
    replay.config["cache"] = {
        "enabled": settings.cache.enabled,
        "dir": str(settings.cache_dir),
        "max_gb": settings.cache.max_gb,
    }
    has_run = record.validation and record.validation.ran_on == replay.config["backend"]
    backend = backends.create(replay.config["backend"], settings.machine)
    can_run = backend.can_run
    has_times = record.benchmark and record.benchmark.main.layers
    lacks_times = backend.device and record.status != "failed" and not has_times
    if not (record.folder / EVIDENCE_SAMPLE).exists() or (can_run and not has_run) or lacks_times:
        record = _again(replay, record, context)
    assert record.validation and record.network and record.engine
    model, graph = replay.model, record.folder / EVIDENCE_GRAPH
    with np.load(record.folder / EVIDENCE_SAMPLE) as arrays:
        inputs = dict(arrays)
    is_noisy = tracing.is_noisy(model.path, inputs, context)
    if is_noisy and not record.validation.passed:
        raise TrtflowError(
            "the model draws random numbers, so no engine can match it on this sample."
            " Run it with `data` that turns that noise off."
        )
    context.progress("tracing the error")
    profiles = Profiles(record.profiles or ())
    cases = cases_for(model, record.network.inputs, profiles, replay.settings.sampling, context)
    worst = worst_output(record.validation)
    has_run = record.validation.ran_on == replay.config["backend"]
    asked = Job.of(replay.config, ()).stages.setting(Plan, "tf32")
    tf32 = has_run and not record.validation.passed and backend.uses_tf32(asked)
    facts = {
        "run": f"{record.status}, with an error of {worst.error:.3g} in {worst.name}, on {worst.worst_sample}"
    }
    if is_noisy:
        found = Explanation(None, (), ())
        facts["errors"] = "they can't be told from the model's own random numbers"
    else:
        rows, blamed = cases.first_rows(inputs), worst if tf32 else None
        failed = failed_outputs(record.validation)
        trace = tracing.trace(model.path, graph, rows, record.conversion, context, blamed, failed)
        found = Explanation(None, trace.suspects, trace.nodes)
    if not record.validation.passed:
        is_own = has_run and not trace.explains(worst)
        cause = "library" if is_own else trace.cause
        found = replace(found, cause=cause, suspects=() if is_own else trace.suspects)
        facts["cause"] = _CAUSES[cause]
        if is_own and not can_run:
            facts["next"] = "to find the node, run this on the GPU"
        else:
            found = _bisected(found, replay, record, inputs, facts, context) if is_own else found
            found = _remedied(found, replay, record, facts, context)
    if record.benchmark and record.benchmark.main.layers:
        found = replace(found, modules=_times(model.path, record, cases, backend.device, context))
    elif record.validation.passed:
        facts["time"] = "layers are timed only on a GPU"
    facts["report"] = str(page.write(context.folder, model.uri, facts, found))
    return found, Description(facts)


def _built_by(settings: Settings, context: Context) -> Result:
    """The run that built the engine, where `run` only verified it."""
    if not settings.run:
        raise TrtflowError("say which run:  run=FOLDER or run=RUN_ID")
    record = lookup.require_result(settings.run, settings.store, context)
    while engine := record.config.get("engine"):
        record = lookup.require_result(engine, settings.store, context)
    if record.encrypted or cipher_for(settings.encryption):
        raise TrtflowError("explain writes the graph in the clear. Run both without encryption.")
    if not (record.engine and record.model):
        stopped = f" It stopped in {record.error}" if record.error else ""
        raise TrtflowError(f"{settings.run} built no engine, so there is none to explain.{stopped}")
    return record


def _again(replay: Replay, record: Result, context: Context) -> Result:
    stages = Job.of(replay.config, ()).stages
    asked = stages.placed(Validation, {"keep_evidence": True})
    if not asked:
        raise TrtflowError("explain needs a run with the validate stage.")
    if backends.named(replay.config["backend"]).uses_gpu:
        own = {"benchmark": {"_target_": "trtflow.stages.benchmark.benchmark", "layers": True}}
        asked |= stages.placed(Benchmark, {"layers": True}) if stages.giving(Benchmark) else own
    again = replay.run(merge(replay.config, {"stages": asked}))
    if not (again.folder / EVIDENCE_SAMPLE).exists():
        raise TrtflowError(
            f"the run could not be checked again: {again.error or 'validate was skipped'}"
        )
    if record.status == "failed" and again.status != "failed":
        context.warn(f"the run had failed, but here it is {again.status}.")
    return again


def _times(
    model: Path, record: Result, cases: "Cases", gpu: Gpu | None, context: Context
) -> tuple[ModuleTime, ...]:
    from trtflow.explaining import limits, modules

    assert record.benchmark and record.engine
    point, least = record.benchmark.main, None
    layers = point.layers or ()
    if gpu and gpu.name == record.benchmark.device and (peak := limits.peak_of(gpu)):
        inputs = cases.at(Corner(point.profile, point.corner, point.shapes)).inputs
        graph, scratch = record.folder / EVIDENCE_GRAPH, context.cache.new_folder()
        least = limits.least_ms(layers, graph, record.optimization, inputs, peak, scratch)
    places = modules.modules_of(model)
    return modules.time_by_module(layers, least, places, record.engine.precision, record.conversion)


def _bisected(
    found: Explanation,
    replay: Replay,
    record: Result,
    inputs: "Arrays",
    facts: dict[str, str],
    context: Context,
) -> Explanation:
    from trtflow.explaining.bisection import Bisection

    bisection = Bisection(replay, record, record.folder / EVIDENCE_GRAPH, inputs, context)
    if not (fault := bisection.find(context.folder / _BUG_REPORT)):
        facts["node"] = "not found: built again for that call alone, the graph is right"
        return found
    names = (
        record.optimization.originals([fault.node.node])
        if record.optimization
        else [fault.node.node]
    )
    facts["node"] = f"{', '.join(names)} ({fault.node.operator}), found in {fault.builds} builds"
    facts[f"to show it on {fault.nodes} of its nodes"] = fault.command
    suspects = tuple(replace(fault.node, node=name) for name in names)
    return replace(found, suspects=suspects, bug_report=fault.command)


def _remedied(
    found: Explanation, replay: Replay, record: Result, facts: dict[str, str], context: Context
) -> Explanation:
    from trtflow.explaining.remedies import Remedies, applied, spelled

    assert found.cause is not None
    remedies = Remedies(replay, record, context)
    if not (override := remedies.find(found.cause, found.suspects)):
        facts["override"] = f"none of the {len(remedies.tried)} that were tried passes"
        return found
    result, words = remedies.tried[-1][1], spelled(override)
    assert result.validation is not None
    files.write_text(context.folder / _PASSING, to_yaml(applied(replay.recipe, override)))
    text = shlex.join(words)
    facts["override"] = (
        text if len(text) < _LONGEST_OVERRIDE else f"{text[:60]}…, which the config has whole"
    )
    where = result.validation.gpu or "the CPU"
    facts["with it"] = f"it passes on {where}: {in_brief(result.validation)}"
    if result.conversion and result.engine:
        share = result.conversion.arithmetic.get(result.engine.precision, 0)
        facts["with it"] += f"; {share:.1%} of the arithmetic is in {result.engine.precision}"
    for doubt in too_few(result.validation.scores):
        context.warn(doubt)
    facts["to build that"] = shlex.join([f"config={context.folder / _PASSING}"])
    return replace(found, override=words)
