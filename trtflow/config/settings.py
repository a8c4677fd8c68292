"""The settings that are not one stage's own. Each is declared here once, with its help."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasGenerator, ConfigDict, Field

from trtflow.config.precisions import FP32, PRECISIONS, PrecisionName
from trtflow.flow.cache import LOOSE
from trtflow.flow.digest import A_PLACE
from trtflow.flow.typed import AnyCase

ShapeText = str | list[str] | None


@dataclass(frozen=True)
class Shapes:
    min: Annotated[ShapeText, "Smallest shape per input, such as x:1x3x224x224,mask:1x8."] = None
    opt: Annotated[ShapeText, "The shape to optimize for. Alone, it fixes the shape."] = None
    max: Annotated[ShapeText, "Largest shape. For a shape tensor, these are its values."] = None


@dataclass(frozen=True)
class ProfileSettings:
    dims: Annotated[dict[str, Any], "Sizes by dimension name."] = field(default_factory=dict)
    shapes: Shapes = Shapes()
    extra_memory_target: Annotated[
        float, Field(ge=0, le=1), "Share, 0 to 1, of the extra weight memory that it may use."
    ] = 1.0


@dataclass(frozen=True)
class TensorRT:
    library: Annotated[
        Literal["rtx", "standard"] | None,
        AnyCase,
        "rtx or standard; by default standard where it is installed.",
    ] = None
    plugins: Annotated[tuple[Path, ...], "Shared libraries with TensorRT plugins."] = ()
    compile_timeout: Annotated[
        float | None,
        Field(gt=0),
        "RTX: seconds for the kernels of a model with a loop to compile; 30, and 1 for every 4 nodes.",
    ] = None


@dataclass(frozen=True)
class Partition:
    enabled: Annotated[bool, "Run the nodes that TensorRT refuses on ONNX Runtime."] = False
    max_iterations: Annotated[
        int, Field(ge=1), "Rounds of cutting, after which a part that fails goes to ONNX Runtime."
    ] = 1000
    min_subgraph_size: Annotated[
        int, Field(ge=1), "A part with fewer nodes goes to ONNX Runtime."
    ] = 1
    dump_subgraphs: Annotated[bool, "Save TensorRT's parts as ONNX, under subgraphs/."] = False


@dataclass(frozen=True)
class Preprocess:
    __pydantic_config__ = ConfigDict(
        alias_generator=AliasGenerator(serialization_alias=lambda name: name.removesuffix("_"))
    )

    from_: Annotated[
        str | None,
        Field(min_length=1),
        "hf://OWNER/REPO or a folder with the tokenizer or processor; by default the model's own.",
    ] = None
    size: Annotated[
        tuple[Annotated[int, Field(ge=1)], ...],
        Field(max_length=2),
        "224, or [height,width]: scale each image to cover that, and crop its centre.",
    ] = ()
    mean: Annotated[
        tuple[Annotated[float, Field(allow_inf_nan=False)], ...],
        "Subtracted from pixels of 0 to 1: one value, or one a channel.",
    ] = ()
    std: Annotated[
        tuple[Annotated[float, Field(gt=0, allow_inf_nan=False)], ...],
        "What they are then divided by.",
    ] = ()
    in_engine: Annotated[
        bool, "The engine takes uint8 images, height x width x channel, and normalizes them."
    ] = False
    columns: Annotated[
        tuple[str, ...],
        Field(max_length=2),
        "The column with the texts or the files' names, or the two of a pair.",
    ] = ()
    max_samples: Annotated[
        int, Field(ge=1), "More images, sounds or texts than this are sampled evenly, by `seed`."
    ] = 512
    classes: Annotated[
        tuple[str, ...],
        "The names that the files' labels use, in the order of the model's classes.",
    ] = ()


@dataclass(frozen=True)
class PyTorch:
    model_class: Annotated[
        str | None, "The transformers class to load, such as AutoModel; else the config's own."
    ] = None
    allow_pickle: Annotated[bool, "Load weights that are pickles, such as pytorch_model.bin."] = (
        False
    )
    trust_remote_code: Annotated[bool, "Run the code that comes with a repository."] = False


@dataclass(frozen=True)
class Encryption:
    key_file: Annotated[
        Path | None, "Encrypt with this key; else TRTFLOW_ENCRYPTION_KEY, if set."
    ] = None
    library: Annotated[Path | None, "Or with this library's `encrypt` and `decrypt`."] = None


@dataclass(frozen=True)
class CacheSettings:
    enabled: Annotated[bool, "Reuse conversions, builds and passed validations."] = True
    dir: Annotated[Path | None, "Where the cache is; by default cache/ under output_dir."] = field(
        default=None, metadata=A_PLACE
    )
    max_gb: Annotated[float, Field(ge=0), "Size above which the least used entries go."] = 20


@dataclass(frozen=True)
class Tracking:
    enabled: Annotated[bool, "Record the run in MLflow."] = True
    uri: Annotated[
        str | None, "Tracking URI; else MLFLOW_TRACKING_URI, else SQLite under output_dir."
    ] = None
    experiment: Annotated[str | None, "Experiment; else MLFLOW_EXPERIMENT_NAME, else trtflow."] = (
        None
    )
    log_engines: Annotated[
        Literal["all", "best", "none"], AnyCase, "Engines to upload: all, best or none."
    ] = "all"
    log_data: Annotated[bool, "Upload the samples of `data` too."] = False


@dataclass(frozen=True)
class Machine:
    """What it takes to build or run an engine here."""

    device: int
    kernel_cache: Path | Literal[False]
    tensorrt: TensorRT
    encryption: Encryption


@dataclass(frozen=True)
class Sampling:
    data: str | None
    seed: int
    preprocess: Preprocess = Preprocess()


@dataclass(frozen=True)
class Store:
    """Where to look for MLflow's runs and models."""

    uri: str | None = None
    output_dir: Path = Path("outputs")
    experiment: str | None = None


@dataclass(frozen=True)
class Sourcing:
    """What it takes to turn the name of a model into a graph."""

    store: Store
    pytorch: PyTorch
    sampling: Sampling


@dataclass(frozen=True)
class Settings:
    """A run's settings. A stage gets them by annotating a parameter with this class."""

    pipeline: Annotated[str, "A built-in name, NAME for pipelines/NAME.yaml, or a path."] = (
        "default"
    )
    config: Annotated[str | None, "A YAML of these same keys; the command line beats it."] = None
    model: Annotated[
        str | None,
        Field(min_length=1),
        "An ONNX file, hf://OWNER/REPO, a model's folder, a .pt2, module.function or an MLflow URI.",
    ] = None
    engine: Annotated[str | None, "An engine's path, run folder or MLflow URI."] = None
    run: Annotated[str | None, "A run's or a sweep's folder, or its MLflow id."] = None
    dims: Annotated[
        dict[str, Any], "+dims.NAME=8 or [min,opt,max]: a dimension, in every input that has it."
    ] = field(default_factory=dict)
    shapes: Shapes = Shapes()
    profiles: Annotated[
        tuple[ProfileSettings, ...],
        "Several profiles: a list of {dims, shapes, extra_memory_target}.",
    ] = ()
    data: Annotated[
        str | None,
        Field(min_length=1),
        "Real samples: a folder of images or sounds, texts, arrays or module.function. Else random ones.",
    ] = None
    preprocess: Preprocess = Preprocess()
    pytorch: PyTorch = PyTorch()
    precision: Annotated[PrecisionName, f"One of {', '.join(PRECISIONS)}."] = FP32
    backend: Annotated[str, AnyCase, "tensorrt, onnxruntime on the CPU, or a package's own."] = (
        "tensorrt"
    )
    tensorrt: TensorRT = TensorRT()
    partition: Partition = Partition()
    encryption: Encryption = Encryption()
    ort: Annotated[
        dict[str, Any], "+ort.NAME=VALUE: an option of ONNX Runtime's TensorRT provider."
    ] = field(default_factory=dict)
    ort_file: Annotated[str | None, "A JSON file of such options."] = None
    device: Annotated[
        int, Field(ge=0), "Which GPU. A sweep spreads over all unless this is given."
    ] = 0
    require_gpu: Annotated[bool, "Fail when there is no GPU."] = False
    cache: CacheSettings = CacheSettings()
    tracking: Tracking = Tracking()
    register: Annotated[
        str | None,
        Field(pattern=r"^[^/:@]+(@[\w-]+)?$"),
        "NAME or NAME@ALIAS: put the verified engine in MLflow's registry.",
    ] = None
    baseline: Annotated[str | None, "For the gate: a run's folder, id or models:/NAME@ALIAS."] = (
        None
    )
    objective: Annotated[
        Literal["latency", "throughput"], AnyCase, "What ranks variants: latency or throughput."
    ] = "latency"
    jobs: Annotated[
        int | None, Field(ge=1), "Variants at once; by default, by cores and memory."
    ] = None
    resume: Annotated[str | None, "A sweep's folder, and nothing else: run what it lacks."] = None
    shared_disk: Annotated[bool, "Every node of the cluster mounts this machine's output_dir."] = (
        False
    )
    output_dir: Annotated[Path, "Where runs, the cache and the MLflow store go."] = field(
        default=Path("outputs"), metadata=A_PLACE
    )
    seed: Annotated[
        int, Field(ge=0), "Seed of the random samples, and of the choice from a large set."
    ] = 0

    @property
    def machine(self) -> Machine:
        kernel_cache: Path | Literal[False] = (
            self.cache_dir / LOOSE if self.cache.enabled else False
        )
        return Machine(self.device, kernel_cache, self.tensorrt, self.encryption)

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.data, self.seed, self.preprocess)

    @property
    def sourcing(self) -> Sourcing:
        return Sourcing(self.store, self.pytorch, self.sampling)

    @property
    def store(self) -> Store:
        return Store(self.tracking.uri, self.output_dir, self.tracking.experiment)

    @property
    def cache_dir(self) -> Path:
        return (self.cache.dir or self.output_dir / "cache").absolute()
