"""TensorRT's packages: which are installed, for which CUDA, and what to tell pip.

Each library comes for CUDA 12 and for 13, as NAME-cu12 and NAME-cu13. NAME alone is an empty package
that requires the newer. Both kinds install the same files, so one must go before the other comes.
"""

import re
import shlex
import sys

from trtflow.artifacts import Library
from trtflow.flow.digest import installed
from trtflow.system import gpu
from trtflow.system.errors import TrtflowError

_PACKAGES = {"rtx": "tensorrt-rtx", "standard": "tensorrt"}
_SUPPORTED = {"rtx": ">=1.6,<1.7", "standard": ">=10.3,<12"}
_FIRST_DRIVERS = {12: 525, 13: 580}
_FIRST_FOR_CUDA_13 = (10, 13, 2)  # of standard TensorRT


def numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version))


def parts(name: str) -> list[str]:
    """The installed packages that make up a library."""
    pattern = rf"{_PACKAGES[name]}(-lean)?(-cu\d+(-libs|-bindings)?)?"
    return [each for each in installed() if re.fullmatch(pattern, each)]


def version_of(module: str) -> str | None:
    package = module.replace("_", "-")
    found = (installed().get(package + suffix) for suffix in ("-cu13", "-cu12", ""))
    return next(filter(None, found), None)


def cuda_of(name: str) -> int | None:
    """None for a library that pip did not install, as in NVIDIA's containers and on Jetson."""
    found = (re.search(r"-cu(\d+)", each) for each in parts(name))
    return max((int(each[1]) for each in found if each), default=None)


def _wants_cuda_12(name: str) -> bool:
    return 12 in (gpu.driver_cuda(), cuda_of(name) or cuda_of("rtx") or cuda_of("standard"))


def requirement(name: str, version: str | None) -> str:
    """In the kind that this machine has, or that its driver needs."""
    package = _PACKAGES[name]
    exists_for_13 = name == "rtx" or not version or numbers(version) >= _FIRST_FOR_CUDA_13
    if _wants_cuda_12(name):
        package += "-cu12"
    elif cuda_of(name) == 13 and package not in installed() and exists_for_13:
        package += "-cu13"
    return package + (f"=={version}" if version else _SUPPORTED[name])


def bindings_requirement(name: str) -> str:
    return f"cuda-bindings>=12.9,<{13 if _wants_cuda_12(name) else 14}"


def install_hint(name: str, version: str | None = None) -> str:
    if sys.platform == "darwin":
        return "TensorRT does not exist for macOS. Run on the CPU:  backend=onnxruntime"
    return f"Install it:  pip install {shlex.quote(requirement(name, version))}"


def require_driver(library: Library) -> None:
    """On a driver that is too old, TensorRT only fails to make its builder, with a TypeError."""
    needed, has = cuda_of(library.name), gpu.driver_cuda()
    if not (needed and has) or has >= needed:
        return
    remedy = f"Update the driver to {_FIRST_DRIVERS.get(needed, 'a newer one')} or later."
    if has in _FIRST_DRIVERS:
        wanted = [requirement(library.name, library.version), bindings_requirement(library.name)]
        remedy += (
            f" Or change to the CUDA {has} build:"
            f"\n  pip uninstall -y {' '.join(parts(library.name))}"
            f"\n  pip install {shlex.join(wanted)}"
        )
    raise TrtflowError(
        f"this {library} is built for CUDA {needed}, but the NVIDIA driver has CUDA {has}.\n  {remedy}"
    )
