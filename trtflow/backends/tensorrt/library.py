"""TensorRT-RTX, TensorRT 10 and TensorRT 11: everything in which they differ."""

import ctypes
import functools
import importlib
import importlib.util
import re
import struct
import threading
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtflow.artifacts import Library
from trtflow.backends.options import BuildOptions
from trtflow.backends.tensorrt import packages
from trtflow.backends.tensorrt.packages import install_hint, numbers
from trtflow.flow.digest import installed, installed_now
from trtflow.system import hashing
from trtflow.system.errors import OutOfResources, TrtflowError, lacks_memory, unknown
from trtflow.system.gpu import OUT_OF_MEMORY

_MODULES = {"rtx": ("tensorrt_rtx",), "standard": ("tensorrt", "tensorrt_lean")}
_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "FP8": "float8_e4m3fn",
    "FP4": "float4_e2m1fn",
    "E8M0": "float8_e8m0fnu",
}


def module_name(name: str, *, to_build: bool = False) -> str | None:
    modules = _MODULES[name][:1] if to_build else _MODULES[name]
    return next((module for module in modules if importlib.util.find_spec(module)), None)


def find(name: str | None, *, to_build: bool = False, wanted: str | None = None) -> Library:
    """The installed library of that name, without importing it; by default the standard one."""
    if (
        name is None
        and packages.version_of("tensorrt")
        and not module_name("standard", to_build=True)
    ):
        raise TrtflowError(
            "the package `tensorrt` is installed, but without the library that it should bring.\n"
            f"  {install_hint('standard')}\n"
            "  Or build with TensorRT-RTX:  tensorrt.library=rtx"
        )
    name = name or ("standard" if module_name("standard", to_build=to_build) else "rtx")
    module = module_name(name, to_build=to_build)
    if module is None:
        raise TrtflowError(
            f"{str(Library(name, '')).strip()} is not installed.\n  {install_hint(name, wanted)}"
        )
    found = Library(
        name, packages.version_of(module) or importlib.import_module(module).__version__
    )
    packages.require_driver(found)
    return found


def fingerprint() -> object:
    """For cache keys: TensorRT's packages as this process began, and as a new worker finds them."""
    return [
        {name: version for name, version in found.items() if name.startswith("tensorrt")}
        for found in (installed(), installed_now())
    ]


def reads(found: Library, built: Library, forward: bool = False) -> bool:
    """A plan is tied to its library's major, minor and patch version, unless built to go forward."""
    mine, its = (numbers(each.version)[:3] for each in (found, built))
    return mine == its or (forward and mine > its and mine[0] - its[0] <= 1)


def refused_by_builder(library: Library) -> dict[str, str]:
    """Operators that parse and then fail to build, so that they are named with the others."""
    return (
        {"NonMaxSuppression": "the builder has no kernel for it"} if library.name == "rtx" else {}
    )


def is_shipped_plugin(operator: str) -> bool:
    """Whether it is in standard TensorRT's own plugin library."""
    return bool(re.fullmatch(rf"\w+_TRT|Custom\w+PluginDynamic|{_OTHER_PLUGINS}", operator))


_OTHER_PLUGINS = (
    "CoordConvAC|(CropAndResize|Proposal)(Dynamic)?|ModulatedDeformConv2d|"
    "(DecodeBbox3D|GroupNormalization|PillarScatter|VoxelGenerator)Plugin"
)


def lacking(library: Library, precision: str) -> dict[str, str]:
    if library.name == "rtx" and precision == "int8":
        return dict.fromkeys(("Conv", "ConvTranspose"), f"{library} builds no int8 convolution")
    if precision == "bf16":  # seen with RTX 1.6, and reported of standard TensorRT up to 11.0
        return {"ConvTranspose": f"{library} has no bf16 kernel for it"}
    return {}


def rewrites(library: Library, precision: str) -> tuple[str, ...]:
    """Those that gained on an H100. Standard TensorRT has not been measured."""
    return tuple(_RTX_REWRITES.get(precision, "").split()) if library.name == "rtx" else ()


_IN_ANY_PRECISION = (
    "layer_norm unread_rows attention heads qkv_bias token_order patches stem shortcut"
)
_RTX_REWRITES = {
    "fp32": f"{_IN_ANY_PRECISION} groups",
    "fp16": f"{_IN_ANY_PRECISION} gelu gelu_product norm_rows position_bias rotary groups channels"
    " key_mask squeeze",
    "bf16": f"{_IN_ANY_PRECISION} gelu gelu_product norm_rows",
}


def slow_precisions(library: Library, capability: str) -> tuple[str, ...]:
    """RTX 1.6 has no fast quantized kernels for the H100's family."""
    return ("int8", "fp8") if library.name == "rtx" and capability == "sm90" else ()


def variations(library: Library) -> list[dict[str, Any]]:
    """On RTX 1.6 neither of these changes an engine's speed."""
    return [] if library.name == "rtx" else [{"optimization_level": 5}, {"max_aux_streams": 4}]


def needs_gpu(library: Library, options: BuildOptions) -> bool:
    return library.name == "standard" or "current" in options.target_gpus


def check_options(library: Library, options: BuildOptions) -> None:
    """Refuse by name what this library would refuse late, or accept and ignore."""
    given = options.given()
    version = numbers(library.version)[:2]
    lacks = [] if options.target_gpus == ("current",) else ["target_gpus"]
    if library.name == "rtx":
        lacks = [
            "optimization_level",
            "timing_cache",
            "version_compatible",
            "hardware_compatibility",
            "dla_core",
        ]
    elif (11, 0) <= version < (11, 4):
        lacks.append("dla_core")
    elif version < (10, 9) and options.hardware_compatibility == "same_compute_capability":
        lacks.append("hardware_compatibility")
    for name in given.keys() & lacks:
        raise TrtflowError(
            f"{library} can't honour build.{name}. Drop it, or use a TensorRT that has it."
        )
    if "gpu_fallback" in given and "dla_core" not in given:
        raise TrtflowError("build.gpu_fallback is for DLA, and needs build.dla_core.")


@dataclass(frozen=True)
class Header:
    library: Library | None
    size: int | None
    weights_start: int | None = None
    """The weights are the plan's last section."""


def read_header(plan: bytes | memoryview) -> Header:
    """What the first bytes of a plan say. Only RTX 1.x's layout is known."""
    if bytes(plan[:4]) == b"vtrt" and len(plan) >= 28:
        size, *version = struct.unpack_from("<Q4B", plan, 16)
        return Header(Library("rtx", ".".join(map(str, version))), size, _weights_start(plan))
    if bytes(plan[:4]) in (b"ftrt", b"ptrt"):
        return Header(Library("standard", ""), None)
    return Header(None, None)


def _weights_start(plan: bytes | memoryview) -> int | None:
    """From a table with each section's name, start and size."""
    if bytes(plan[88:96]) != b"THGW\0\0\0\0" or len(plan) < 112:
        return None
    start, size = struct.unpack_from("<2Q", plan, 96)
    return int(start) if 0 <= len(plan) - start - size < 8 else None


class Api:
    """One imported library, with the single logger that it allows a process."""

    def __init__(self, name: str) -> None:
        module = module_name(name)
        try:
            self.trt: Any = importlib.import_module(str(module))
        except (ImportError, OSError) as error:
            raise TrtflowError(f"{module} does not load: {error}\n  {install_hint(name)}") from None
        self.library = Library(name, self.trt.__version__)
        self.is_rtx = name == "rtx"
        self._plugins: dict[Path, tuple[ctypes.CDLL, str]] = {}
        self.listener: Callable[[str, str], None] | None = None
        self._errors: deque[tuple[int, str]] = deque(maxlen=64)
        api, trt = self, self.trt

        class Logger(trt.ILogger):  # type: ignore[name-defined]
            def log(self, severity: Any, message: str) -> None:
                if api.listener:
                    api.listener(severity.name, message)
                # Without a driver, RTX logs a CUDA error behind every other one.
                if "ERROR" in severity.name and "catchCudaError" not in message:
                    api._errors.append((threading.get_ident(), message))

        self.logger = Logger()
        if not self.is_rtx and hasattr(trt, "init_libnvinfer_plugins"):
            trt.init_libnvinfer_plugins(self.logger, "")

    def errors(self) -> str:
        """What TensorRT has logged as errors in this thread since the last call."""
        mine = [entry for entry in list(self._errors) if entry[0] == threading.get_ident()]
        for entry in mine:
            self._errors.remove(entry)
        return "; ".join(dict.fromkeys(tidy(text) for _, text in mine[-3:])) or "no reason given"

    def failure(self, what: str, kind: type[TrtflowError] = TrtflowError) -> TrtflowError:
        """For a call that TensorRT refused, with its reason."""
        reason = self.errors()
        if lacks_memory(reason):
            return OutOfResources(f"{what}: {OUT_OF_MEMORY}")
        return kind(f"{what}: {reason}")

    def dtype(self, dtype: Any) -> str:
        return _DTYPES.get(dtype.name, str(dtype.name).lower())

    def load_plugins(self, paths: Sequence[Path]) -> None:
        """A library registers its plugins as it loads, or offers them through `getCreators`."""
        for path in dict.fromkeys(path.expanduser().absolute() for path in paths):
            if path not in self._plugins:
                try:
                    loaded = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
                except OSError as error:
                    raise TrtflowError(f"cannot load the plugin library: {error}") from None
                self._plugins[path] = loaded, hashing.sha256(path)
                if hasattr(loaded, "getCreators"):
                    self.trt.get_plugin_registry().load_library(str(path))
            elif self._plugins[path][1] != hashing.sha256(path):
                raise TrtflowError(f"{path} has changed since this process loaded it. Start anew.")

    def pack_plugins(self, builder: Any, parser: Any, config: Any) -> list[Path]:
        """A later version lacks this one's plugins, so a plan for it carries them, as in trtexec.

        Only libraries that offer `getCreators` can be carried. Returns those among the user's.
        """
        used = list(parser.get_used_vc_plugin_libraries())
        for path in used:
            builder.get_plugin_registry().load_library(path)
        own = [
            path for path, (loaded, _) in self._plugins.items() if hasattr(loaded, "getCreators")
        ]
        if paths := list(dict.fromkeys([*used, *map(str, own)])):
            config.plugins_to_serialize = paths
        return own

    def let_memory_shrink(self, config: Any) -> None:
        """Else a context needs the memory of its largest shape at any shape. RTX does this unasked."""
        features = self.trt.PreviewFeature
        if not self.is_rtx and hasattr(features, "RUNTIME_ACTIVATION_RESIZE_10_10"):
            config.set_preview_feature(features.RUNTIME_ACTIVATION_RESIZE_10_10, True)

    def create_network(self, builder: Any, *, for_dla: bool = False) -> Any:
        """Strongly typed, which 10 must be told; for DLA it is not, as in trtexec."""
        flag = getattr(self.trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        weak = flag is None or (for_dla and self._has_precision_flags)
        return builder.create_network(0 if weak else 1 << int(flag))  # type: ignore[arg-type]

    @property
    def _has_precision_flags(self) -> bool:
        return hasattr(self.trt.BuilderFlag, "FP16")

    def use_dla(self, builder: Any, config: Any, options: BuildOptions) -> None:
        if (options.dla_core or 0) >= builder.num_DLA_cores:
            raise TrtflowError(
                f"build.dla_core={options.dla_core}: this machine has {builder.num_DLA_cores}."
            )
        config.default_device_type, config.DLA_core = self.trt.DeviceType.DLA, options.dla_core
        flags = [] if options.gpu_fallback is False else ["GPU_FALLBACK"]
        if self._has_precision_flags:
            flags += ["FP16", "PREFER_PRECISION_CONSTRAINTS"]
        for flag in flags:
            config.set_flag(getattr(self.trt.BuilderFlag, flag))

    def set_targets(self, config: Any, options: BuildOptions) -> tuple[str, ...]:
        """Returns the GPUs that the engine will be for; "current" is the one in use."""
        targets, level = options.target_gpus, options.hardware_compatibility
        if level:
            config.hardware_compatibility_level = getattr(
                self.trt.HardwareCompatibilityLevel, level.upper()
            )
        if not self.is_rtx:
            return ("sm80+" if level == "ampere_plus" else "current",)
        known = {name.lower(): v for name, v in self.trt.ComputeCapability.__members__.items()}
        del known["none"]
        if not targets:
            return ("any",)
        config.num_compute_capabilities = len(targets)
        for index, target in enumerate(targets):
            if target not in known:
                raise TrtflowError(f"build.target_gpus: {unknown('GPU', target, known)}")
            if not config.set_compute_capability(known[target], index):
                raise TrtflowError(f"build.target_gpus: {target} is refused: {self.errors()}")
        return targets

    def engine_lock(self) -> AbstractContextManager[Any]:
        """To hold while a context of one engine changes shape or runs; launching a graph needs none.

        RTX 1.6 crashes if two contexts run at once, even at shapes that it has compiled.
        """
        return threading.RLock() if self.is_rtx else nullcontext()

    def kernel_cache(self, engine: Any) -> Any:
        """RTX compiles kernels as it loads; the others have done so in the build."""
        return engine.create_runtime_config().create_runtime_cache() if self.is_rtx else None

    def create_context(
        self, engine: Any, strategy: str, kernels: Any, specialize: bool
    ) -> tuple[Any, Any]:
        """An execution context, and what must live as long as it does."""
        allocation = getattr(self.trt.ExecutionContextAllocationStrategy, strategy.upper())
        if not self.is_rtx:
            return engine.create_execution_context(allocation), None
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(allocation)
        config.set_runtime_cache(kernels)
        # Never LAZY: that swaps kernels behind a captured graph's back, at a time of its own.
        when = self.trt.DynamicShapesKernelSpecializationStrategy
        config.dynamic_shapes_kernel_specialization_strategy = (
            when.EAGER if specialize else when.NONE
        )
        return engine.create_execution_context(config), config

    def can_capture(self, context: Any, stream: int) -> bool:
        return bool(context.is_stream_capturable(stream)) if self.is_rtx else True


load = functools.cache(Api)


def input_name(name: str, outputs: Collection[str]) -> str:
    """The model's name for a plan's input. The parser calls one that is also an output `__NAME`."""
    return name[2:] if name.startswith("__") and name[2:] in outputs else name


def tidy(message: str) -> str:
    """TensorRT's message without the places in its own source code."""
    message = re.sub(r"\s*In \w+ at /\S+?:\d+|\[\w+\.cpp::\w+::\d+\]\s*", "", message)
    message = re.sub(r"(\w+::\w+: )?Error Code \d+: ", "", message)
    return " ".join(message.split())[:400]
