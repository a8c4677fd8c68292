"""Finding the node at which a library goes wrong, by building parts of the graph.

Each part is an ordinary run, checked against ONNX Runtime, so the last is a bug report as it stands.
"""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from trtflow.artifacts import Context, NodeError, Plan, Profile, Profiles, Tensor
from trtflow.config.precisions import FP32
from trtflow.entry.job import Job
from trtflow.entry.yaml_files import Tree, to_yaml
from trtflow.graph.excerpts import Excerpts
from trtflow.graph.profiles import spell_profile
from trtflow.records.result import Result
from trtflow.samples.records import Arrays, save_arrays
from trtflow.sweeps.replay import Replay
from trtflow.system import files

_WIDTHS = (1, 3, 9, 27)  # a fault in a fused kernel needs the nodes that it is fused with
_MOST_SKIPPED = 8
_GRAPH, _SAMPLE, _CONFIG = "graph.onnx", "sample.npz", "config.yaml"


@dataclass(frozen=True)
class Fault:
    node: NodeError
    nodes: int
    """In the smallest graph that shows it."""
    builds: int
    command: str


@dataclass(frozen=True)
class _Part:
    folder: Path
    config: Tree
    error: float | None
    """None if it is right, or was not checked."""
    is_checked: bool


class Bisection:
    def __init__(
        self, replay: Replay, record: Result, graph: Path, inputs: Arrays, context: Context
    ) -> None:
        assert record.validation and record.network
        self._replay, self._inputs, self._context = replay, inputs, context
        self._excerpts, self._builds = Excerpts(graph), 0
        self._profile = _profile_of(record, record.network.inputs, inputs)
        builder = Job.of(replay.config, ()).stages.giving(Plan)
        assert builder is not None
        stages: Tree = {
            name: {"_target_": f"trtflow.stages.{name}.{name}"}
            for name in ("parse", "profile", "build", "serialize", "validate")
        }
        stages["build"] = replay.config["stages"][builder.name] | {"after": None, "before": None}
        stages["validate"]["tolerance"] = record.validation.tolerance
        kept = ("backend", "tensorrt", "partition")
        self._recipe = {key: replay.config[key] for key in kept if key in replay.config}
        self._recipe |= {"precision": FP32, "stages": stages}  # the graph has its own already

    def _build(self, folder: Path, inputs: Arrays, profiles: list[Tree]) -> _Part:
        self._builds += 1
        save_arrays(folder / _SAMPLE, inputs)
        config = self._recipe | {"profiles": profiles}
        here = {key: self._replay.config[key] for key in ("cache", "tracking", "device")}
        paths = {"model": str(folder / _GRAPH), "data": str(folder / _SAMPLE)}
        result = self._replay.run(config | here | paths, f"build {self._builds}")
        validation = result.validation
        error = validation.error if validation and not validation.passed else None
        return _Part(folder, config, error, validation is not None)

    def _first(self, count: int) -> _Part:
        folder = self._context.cache.new_folder()
        names = self._excerpts.first(count, folder / _GRAPH)
        profile = replace(self._profile, ranges=tuple(self._profile[name] for name in names))
        return self._build(folder, {n: self._inputs[n] for n in names}, [spell_profile(profile)])

    def _around(self, count: int, width: int) -> _Part:
        folder, scratch = (self._context.cache.new_folder() for _ in range(2))
        last = self._excerpts.nodes[count - 1]
        inputs = self._excerpts.around(last, width, self._inputs, folder / _GRAPH, scratch)
        return self._build(folder, dict(inputs), [])

    def _shortest_wrong(self) -> tuple[_Part, int] | None:
        """A part that does not build says nothing, so its neighbour is tried in its place."""
        counts, found, skipped = list(range(1, len(self._excerpts.nodes) + 1)), None, 0
        while counts:
            middle = len(counts) // 2
            part = self._first(counts[middle])
            if part.error is not None:
                found, counts = (part, counts[middle]), counts[:middle]
            elif part.is_checked or skipped == _MOST_SKIPPED:
                counts = counts[middle + 1 :]
            else:
                skipped += 1
                del counts[middle]
        return found

    def find(self, target: Path) -> Fault | None:
        """None if the whole graph is right when it is built this way."""
        if not (found := self._shortest_wrong()):
            return None
        part, count = found
        size = count
        for width in (width for width in _WIDTHS if width < count):
            if (smaller := self._around(count, width)).error is not None:
                part, size = smaller, width
                break
        for file in files.files_under(part.folder):
            files.copy(file, target / file.name)
        files.write_text(
            target / _CONFIG, to_yaml(part.config | {"model": _GRAPH, "data": _SAMPLE})
        )
        node, error = self._excerpts.nodes[count - 1], part.error or 0.0
        return Fault(
            NodeError(str(node.name), node.op_type, error, error, "library"),
            size,
            self._builds,
            f"cd {shlex.quote(str(target))} && python -m trtflow config={_CONFIG}",
        )


def _profile_of(record: Result, tensors: tuple[Tensor, ...], inputs: Arrays) -> Profile:
    shapes = {
        t.name: tuple(map(int, inputs[t.name].flat)) if t.is_shape_tensor else inputs[t.name].shape
        for t in tensors
    }
    profiles = Profiles(record.profiles or ())
    return profiles[profiles.first_holding(shapes)]
