"""Whether a plan can run here, with the remedy where it can't."""

from collections.abc import Sized
from pathlib import Path

from trtflow.artifacts import Library, Manifest
from trtflow.backends.gpu import Gpu
from trtflow.backends.tensorrt import library
from trtflow.flow.errors import TrtflowError, listed


def reader_of(path: Path, plan: bytes, manifest: Manifest | None) -> Library:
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
            f"  pip install {library.requirement(built.name, built.version)}"
        )
    return found


def check_gpu(manifest: Manifest, found: Gpu, plugins: Sized) -> None:
    since_ampere = ["sm80+"] * (int(found.capability[2:]) >= 80)
    if not {"any", found.capability, *since_ampere} & {*manifest.target_gpus}:
        raise TrtflowError(
            f"this engine was built for {', '.join(manifest.target_gpus)}, but the GPU is {found}."
            "\n  Build it again on this GPU, or choose another with `device`."
        )
    if isinstance(needed := manifest.build.get("plugins"), list) and needed and not len(plugins):
        raise TrtflowError(
            f"this engine was built with the plugins {listed(needed)}.\n"
            "  Say where they are:  plugins=[PATH] in Python, or tensorrt.plugins=[PATH]"
        )
