"""The frozen values that stages pass on."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from trtflow.config.precisions import FP16, FP32
from trtflow.config.settings import Preprocess, Settings
from trtflow.flow.context import Context
from trtflow.flow.stage import Skipped
from trtflow.system.errors import apart_from

__all__ = [
    "Batching",
    "Benchmark",
    "Context",
    "Engine",
    "Model",
    "Network",
    "Plan",
    "Profiles",
    "Settings",
    "Skipped",
    "Validation",
]

Shape = tuple[int, ...]
Status = Literal["verified", "unverified", "failed"]
Medium = Literal["image", "sound", "text"]
Cause = Literal["overflow", "underflow", "rounding", "tf32", "quantization", "rewriting", "library"]
CORNERS = ("min", "opt", "max")


def spell(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"


def spell_shapes(shapes: Mapping[str, Shape]) -> str:
    return ",".join(f"{name}:{spell(shape)}" for name, shape in shapes.items())


@dataclass(frozen=True)
class Tensor:
    """An input or output. `shape` has -1 for a dynamic dimension, and `dims` its name if any."""

    index: int
    name: str
    dtype: str
    shape: Shape
    dims: tuple[str | None, ...]
    is_shape_tensor: bool = False

    @property
    def spelled(self) -> str:
        sizes = zip(self.shape, self.dims, strict=True)
        return f"[{', '.join(str(size) if size >= 0 else dim or '?' for size, dim in sizes)}]"


@dataclass(frozen=True)
class Preprocessing:
    """How files become a model's inputs. Pixels of 0 to 1 become (pixel - mean) / std."""

    medium: Medium
    processor: str | None = None
    """Where the library's tokenizer or processor is from, with a hub's commit."""
    config: dict[str, Any] = field(default_factory=dict)
    """That processor's own settings."""
    size: tuple[int, ...] = ()
    """Height and width, unless they follow the image's."""
    crops: bool = False
    """Whether images are scaled to cover `size` and cropped, and not resized by the processor."""
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    in_engine: bool = False
    sample_rate: int | None = None
    max_length: int | None = None
    """In tokens, or in samples of a sound."""
    columns: tuple[str, ...] = ()
    max_samples: int = Preprocess.max_samples
    classes: tuple[str, ...] = ()
    """As the user listed them."""
    own_classes: tuple[str, ...] = ()
    """As the processor's repository lists them."""
    vocabulary: str | None = None
    """The hash of the tokens and their ids, but for those that were added to them."""

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.classes or self.own_classes

    def renumbered(self, other: "Preprocessing") -> str | None:
        """What has other numbers there, if anything does."""
        if self.vocabulary and other.vocabulary and self.vocabulary != other.vocabulary:
            return "another vocabulary"
        mine, theirs = self.class_names, other.class_names
        is_reordered = mine != theirs and sorted(mine) == sorted(theirs)
        return "its classes in another order" if is_reordered else None

    @property
    def settings(self) -> Preprocess:
        """Those that give the same again."""
        size = self.size if self.crops else ()
        return Preprocess(
            self.processor,
            size,
            self.mean,
            self.std,
            self.in_engine,
            self.columns,
            self.max_samples,
            self.classes,
        )


@dataclass(frozen=True)
class Processor:
    """A library's tokenizer or processor: its files, and what it was seen to give."""

    folder: Path = field(compare=False)
    sha256: str
    does: Preprocessing
    gives: tuple[Tensor, ...]
    """For one sample. An axis that varies has a name, and the size that it had."""
    limits: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The least and the largest size of such an axis, where there is one."""
    trusts_code: bool = False
    tokenizer: str = field(default="", compare=False, repr=False)
    """As the `tokenizers` library saves it."""

    @property
    def gives_grey(self) -> bool:
        """Whether its images have one channel."""
        return self.gives[0].shape[:-2] == (1, 1)


@dataclass(frozen=True)
class Model:
    """The original model: the reference for every check.

    `sha256` covers the graph and its external `weights`. `uri` finds it again, and names a hub
    model's commit. A graph that was exported, or given a step of preprocessing, `is_derived` from
    what `uri` names, and the run keeps it.
    """

    uri: str = field(compare=False)
    path: Path = field(compare=False)
    sha256: str
    weights: tuple[str, ...] = ()
    inputs: tuple[Tensor, ...] = ()
    outputs: tuple[Tensor, ...] = ()
    is_derived: bool = False
    preprocessing: Preprocessing | None = None
    processor: Processor | None = None

    @property
    def files(self) -> list[Path]:
        return [self.path, *(self.path.parent / name for name in self.weights)]

    @property
    def classes(self) -> tuple[str, ...]:
        """Their names, in order: as the user gave them, or else as the model's repository has them."""
        return self.preprocessing.class_names if self.preprocessing else ()

    @property
    def interface(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The names of the inputs and outputs: models that differ in them are not compared."""
        return tuple(t.name for t in self.inputs), tuple(t.name for t in self.outputs)


@dataclass(frozen=True)
class KeptNode:
    node: str
    reason: str
    precision: str = FP32


@dataclass(frozen=True)
class Conversion:
    """What share of the weights and of the arithmetic is in each precision, and what was kept."""

    weights: dict[str, float]
    arithmetic: dict[str, float]
    kept: tuple[KeptNode, ...]
    data: Literal["real", "random"]
    quantized: tuple[str, ...] = ()
    calibrated: bool = False
    """Whether some of the samples set its scales, and so can't validate it."""
    scales: tuple[str, ...] = ()
    """Of the random inputs on which its ranges were measured."""

    def reached(self, asked: str) -> str:
        """The asked precision if anything is in it; else the lowest that something is in."""
        present = self.arithmetic | self.weights
        return next((each for each in (asked, FP16) if each in present), FP32)


@dataclass(frozen=True)
class Optimization:
    """What was rewritten for speed, and how the new nodes answer to the original names."""

    rewrites: dict[str, int]
    """In how many places each one applied."""
    replaced: dict[str, str]
    """The original nodes that are gone, with their operators."""
    origins: dict[str, tuple[str, ...]]
    """For each new node, the original ones whose work it does."""
    tensors: dict[str, str]
    """For a new tensor that a product or convolution reads or gives, the original one with its values."""

    def originals(self, nodes: Iterable[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each for n in nodes for each in self.origins.get(n, (n,))))

    def renamed(self, conversion: Conversion) -> Conversion:
        """With the original nodes' names."""
        kept = {
            name: replace(each, node=name)
            for each in conversion.kept
            for name in self.originals([each.node])
        }
        quantized = self.originals(conversion.quantized)
        return replace(conversion, kept=tuple(kept.values()), quantized=quantized)


@dataclass(frozen=True)
class Network:
    """The graph to build, with its inputs and outputs as the backend has them."""

    path: Path
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: dict[str, int]
    sha256: str
    precision: str = FP32
    conversion: Conversion | None = None
    optimization: Optimization | None = None


@dataclass(frozen=True)
class Range:
    """One input's smallest, usual and largest shape; for a shape tensor, its values."""

    name: str
    min: Shape
    opt: Shape
    max: Shape
    is_shape_tensor: bool = False

    def holds(self, shape: Shape) -> bool:
        return len(shape) == len(self.min) and all(
            low <= size <= high for low, size, high in zip(self.min, shape, self.max, strict=True)
        )

    def __str__(self) -> str:
        return spell(self.min) + (f" to {spell(self.max)}" if self.min != self.max else "")


@dataclass(frozen=True)
class Profile:
    """A range for every input. Immutable all the way down, so threads can share it."""

    ranges: tuple[Range, ...]
    extra_memory_target: float = 1.0

    def __getitem__(self, name: str) -> Range:
        return {each.name: each for each in self.ranges}[name]

    def at(self, corner: str) -> dict[str, Shape]:
        return {each.name: getattr(each, corner) for each in self.ranges}

    def holds(self, shapes: Mapping[str, Shape]) -> bool:
        return all(each.holds(shapes[each.name]) for each in self.ranges)

    @property
    def is_one_shape(self) -> bool:
        return all(each.min == each.max for each in self.ranges)

    def __str__(self) -> str:
        return ", ".join(f"{each.name} {each}" for each in self.ranges)


@dataclass(frozen=True)
class Corner:
    profile: int
    name: str
    shapes: dict[str, Shape]

    def __str__(self) -> str:
        return f"{self.name} of profile {self.profile}"


@dataclass(frozen=True)
class Profiles:
    items: tuple[Profile, ...]

    def __iter__(self) -> Iterator[Profile]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Profile:
        return self.items[index]

    def holds(self, shapes: Mapping[str, Shape]) -> bool:
        return any(profile.holds(shapes) for profile in self.items)

    @property
    def listing(self) -> str:
        """A line for each, to end a message with."""
        return "".join(f"\n  profile {index}: {each}" for index, each in enumerate(self.items))

    def lacking(self, wanted: Iterable[Mapping[str, Shape]]) -> list[Profile]:
        """A one-shape profile for each of these shapes that has none yet."""
        present = [profile.at("opt") for profile in self.items if profile.is_one_shape]
        return [
            Profile(tuple(Range(name, shape, shape, shape) for name, shape in shapes.items()))
            for shapes in wanted
            if shapes not in present
        ]

    def first_holding(self, shapes: Mapping[str, Shape]) -> int:
        return next(index for index, profile in enumerate(self.items) if profile.holds(shapes))

    def corners(self, names: tuple[str, ...] = CORNERS) -> list[Corner]:
        """The distinct corners of each profile; one that equals opt goes by that name."""
        corners: list[Corner] = []
        for index, profile in enumerate(self.items):
            for name in names:
                if name == "opt" or "opt" not in names or profile.at(name) != profile.at("opt"):
                    corners.append(Corner(index, name, profile.at(name)))
        return corners


@dataclass(frozen=True)
class Length:
    """A dimension that can be padded with zeros, since `mask` hides them."""

    mask: str
    axes: dict[str, tuple[int, ...]]
    """Where it is, in each input and output that has it."""


def extent(shapes: Mapping[str, Shape], length: Length | None) -> tuple[int, int]:
    """The rows and the length of a call. Without a masked length, that is 1."""
    return next(iter(shapes.values()))[0], shapes[length.mask][1] if length else 1


def resized(
    shapes: Mapping[str, Shape], length: Length | None, rows: int, tokens: int
) -> dict[str, Shape]:
    axes = length.axes if length else {}
    return {
        name: tuple(
            tokens if axis in axes.get(name, ()) else size if axis else rows
            for axis, size in enumerate(shape)
        )
        for name, shape in shapes.items()
    }


@dataclass(frozen=True)
class Batching:
    """What tests on the original model have shown to change no answer."""

    rows: bool = False
    """Whether rows are independent along the first axis, so that calls can be merged."""
    length: Length | None = None
    sizes: tuple[dict[str, Shape], ...] = ()
    """The shapes that calls are padded up to."""
    obstacle: str | None = None
    """Why rows or a length that vary can't be padded."""

    def within(self, profiles: Profiles) -> "Batching":
        """A later stage may have narrowed the profiles."""
        return replace(self, sizes=tuple(filter(profiles.holds, self.sizes)))


@dataclass(frozen=True)
class Kernels:
    """The file of compiled kernels beside an engine: its hash, and the GPU that they are for."""

    sha256: str
    gpu: str


@dataclass(frozen=True)
class Library:
    """What built an engine, and so what can read it.

    It has its backend's name, but for TensorRT's two libraries, rtx and standard.
    """

    name: str
    version: str

    def __str__(self) -> str:
        titles = {"rtx": "TensorRT-RTX", "standard": "TensorRT", "onnxruntime": "ONNX Runtime"}
        return f"{titles.get(self.name, self.name)} {self.version}"


@dataclass(frozen=True)
class Part:
    """Nodes that run together in a partitioned engine. `refused` says why TensorRT lacks some."""

    backend: str
    nodes: tuple[str, ...]
    refused: dict[str, str]


@dataclass(frozen=True)
class Sealed:
    """How an engine is encrypted, and the hash of what it decrypts to."""

    method: str
    sha256: str


@dataclass(frozen=True)
class Plan:
    """A built engine in a temporary file. `weights` are files beside it that belong to it."""

    path: Path
    library: Library
    target_gpus: tuple[str, ...]
    profiles: Profiles
    settings: dict[str, object] = field(default_factory=dict)
    weights: tuple[str, ...] = ()
    partition: tuple[Part, ...] = ()


@dataclass(frozen=True)
class Origin:
    """Where a model or a set of samples was, and its hash."""

    uri: str
    sha256: str


@dataclass(frozen=True)
class Score:
    """A task's score over the labelled samples: the reference's, and the engine's if it is finite.

    `interval` holds the true drop with 95% confidence.
    """

    name: str
    reference: float
    value: float | None
    samples: int
    interval: tuple[float, float] | None
    max_drop: float | None = None
    sees: tuple[str, ...] = ()
    """The outputs that lower it when they are ruined."""

    @property
    def drop(self) -> float:
        return math.inf if self.value is None else round(self.reference - self.value, 12)

    @property
    def holds(self) -> bool:
        return self.max_drop is None or self.drop <= self.max_drop

    @property
    def is_undecided(self) -> bool:
        """Whether other samples like these could give the other verdict."""
        if self.max_drop is None or self.value is None:
            return False
        return self.interval is None or self.interval[0] <= self.max_drop < self.interval[1]

    def breach(self, reference: str) -> str:
        assert self.max_drop is not None
        if self.value is None:
            return f"{self.name} has no value, where {reference} has {self.reference:.6g}"
        return (
            f"{self.name} is {self.value:.6g} where {reference} has {self.reference:.6g}: a drop of"
            f" {apart_from(self.max_drop, self.drop, 3)}, over {self.max_drop:.15g}"
        )


@dataclass(frozen=True)
class Detector:
    """Which of a detector's candidates count: those whose best class in `scores` is this likely."""

    scores: str
    activation: Literal["softmax", "sigmoid", "none"]
    min_confidence: float


@dataclass(frozen=True)
class Check:
    """What an engine was held to, so that `verify` can hold it to the same."""

    tolerance: float
    data: Origin | None
    seed: int
    metric: str | None = None
    ran_on: str | None = None
    gpu: str | None = None
    error: float | None = None
    metric_decides: bool = False
    waived: tuple[str, ...] = ()
    tolerances: dict[str, float] = field(default_factory=dict)
    scores: tuple[Score, ...] = ()
    detector: Detector | None = None


@dataclass(frozen=True)
class Manifest:
    """What an engine is, readable without a GPU."""

    sha256: str
    bytes: int
    status: Status
    library: Library
    target_gpus: tuple[str, ...]
    precision: str
    model: Origin
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    profiles: tuple[Profile, ...]
    build: dict[str, object] = field(default_factory=dict)
    weights: dict[str, str] = field(default_factory=dict)
    conversion: Conversion | None = None
    data: Origin | None = None
    check: Check | None = None
    partition: tuple[Part, ...] = ()
    sealed: Sealed | None = None
    batching: Batching | None = None
    kernels: Kernels | None = None
    optimization: Optimization | None = None
    preprocessing: Preprocessing | None = None
    format: int = 1

    def obstacle_to_shipping(self) -> str | None:
        """Why this engine may be neither registered nor exported."""
        if self.status != "verified":
            return (
                f"it is {self.status}. Verify it first, on a GPU and with `data`:  pipeline=verify"
            )
        if self.precision != FP32 and not (self.check and self.check.data):
            return (
                f"it is {self.precision}, and was verified on random samples only.\n"
                "  Verify it on real ones first:  pipeline=verify data=samples.npz"
            )
        return None

    @property
    def is_calibrated(self) -> bool:
        return bool(self.conversion and self.conversion.calibrated)

    @property
    def is_plain(self) -> bool:
        """Whether the file is one that its library reads without trtflow."""
        return not (self.partition or self.sealed)

    @property
    def backend(self) -> str:
        return "tensorrt" if self.library.name in ("rtx", "standard") else self.library.name


@dataclass(frozen=True)
class Engine:
    """The saved engine and its manifest."""

    path: Path
    manifest: Manifest

    @property
    def sha256(self) -> str:
        return self.manifest.sha256

    @property
    def bytes(self) -> int:
        return self.manifest.bytes

    @property
    def profiles(self) -> Profiles:
        return Profiles(self.manifest.profiles)

    def judged(self, validation: "Validation | None") -> "Engine":
        """With the verdict in its manifest."""
        if (v := validation) is None:
            return self
        status: Status = "verified" if v.verifies(self) else "unverified"
        check = Check(
            v.tolerance,
            v.samples,
            v.seed,
            v.metric,
            v.ran_on,
            v.gpu,
            v.error,
            v.metric_decides,
            v.waived,
            v.tolerances,
            v.scores,
            v.detector,
        )
        return Engine(self.path, replace(self.manifest, status=status, check=check))


@dataclass(frozen=True)
class OutputError:
    """One output's worst figures over all samples. `error` is what the tolerance applies to."""

    name: str
    error: float
    relative_l2: float
    max_abs: float
    cosine: float
    worst_sample: str
    problem: str | None = None
    basis: str | None = None
    """Which measure gave the error, if not the plain one."""
    by_metric: bool = False
    """Whether the metric, and not the tolerance, bounds it on the real samples."""

    def fails(self, tolerance: float) -> bool:
        return bool(self.problem) or (self.error > tolerance and not self.by_metric)


@dataclass(frozen=True)
class CaseRecord:
    """The calls at one set of shapes in one profile."""

    profile: int
    corner: str | None
    shapes: dict[str, Shape]
    generated: bool
    calls: int


@dataclass(frozen=True)
class Validation:
    ran_on: str
    data: Literal["real", "random"]
    passed: bool
    error: float
    tolerance: float
    engine_sha256: str
    outputs: tuple[OutputError, ...] = ()
    cases: tuple[CaseRecord, ...] = ()
    unchecked: tuple[str, ...] = ()
    reference: str = "onnxruntime"
    metric: str | None = None
    metric_value: float | None = None
    gpu: str | None = None
    samples: Origin | None = None
    seed: int = 0
    held_back: int = 0
    """Kernels of the plan that race in any loader but trtflow's."""
    unexercised: dict[str, str] = field(default_factory=dict)
    """By the name of an output or an If node: what no sample reached."""
    metric_decides: bool = False
    waived: tuple[str, ...] = ()
    tolerances: dict[str, float] = field(default_factory=dict)
    """Of the outputs that have their own."""
    scores: tuple[Score, ...] = ()
    detector: Detector | None = None

    def tolerance_of(self, output: str) -> float:
        return self.tolerances.get(output, self.tolerance)

    def on_one_scale(self, output: OutputError) -> float:
        """Its error, scaled as if its tolerance were the common one."""
        own = self.tolerances.get(output.name)
        return output.error * self.tolerance / own if own else output.error

    def verifies(self, engine: Engine) -> bool:
        """Whether this very engine ran as any loader would run it, and matched everywhere."""
        ran = self.engine_sha256 == engine.sha256 and self.ran_on == engine.manifest.backend
        return ran and self.passed and not (self.unchecked or self.unexercised or self.held_back)


@dataclass(frozen=True)
class Timing:
    """Milliseconds. `ci_low` and `ci_high` bound the median with 95% confidence."""

    median: float
    mean: float
    min: float
    max: float
    p90: float
    p95: float
    p99: float
    ci_low: float
    ci_high: float
    variation: float
    runs: int


@dataclass(frozen=True)
class Layer:
    name: str
    nodes: tuple[str, ...]
    ms: float


@dataclass(frozen=True)
class Point:
    """The benchmark at one set of shapes. What a backend does not have is None."""

    profile: int
    corner: str
    shapes: dict[str, Shape]
    batch: int
    latency_ms: Timing
    throughput: float
    gpu_ms: Timing | None = None
    copy_in_ms: Timing | None = None
    copy_out_ms: Timing | None = None
    cuda_graph: bool = False
    device_memory_bytes: int | None = None
    noisy: bool = False
    layers: tuple[Layer, ...] | None = None

    @property
    def time(self) -> Timing:
        """The GPU's where there is one, else the latency."""
        return self.gpu_ms or self.latency_ms


@dataclass(frozen=True)
class Load:
    """Threads that each make one call after another. `throughput` is in samples a second."""

    callers: int
    shapes: dict[str, Shape]
    throughput: float
    latency_ms: Timing


@dataclass(frozen=True)
class Benchmark:
    device: str
    points: tuple[Point, ...]
    loads: tuple[Load, ...] = ()

    @property
    def main(self) -> Point:
        """The point that stands for the engine: opt of its first profile."""
        return next((point for point in self.points if point.corner == "opt"), self.points[0])


@dataclass(frozen=True)
class MovedSample:
    sample: str
    output: str
    difference: float


@dataclass(frozen=True)
class TimePair:
    shapes: dict[str, Shape]
    ms: float
    baseline_ms: float


@dataclass(frozen=True)
class Difference:
    """An engine beside a baseline, which is the reference of `outputs` and `scores`."""

    outputs: tuple[OutputError, ...]
    samples: int
    moved: tuple[MovedSample, ...]
    scores: tuple[Score, ...]
    times: tuple[TimePair, ...]

    @property
    def error(self) -> float:
        return max(output.error for output in self.outputs)


@dataclass(frozen=True)
class NodeError:
    """The relative error of a node's result, and how much of that its inputs did not have."""

    node: str
    operator: str
    error: float
    added: float
    cause: Cause


@dataclass(frozen=True)
class ModuleTime:
    module: str
    ms: float
    layers: int
    precisions: tuple[str, ...]
    least_ms: float | None = None
    """At the GPU's limit, for products or for memory."""

    @property
    def of_limit(self) -> str:
        return f"{self.least_ms / self.ms:.0%}" if self.least_ms and self.ms else ""


@dataclass(frozen=True)
class Explanation:
    """`cause` is None for a run that passed. `override` was tried, and passes."""

    cause: Cause | None
    suspects: tuple[NodeError, ...]
    nodes: tuple[NodeError, ...]
    override: tuple[str, ...] = ()
    bug_report: str | None = None
    """A command that shows the library's fault on the smallest graph that has it."""
    modules: tuple[ModuleTime, ...] = ()


@dataclass(frozen=True)
class Recipe:
    """The config that builds this run's engine directly, where its own config does not."""

    config: dict[str, Any]


@dataclass(frozen=True)
class Description:
    """What a stage has to tell: rows of text for the terminal and for result.json."""

    facts: dict[str, str]
    inputs: tuple[Tensor, ...] = ()
    outputs: tuple[Tensor, ...] = ()
