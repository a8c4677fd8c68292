"""Checking an export against the PyTorch model that it came from."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from trtflow.artifacts import Context, Corner, Profiles, Tensor, spell_shapes
from trtflow.config.precisions import FP32, precision_named
from trtflow.graph.cached import facts_of, versions
from trtflow.graph.formulas import compute, sizes_by_name
from trtflow.graph.images import channel_axis, image_input
from trtflow.measure.budget import Budget
from trtflow.measure.detections import zeroed
from trtflow.measure.errors import Tally
from trtflow.measure.reference import Reference
from trtflow.measure.validation import add_outputs
from trtflow.samples.between import shapes_with_size
from trtflow.samples.cases import Case, Cases
from trtflow.samples.records import Arrays
from trtflow.sources.pytorch.source import Export, Source, ask
from trtflow.system import extras
from trtflow.system.errors import CannotRun, OutOfResources, TrtflowError

TOLERANCE = 0.002
"""Both sides compute in fp32, where they differ by a hundredth of this."""
_MOST_ASSUMPTIONS = 6


def _refuse_fixed_sizes(export: Export, inputs: tuple[Tensor, ...], profiles: Profiles) -> None:
    for tensor in inputs:
        for axis, dim in enumerate(tensor.dims):
            sizes = {corner.shapes[tensor.name][axis] for corner in profiles.corners()}
            if dim in export.fixed and sizes != {size := export.fixed[dim]}:
                raise TrtflowError(
                    f'tracing baked {dim}={size} into "{tensor.name}": the model\'s code needs that'
                    " size, as a view or reshape to a constant does.\n"
                    f"  Take the size from the input's shape there, or build for it alone:  +dims.{dim}={size}"
                    + ("\n  If that axis is no batch, name its `axes`." if dim == "batch" else "")
                )


def check(source: Source, cases: Cases, context: Context) -> None:
    """At every corner, and on both sides of each size that tracing made an assumption about."""
    model, export = cases.model, source.export(context)
    _refuse_fixed_sizes(export, model.inputs, cases.profiles)
    reference = Reference(model, context)
    precision = facts_of(model.path, context).precision
    budget = Budget(TOLERANCE if precision == FP32 else precision_named(precision).tolerance or 1)
    own_inputs = facts_of(export.path, context).inputs

    def compare(corner: Corner, case: Case) -> None:
        where = f"{spell_shapes(corner.shapes)} ({corner})"
        context.progress(f"checking the export at {where}")
        try:
            right = ask(source.request, context, "answers", _as_it_takes(case, cases, own_inputs))
        except OutOfResources:
            raise
        except TrtflowError as error:
            raise TrtflowError(f"at {where}, {error}\n  Narrow the range.") from None
        try:
            tallies = [Tally(tensor.name) for tensor in model.outputs]
            got = _unmasked(reference.run(case.inputs), case.inputs)
            add_outputs(tallies, cases, case, got, _unmasked(right, case.inputs))
            problems = [budget.breach(tally.result(by_variation=False)) for tally in tallies]
        except CannotRun as error:
            problems = [str(error)]
        if any(problems):
            broken = _broken(export.assumed, sizes_by_name(corner.shapes, model.inputs))
            raise TrtflowError(
                _differs(where, next(filter(None, problems)), broken or export.assumed)
            )

    for corner in _corners(cases, export):
        case = cases.at(corner)
        key = (source.sha256, model.sha256, case.inputs, versions(extras.LIBRARIES), versions())

        def run(_: Path, corner: Corner = corner, case: Case = case) -> None:
            compare(corner, case)

        if source.request.kind in ("function", "module"):  # its hash has only the traced branches
            context.uncached(run)
        else:
            context.cached(key, run)


def _corners(cases: Cases, export: Export) -> Iterator[Corner]:
    corners = cases.profiles.corners()
    yield from corners
    compared = (re.fullmatch(r"\w+ [<>=!]=? (\d+)", each) for each in export.assumed)
    sizes = sorted({int(match[1]) + step for match in compared if match for step in (-1, 0, 1)})
    for index, profile in enumerate(cases.profiles):
        for size in sizes:
            for shapes in shapes_with_size(profile, cases.inputs, size):
                if shapes not in (corner.shapes for corner in corners):
                    yield Corner(index, f"size {size}", shapes)


def _as_it_takes(case: Case, cases: Cases, own_inputs: tuple[Tensor, ...]) -> Arrays:
    """With images normalized, where the graph was given that step."""
    how = cases.model.preprocessing
    if not (how and how.in_engine) or (tensor := image_input(own_inputs)).dtype == "uint8":
        return case.inputs
    values = (case.inputs[tensor.name] / 255 - np.array(how.mean)) / np.array(how.std)
    laid_out = np.moveaxis(values, -1, channel_axis(tensor))
    return case.inputs | {tensor.name: np.ascontiguousarray(laid_out, tensor.dtype)}


def _unmasked(outputs: Arrays, inputs: Arrays) -> Arrays:
    """With zeros for padding: where all keys are masked, fused attention has answers of its own."""
    if (mask := inputs.get("attention_mask")) is None:
        return outputs
    per_token = {name: array for name, array in outputs.items() if array.ndim > mask.ndim}
    return outputs | zeroed(per_token, mask == 0)


def _broken(assumed: Sequence[str], sizes: Mapping[str, int]) -> list[str]:
    """The equalities that these sizes don't meet."""
    sides = {each: {compute(side, sizes) for side in each.split(" == ")} for each in assumed}
    return [each for each, found in sides.items() if None not in found and len(found) > 1]


def _differs(where: str, problem: str, assumptions: Sequence[str]) -> str:
    assumed = ", ".join(assumptions[:_MOST_ASSUMPTIONS])
    lines = [
        f"the export differs from the PyTorch model at {where}: {problem}.",
        "Tracing keeps only the branch that its example took"
        + (f", and it assumed: {assumed}." if assumed else "."),
        "Narrow the range to where that holds, or write the branch with torch.where or torch.cond.",
    ]
    if "height" in assumed or "width" in assumed:
        lines.append("For images of one size, set preprocess.size.")
    return "\n  ".join(lines)
