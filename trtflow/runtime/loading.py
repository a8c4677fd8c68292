"""Loading an engine's file. Logged models and Triton repositories import `load` from here."""

import hashlib
import warnings
from pathlib import Path
from typing import Any

from trtflow import backends
from trtflow.artifacts import Manifest
from trtflow.backends.tensorrt.backend import TensorRT
from trtflow.config.settings import Encryption
from trtflow.flow.typed import locate
from trtflow.records import encryption
from trtflow.records.manifest import check_integrity, find_engine, kernels_path, read_manifest
from trtflow.runtime.base import LoadedEngine, LoadOptions, PathLike
from trtflow.system import hashing
from trtflow.system.errors import TrtflowError


def load(
    source: PathLike | bytes,
    *,
    key: bytes | str | None = None,
    key_file: PathLike | None = None,
    decryption_library: PathLike | None = None,
    trusts_known_hash: bool = False,
    **options: Any,
) -> LoadedEngine:
    """Check it against its manifest, decrypt it, and hand it to its backend's loader.

    Only a run sets `trusts_known_hash`, for the file that it has just written.
    """
    if isinstance(source, bytes | bytearray | memoryview):
        path, content, manifest = Path("the engine"), bytes(source), None
    else:
        path = find_engine(Path(source))
        content, known = hashing.read(path) if trusts_known_hash else (path.read_bytes(), None)
        if manifest := read_manifest(path):
            sha256 = known or hashlib.sha256(content).hexdigest()
            check_integrity(path, manifest, len(content), sha256)
    files = (key_file, decryption_library)
    secret = Encryption(*(Path(each).expanduser() if each else None for each in files))
    if content.startswith(encryption.MAGIC) or (manifest.sealed if manifest else secret.library):
        content = _decrypt(path, content, manifest, secret, key)
        options["kernel_cache"] = False  # compiled kernels would be kept in the clear
    if manifest and (kernels := _shipped_kernels(path, manifest)):
        cipher = encryption.cipher_for(secret, key) if manifest.sealed else None
        options["kernels"] = cipher.decrypt(kernels, kernels_path(path)) if cipher else kernels
    backend = backends.named(manifest.backend) if manifest else TensorRT
    engine: LoadedEngine = locate(backend.loader)(path, content, manifest, LoadOptions(**options))
    return engine


def _shipped_kernels(engine: Path, manifest: Manifest) -> bytes | None:
    """They are code, so only the manifest's own are used. Without them, loading takes longer."""
    path = kernels_path(engine)
    if not (manifest.kernels and path.exists()):
        return None
    kernels = path.read_bytes()
    if hashlib.sha256(kernels).hexdigest() == manifest.kernels.sha256:
        return kernels
    warnings.warn(f"{path} does not match its manifest's checksum, and is not used.", stacklevel=4)
    return None


def _decrypt(
    path: Path,
    sealed: bytes,
    manifest: Manifest | None,
    secret: Encryption,
    key: bytes | str | None,
) -> bytes:
    """In memory. A library is never taken from the manifest: that would run what a file names."""
    cipher = encryption.cipher_for(secret, key)
    by_key = sealed.startswith(encryption.MAGIC)
    if cipher is None or by_key != isinstance(cipher, encryption.Key):
        remedy = f"encryption.key_file=FILE, key_file= in Python, or {encryption.KEY_VARIABLE}"
        if not by_key:
            remedy = f"encryption.library=FILE, decryption_library= in Python, or {encryption.LIBRARY_VARIABLE}"
        raise TrtflowError(f"{path} is encrypted. Give {remedy}")
    plain = cipher.decrypt(sealed, path)
    if manifest and manifest.sealed and hashlib.sha256(plain).hexdigest() != manifest.sealed.sha256:
        raise TrtflowError(
            f"{path} did not decrypt to the engine that was built: the key is wrong."
        )
    return plain
