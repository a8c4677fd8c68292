"""The runtime's own code and needs, for places that have no trtflow installed."""

import functools
import io
import threading
import zipfile
from pathlib import Path

from trtflow import backends
from trtflow.artifacts import Manifest

LOADER = "trtflow_loader"
_NOT_NEEDED = {
    "entry",
    "stages",
    "report",
    "measure",
    "samples",
    "precision",
    "selftest",
    "sweeps",
    "tuning",
}
_archiving = threading.Lock()
_LOADER_CODE = '''\
"""Makes trtflow's runtime importable from the archive beside this file, if none is installed."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).with_name("trtflow.zip")))

from trtflow.runtime.loading import load
from trtflow.tracking.flavor import _load_pyfunc
'''


def copy_runtime(folder: Path) -> None:
    """Two files, not fifty: each is a request to a tracking server."""
    folder.mkdir(exist_ok=True)
    with _archiving:  # a sweep's uploads start together
        archive = _archive()
    (folder / "trtflow.zip").write_bytes(archive)
    (folder / f"{LOADER}.py").write_text(_LOADER_CODE)


@functools.cache
def _archive() -> bytes:
    package, content = Path(__file__).parents[1], io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for file in sorted(package.rglob("*.py")):
            if file.relative_to(package).parts[0] not in _NOT_NEEDED:
                archive.writestr(
                    f"trtflow/{file.relative_to(package).as_posix()}", file.read_bytes()
                )
    return content.getvalue()


def requirements(manifest: Manifest) -> list[str]:
    """The library is pinned, because only the version that built a plan can read it."""
    needed = ["filelock", "ml-dtypes>=0.5", "numpy>=1.26", "pydantic>=2.10,<3"]
    if manifest.sealed:
        needed.append("cryptography>=43")
    if manifest.partition:
        needed.append("onnxruntime")
    return needed + backends.named(manifest.backend).requirements(manifest.library)
