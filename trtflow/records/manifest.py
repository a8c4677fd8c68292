"""Reading and writing the JSON records that users keep: the manifest, and result.json."""

import functools
import json
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from trtflow.artifacts import Engine, Manifest, Status
from trtflow.system import files, hashing
from trtflow.system.errors import TrtflowError

T = TypeVar("T")
FORMAT = 1
_adapter: Any = functools.cache(TypeAdapter)


def to_json(value: object) -> Any:
    return _adapter(type(value)).dump_python(value, mode="json", by_alias=True)


def write_record(path: Path, record: Any) -> None:
    files.write_text(path, json.dumps(record, indent=1, ensure_ascii=False) + "\n")


def read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
        newer = record["format"] > FORMAT
    except (ValueError, KeyError, TypeError) as error:
        raise TrtflowError(f"{path} is damaged, or is not trtflow's: {error}") from None
    if newer:
        raise TrtflowError(f"{path} has format {record['format']}. Upgrade trtflow to read it.")
    return record


def from_json(kind: type[T], record: object, path: Path) -> T:
    try:
        return _adapter(kind).validate_python(record)
    except ValueError as error:
        raise TrtflowError(f"{path} is damaged: {' '.join(str(error).split()[:20])}") from None


def manifest_path(engine: Path) -> Path:
    return engine.with_name(engine.name + ".json")


def kernels_path(engine: Path) -> Path:
    return engine.with_name(engine.name + ".kernels")


def write_manifest(engine: Engine) -> None:
    write_record(manifest_path(engine.path), {"format": FORMAT} | to_json(engine.manifest))


def read_manifest(engine: Path) -> Manifest | None:
    path = manifest_path(engine)
    return from_json(Manifest, read_record(path), path) if path.exists() else None


def engines_in(folder: Path) -> list[Path]:
    """Those that have a manifest, and have not failed."""
    engines = (manifest.with_suffix("") for manifest in sorted(folder.glob("model.*.json")))
    return [path for path in engines if path.is_file() and ".failed." not in path.name]


def find_engine(path: Path) -> Path:
    """The engine at `path`, which may also be its manifest, or a run's or MLflow model's folder."""
    path = path.expanduser().absolute()
    if path.is_dir():
        for folder in (path, path / "model"):
            # A plan, encrypted or not, also loads without a manifest.
            plans = (folder / name for name in ("model.engine", "model.engine.enc"))
            if found := engines_in(folder) or [plan for plan in plans if plan.exists()]:
                return found[0]
        problem = f"{path} holds no model.engine."
        if any(path.glob("model.failed.*")):
            problem += " Its engine failed its checks."
        elif any(path.glob("*.onnx")):
            problem += " It holds an ONNX model. Build an engine from that with model=."
        raise TrtflowError(problem)
    path = path.with_suffix("") if path.suffix == ".json" else path
    if not path.is_file():
        raise TrtflowError(f"there is no engine at {path}")
    return path


def check_integrity(path: Path, manifest: Manifest, size: int, sha256: str) -> None:
    remedy = "Copy it again together with its manifest, or build it again."
    if size < manifest.bytes:
        raise TrtflowError(f"{path} is cut short: {size} of {manifest.bytes} bytes.\n  {remedy}")
    changed = [path] if sha256 != manifest.sha256 else []
    for name, expected in manifest.weights.items():
        if not (weights := path.with_name(name)).exists() or hashing.sha256(weights) != expected:
            changed.append(weights)
    if changed:
        raise TrtflowError(f"{changed[0]} does not match its manifest's checksum.\n  {remedy}")


def open_engine(path: Path) -> Engine:
    """The engine at `path` with its manifest, whose checksum it must match."""
    path = find_engine(path)
    manifest = read_manifest(path)
    if manifest is None:
        raise TrtflowError(f"{path} has no manifest: {manifest_path(path).name} is not beside it.")
    check_integrity(path, manifest, path.stat().st_size, hashing.sha256(path))
    return Engine(path, manifest)


def copy_engine(engine: Engine, target: Path) -> Engine:
    for weights in engine.manifest.weights:
        files.copy(engine.path.with_name(weights), target.with_name(weights))
    if engine.manifest.kernels and kernels_path(engine.path).exists():
        files.copy(kernels_path(engine.path), kernels_path(target))
    copied = Engine(target, engine.manifest)
    # The manifest goes first: a plan without one would load as another tool's, unchecked.
    write_manifest(copied)
    files.copy(engine.path, copied.path)
    return copied


def set_aside(path: Path) -> Path:
    """Give an engine and its manifest the name of a failed one."""
    failed = path.with_name(path.name.replace(".", ".failed.", 1))
    path.replace(failed)
    manifest_path(path).replace(manifest_path(failed))
    kernels_path(path).unlink(missing_ok=True)
    return failed


def settle(engine: Engine, status: Status) -> Engine:
    """Write the verdict into the manifest. A failed engine takes a name that no one will ship."""
    path = set_aside(engine.path) if status == "failed" else engine.path
    settled = Engine(path, replace(engine.manifest, status=status))
    write_manifest(settled)
    return settled
