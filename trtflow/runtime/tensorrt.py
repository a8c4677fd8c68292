"""TensorRT's loader: it checks that a plan can run here, and gives the remedy where it can't."""

import hashlib
from collections.abc import Sized
from dataclasses import replace
from pathlib import Path

from trtflow.artifacts import Library, Manifest
from trtflow.backends.tensorrt import library, packages
from trtflow.runtime.base import LoadedEngine, LoadOptions
from trtflow.system import gpu
from trtflow.system.errors import TrtflowError, listed
from trtflow.system.gpu import Gpu


def load(
    path: Path, content: bytes, manifest: Manifest | None, options: LoadOptions
) -> LoadedEngine:
    reader = _reader_of(path, content, manifest)
    found = gpu.require(options.device, "running an engine")
    if manifest:
        _check_gpu(manifest, found, options.plugins)
    if manifest and manifest.partition:
        from trtflow.runtime.bundle import BundledEngine

        return BundledEngine(
            content,
            manifest,
            options,
            lambda plan: _load_plan(plan, manifest, reader, found, options),
        )
    return _load_plan(content, manifest, reader, found, options)


def _load_plan(
    plan: bytes,
    manifest: Manifest | None,
    reader: Library,
    found: Gpu,
    options: LoadOptions,
) -> LoadedEngine:
    from trtflow.backends.tensorrt.engine import NativeEngine
    from trtflow.runtime import cuda, kernels
    from trtflow.runtime.engine import TensorRTEngine

    own = None if manifest and manifest.partition else manifest  # a part has no manifest of its own
    with cuda.device(found.index):
        api = library.load(reader.name)
        api.load_plugins([Path(each) for each in options.plugins])
        native, saved = NativeEngine(api, plan, manifest, found), None
        if (cache := options.kernel_cache) is not False:
            home = kernels.default_folder() if cache is True else Path(cache)
            if own:
                file = kernels.engine_file(home, own, found)
            else:
                file = kernels.file_for(home, (hashlib.sha256(plan).hexdigest(), found))
            saved = kernels.KernelFile(native, file, options.kernels)
        elif options.kernels:
            native.load_kernels(options.kernels)
    if options.max_memory is None:
        options = replace(options, max_memory=found.memory // 8)
    engine = TensorRTEngine(native, cuda.device(found.index), own, saved, options)
    if options.prepare and own is manifest:  # a part's shapes were only observed
        engine.prepare()
    return engine


def _reader_of(path: Path, plan: bytes, manifest: Manifest | None) -> Library:
    """The installed library that can read this plan."""
    header = library.read_header(plan)
    if header.size is not None and len(plan) < header.size:
        raise TrtflowError(
            f"{path} is cut short: {len(plan)} of {header.size} bytes.\n  Copy or build it again."
        )
    built = manifest.library if manifest else header.library
    if built is None:
        remedy = "If it is ONNX, load it by its path beside its manifest, or build it:  model=FILE"
        if plan.startswith(b"PK"):
            remedy = "A bundle needs its manifest beside it."
        raise TrtflowError(f"{path} is not a TensorRT plan.\n  {remedy}")
    found = library.find(built.name, wanted=built.version)
    forward = bool(manifest and manifest.build.get("version_compatible"))
    if built.version and not library.reads(found, built, forward):
        raise TrtflowError(
            f"{path} was built with {built}, but this is {found}.\n  Build it again here, or:"
            f"  pip install {packages.requirement(built.name, built.version)}"
        )
    return found


def _check_gpu(manifest: Manifest, found: Gpu, plugins: Sized) -> None:
    suited = {"any", found.capability}
    if int(found.capability.removeprefix("sm")) >= 80:
        suited.add("sm80+")
    if suited.isdisjoint(manifest.target_gpus):
        raise TrtflowError(
            f"this engine was built for {', '.join(manifest.target_gpus)}, but the GPU is {found}."
            "\n  Build it again on this GPU, or choose another with `device`."
        )
    if isinstance(needed := manifest.build.get("plugins"), list) and needed and not len(plugins):
        raise TrtflowError(
            f"this engine was built with the plugins {listed(needed)}.\n"
            "  Say where they are:  plugins=[PATH] in Python, or tensorrt.plugins=[PATH]"
        )
