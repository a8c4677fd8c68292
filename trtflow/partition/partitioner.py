"""Building a model that TensorRT can't take whole, as a bundle of engines and ONNX graphs."""

import itertools
import json
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from trtflow.artifacts import Context, Corner, Part, Plan
from trtflow.backends import Backend
from trtflow.backends.onnxruntime import OnnxRuntime
from trtflow.backends.options import BuildOptions, PartOptions, Unsupported
from trtflow.config.settings import Partition
from trtflow.graph import io
from trtflow.graph.session import Session
from trtflow.graph.shapes import infer_types
from trtflow.partition import cuts
from trtflow.partition.boundary_shapes import BoundaryShapes
from trtflow.partition.cuts import Cut
from trtflow.samples.cases import Cases
from trtflow.samples.records import Arrays
from trtflow.system.errors import OutOfResources, TrtflowError


class Partitioner:
    def __init__(
        self,
        backend: Backend,
        path: Path,
        cases: Cases,
        options: BuildOptions,
        context: Context,
    ) -> None:
        self._backend, self._profiles, self._context = backend, cases.profiles, context
        self._options = PartOptions(**vars(options))
        self._model = io.load(path)
        infer_types(self._model)
        self._boundaries = BoundaryShapes(
            path, cases.profiles, partial(_samples, cases), context.cache.new_folder()
        )
        self._plans: dict[tuple[ir.Node, ...], Plan] = {}

    def build(self, refused: dict[str, str], limits: Partition, folder: Path) -> Plan:
        """Each round builds the parts and learns of more refusals; the last gives up what fails."""
        graph = self._model.graph
        for round_ in range(1, len(graph) + 2):
            parts = cuts.cut(graph, refused, limits.min_subgraph_size)
            found: dict[str, str] = {}
            for number, part in enumerate(parts):
                if part.on_tensorrt and part.outputs and part.own not in self._plans:
                    self._context.progress(f"round {round_}, part {number + 1} of {len(parts)}")
                    found |= self._try(part, give_up=round_ >= limits.max_iterations)
            if not found:
                break
            refused = refused | found
        parts = [part for part in parts if part.outputs]
        if not any(part.on_tensorrt for part in parts):
            raise TrtflowError("no part of the model is left for TensorRT. Use backend=onnxruntime")
        for number, part in enumerate(parts):
            if part.on_tensorrt and limits.dump_subgraphs:
                io.save(self._graph(part, with_sizes=True), folder / f"subgraph_{number}.onnx")
        return self._bundle(parts, refused, folder)

    def _try(self, part: Cut, *, give_up: bool) -> dict[str, str]:
        """The part's nodes that must go to ONNX Runtime, and why."""
        names = {inner.name for node in part.own for inner in cuts.inner_nodes(node)}
        try:
            self._plans[part.own] = self._build(part)
        except OutOfResources:
            raise
        except TrtflowError as error:
            reason = str(error).splitlines()[0]
            if give_up:
                return {str(node.name): "partition.max_iterations was reached" for node in part.own}
            refusals = error.refusals if isinstance(error, Unsupported) else []
            named = {each.node: each.reason for each in refusals if each.node in names}
            return named or {str(self._first_to_fail(part).name): reason}
        return {}

    def _first_to_fail(self, part: Cut) -> ir.Node:
        """For an error that names no node. Short prefixes go first, as they build fastest."""
        builds, fails = 0, len(part.own)
        while fails - builds > 1:
            middle = min((builds + fails) // 2, 2 * builds + 16)
            try:
                self._build(cuts.prefix(self._model.graph, part, middle))
                builds = middle
            except OutOfResources:
                raise
            except TrtflowError:
                fails = middle
        return part.own[fails - 1]

    def _graph(self, part: Cut, *, with_sizes: bool) -> ir.Model:
        model = cuts.as_model(self._model, part)
        for value in (*model.graph.outputs, *(v for node in model.graph for v in node.outputs)):
            value.shape = None
        for inner, outer in zip(model.graph.inputs, part.inputs, strict=True):
            inner.shape = self._boundaries.shape(outer) if with_sizes else None
        return model

    def _build(self, part: Cut) -> Plan:
        context = self._context
        if not part.inputs or not all(self._boundaries.is_usable(str(v.name)) for v in part.inputs):
            raise TrtflowError("the rank of one of its inputs depends on the data")
        path = io.save(self._graph(part, with_sizes=True), context.cache.new_folder() / "part.onnx")
        inputs, _ = self._backend.parse(path, context)
        valued = [tensor.name for tensor in inputs if tensor.is_shape_tensor]
        if not all(self._boundaries.is_usable(name, of_values=True) for name in valued):
            raise TrtflowError("it takes its shape from a tensor that is too large")
        profiles = self._boundaries.profiles(part.inputs, valued)
        return self._backend.build(
            path, profiles, self._options, context.cache.new_folder(), context
        )

    def _bundle(self, parts: Sequence[Cut], refused: dict[str, str], folder: Path) -> Plan:
        """A part whose inputs' sizes were only observed keeps its graph, for those beyond them."""
        steps, described = [], []
        uncertain = cuts.after_data_dependent(self._model.graph)
        with zipfile.ZipFile(folder / "model.bundle", "w") as bundle:
            for number, part in enumerate(parts):
                plan = self._plans.get(part.own) if part.on_tensorrt else None
                observed = plan is not None and any(
                    not value.is_graph_input() and not profile.is_one_shape
                    for value in part.inputs
                    for profile in plan.profiles
                )
                observed |= bool(uncertain & {*part.inputs})
                members = {"plan": plan.path.read_bytes()} if plan else {}
                if observed or not plan:
                    members["onnx"] = ir.to_proto(
                        self._graph(part, with_sizes=False)
                    ).SerializeToString()
                    Session(members["onnx"], optimize=False)
                for kind, content in members.items():
                    # A fixed date, so that the same parts give the same bytes.
                    with bundle.open(
                        zipfile.ZipInfo(f"{number}.{kind}"), "w", force_zip64=True
                    ) as member:
                        member.write(content)
                names = tuple(str(node.name) for node in part.own)
                steps.append(
                    {"inputs": [value.name for value in part.inputs], "members": list(members)}
                )
                inner = (str(each.name) for node in part.own for each in cuts.inner_nodes(node))
                reasons = {name: refused[name] for name in inner if name in refused}
                described.append(
                    Part(self._backend.name if plan else OnnxRuntime.name, names, reasons)
                )
            bundle.writestr(zipfile.ZipInfo("steps.json"), json.dumps(steps))
        first = next(self._plans[part.own] for part in parts if part.on_tensorrt)
        return replace(
            first, path=folder / "model.bundle", profiles=self._profiles, partition=tuple(described)
        )


def _samples(cases: Cases, corner: Corner) -> Iterator[Arrays]:
    """Several at each corner, which shows the sizes that depend on the data."""
    real = (case for case in itertools.islice(cases.real(), 16) if case.shapes == corner.shapes)
    usual = [*itertools.islice(real, 4)] or ([cases.at(corner)] if cases.data else [])
    return (case.inputs for case in (*usual, *(cases.generated(corner, n) for n in (2, 3))))
