"""A PyTorch model as a run sees it: something that can be exported, and asked for its answers."""

import importlib.util
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from trtflow.artifacts import Context, Medium, Processor, Tensor
from trtflow.config.settings import PyTorch, Sourcing
from trtflow.flow.digest import digest
from trtflow.flow.typed import FUNCTION
from trtflow.graph.cached import versions
from trtflow.sources import hub, repositories
from trtflow.sources.preprocessing import find_processor
from trtflow.system import extras
from trtflow.system.errors import TrtflowError

if TYPE_CHECKING:
    from trtflow.sources.pytorch.program import Program

Kind = Literal["pretrained", "saved", "function", "module"]
IN_MEMORY = "python:"
modules: dict[str, "Program"] = {}
"""By URI, those that `trtflow.compile` is working on."""


@dataclass(frozen=True)
class Request:
    """All that a worker needs to load the model."""

    kind: Kind
    place: str
    options: PyTorch = field(default_factory=PyTorch)
    inputs: tuple[Tensor, ...] = ()


@dataclass(frozen=True)
class Export:
    path: Path
    fixed: dict[str, int]
    """The dimensions that the model's code allows one size for."""
    assumed: tuple[str, ...]
    """What tracing took for granted about the others, as in `batch <= 4`."""
    note: str | None = None
    limits: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The least and the largest size that a saved program takes."""

    def within_limits(self, dim: str, bounds: tuple[int, int, int]) -> tuple[int, int, int]:
        least, most = self.limits.get(dim, (bounds[0], bounds[2]))
        low, usual, high = (min(max(size, least), most) for size in bounds)
        return low, usual, high


@dataclass(frozen=True)
class Source:
    uri: str
    request: Request
    sha256: str
    """Of all that decides the model's answers."""
    processor: Processor | None = None

    def export(self, context: Context) -> Export:
        def run(folder: Path) -> Export:
            context.progress("exporting")
            made: Export = ask(self.request, context, "export", folder)
            return made

        key = (self.sha256, versions(extras.LIBRARIES), versions())
        return context.once(("export", self.sha256), lambda: context.cached(key, run))

    def usual_range(self, dim: str) -> tuple[int, int, int] | None:
        """For `trtflow.compile`, the batch is built around its example's."""
        if self.request.kind != "module" or dim != "batch":
            return None
        program = modules[self.request.place]
        name = next(name for name, dims in program.dims.items() if dim in dims)
        rows = program.examples[name].shape[program.dims[name].index(dim)]
        return 1, rows, max(rows, 32)


def ask(request: Request, context: Context, method: str, *arguments: object) -> Any:
    """Call a method of the model's `Program`."""
    if request.kind == "module":
        return getattr(modules[request.place], method)(*arguments)
    extras.require("torch", "a PyTorch model")
    return context.extras.call("sources.pytorch.loading.serve", request, method, *arguments)


def kind_of(uri: str) -> Kind | None:
    """None for an ONNX model, and for what does not exist."""
    if uri.startswith(IN_MEMORY):
        return "module"
    if uri.startswith("hf://"):
        return "pretrained" if hub.is_repository(uri) else None
    path = Path(uri).expanduser()
    if path.is_dir():
        marks = (path / "config.json", path / repositories.ADAPTER)
        return "pretrained" if any(map(Path.exists, marks)) else None
    if path.exists():
        return "saved" if path.suffix.lower() == ".pt2" else None
    return "function" if FUNCTION.fullmatch(uri) and _is_importable(uri) else None


def _is_importable(target: str) -> bool:
    """Beside a net.py, a missing net.onnx is still a missing file."""
    first, *_, last = target.replace(":", ".").split(".")
    is_local = Path(f"{first}.py").is_file() or Path(first).is_dir()
    is_known = is_local or first in sys.modules or importlib.util.find_spec(first) is not None
    return is_known and last.lower() not in ("onnx", "pt2", "pt", "pth", "py")


def source_of(uri: str, sourcing: Sourcing, context: Context) -> Source | None:
    kind = kind_of(uri)
    return (
        context.once(("pytorch", uri), lambda: _find(kind, uri, sourcing, context))
        if kind
        else None
    )


def _find(kind: Kind, uri: str, sourcing: Sourcing, context: Context) -> Source:
    if kind == "pretrained":
        return _pretrained(uri, sourcing, context)
    if kind == "saved":
        path = Path(uri).expanduser().absolute()
        context.watch([path])
        return Source(str(path), Request(kind, str(path)), digest(path))
    if kind == "module" and uri not in modules:
        raise TrtflowError(
            f"{uri} was a module in another process. Unless its run is encrypted, that keeps it:"
            "  model=FOLDER/source/model.onnx"
        )
    # What code builds can be known only by running it.
    context.progress("tracing")
    request = Request(kind, uri)
    return Source(uri, request, ask(request, context, "fingerprint"))


def _pretrained(uri: str, sourcing: Sourcing, context: Context) -> Source:
    extras.require("torch", "a PyTorch model")
    extras.require("transformers", "a model of the hub's")
    options, asked = sourcing.pytorch, sourcing.sampling.preprocess
    repository = repositories.with_weights(uri, options, context)
    medium = _tower_asked_for(repository.folder, sourcing, context)
    processor = find_processor(asked.from_ or repository.uri, medium, options, context)
    inputs = processor.gives if processor else ()
    if asked.size:
        shape = (1, 1 if processor and processor.gives_grey else 3, *(asked.size * 2)[:2])
        inputs = (Tensor(0, "pixel_values", "float32", shape, ("batch", None, None, None)),)
    request = Request("pretrained", str(repository.folder), options, inputs)
    return Source(repository.uri, request, digest((repository, options, inputs)), processor)


def _tower_asked_for(folder: Path, sourcing: Sourcing, context: Context) -> Medium | None:
    """The processor of a model such as CLIP is that for images, unless texts are meant."""
    from trtflow.samples.data import medium_of
    from trtflow.samples.files.processors import settings_in

    if not {"text_config", "vision_config"} <= settings_in(folder, "config.json").keys():
        return None
    is_named = "Text" in (sourcing.pytorch.model_class or "")
    return "text" if is_named or medium_of(sourcing.sampling, context) == "text" else None
