"""Engines at rest under AES-256-GCM, or under the user's own library as ONNX Runtime calls it."""

import ctypes
import functools
import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from trtflow.config.settings import Encryption
from trtflow.system.errors import TrtflowError

KEY_VARIABLE, LIBRARY_VARIABLE = "TRTFLOW_ENCRYPTION_KEY", "TRTFLOW_ENCRYPTION_LIBRARY"
MAGIC = b"trtflow-aes-256-gcm-1\n"
_SALT, _NONCE, _CHECK, _TAG, _SHORTEST = 16, 12, 16, 16, 16
_HEADER = len(MAGIC) + _SALT + _NONCE + _CHECK


@dataclass(frozen=True)
class Key:
    """A file is MAGIC, scrypt's salt, the nonce, a check of the key, the ciphertext and the tag."""

    secret: bytes = field(repr=False)
    method = "aes-256-gcm"

    def __post_init__(self) -> None:
        if len(self.secret) < _SHORTEST:
            raise TrtflowError(
                f"the key, from a file or {KEY_VARIABLE}, needs {_SHORTEST} bytes at least. Make one:  openssl rand -hex 32"
            )

    def _derive(self, salt: bytes) -> tuple[bytes, bytes]:
        derived = hashlib.scrypt(self.secret, salt=salt, n=2**14, r=8, p=1, dklen=32 + _CHECK)
        return derived[:32], derived[32:]

    def encrypt(self, plain: bytes, target: Path) -> None:
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        salt, nonce = os.urandom(_SALT), os.urandom(_NONCE)
        key, check = self._derive(salt)
        header = MAGIC + salt + nonce + check
        cipher = Cipher(algorithms.AES(key), modes.GCM(nonce)).encryptor()
        cipher.authenticate_additional_data(header)
        with target.open("wb") as file:
            file.writelines([header, cipher.update(plain), cipher.finalize(), cipher.tag])

    def decrypt(self, sealed: bytes, path: Path) -> bytes:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        changed = TrtflowError(f"{path} has been changed or cut since it was encrypted.")
        if not sealed.startswith(MAGIC) or len(sealed) < _HEADER + _TAG:
            raise changed
        salt, rest = sealed[len(MAGIC) : len(MAGIC) + _SALT], sealed[len(MAGIC) + _SALT : _HEADER]
        key, check = self._derive(salt)
        if check != rest[_NONCE:]:
            raise TrtflowError(f"this is not the key that {path} was encrypted with.")
        cipher = Cipher(algorithms.AES(key), modes.GCM(rest[:_NONCE], sealed[-_TAG:])).decryptor()
        cipher.authenticate_additional_data(sealed[:_HEADER])
        plain = cipher.update(memoryview(sealed)[_HEADER:-_TAG])
        try:
            cipher.finalize()
        except InvalidTag:
            raise changed from None
        return plain


@dataclass(frozen=True)
class Library:
    """Has `encrypt(path, data, size)` and `decrypt(path, buffer, &size)`; zero means failure."""

    path: Path
    method = "library"

    @functools.cached_property
    def _native(self) -> ctypes.CDLL:
        try:
            return ctypes.CDLL(str(self.path.absolute()))
        except OSError as error:
            raise TrtflowError(f"cannot load the encryption library: {error}") from None

    def _call(self, name: str, file: Path, *arguments: object) -> None:
        if not hasattr(self._native, name):
            raise TrtflowError(f"{self.path} has no function `{name}`.")
        if not getattr(self._native, name)(os.fsencode(file), *arguments):
            raise TrtflowError(f"{self.path} could not {name} {file}.")

    def encrypt(self, plain: bytes, target: Path) -> None:
        buffer = ctypes.create_string_buffer(plain, len(plain))  # it may work in place
        self._call("encrypt", target, buffer, ctypes.c_size_t(len(plain)))

    def decrypt(self, sealed: bytes, path: Path) -> bytes:
        size = ctypes.c_size_t()
        self._call("decrypt", path, None, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call("decrypt", path, buffer, ctypes.byref(size))
        return buffer.raw[: size.value]


def unused_key(asked: Encryption) -> str | None:
    """For a plain engine that is passed on: a key in the settings is refused, and one in the
    environment gives a warning."""
    problem = "the engine is not encrypted, and only a build encrypts one."
    if asked.key_file or asked.library:
        setting = "key_file" if asked.key_file else "library"
        raise TrtflowError(f"{problem} To go on with it as it is:  encryption.{setting}=null")
    return problem if cipher_for(asked) else None


def refuse_other_key(sealed: Path, asked: Encryption) -> None:
    """If a key is given, it must open this file."""
    if cipher := cipher_for(asked):
        cipher.decrypt(sealed.read_bytes(), sealed)


def cipher_for(asked: Encryption, key: bytes | str | None = None) -> Key | Library | None:
    """What the caller names, else what the environment does."""
    if asked.library and (asked.key_file or key):
        raise TrtflowError("give an encryption key or a library, not both.")
    if asked.library:
        return Library(asked.library)
    if asked.key_file:
        try:
            key = asked.key_file.read_bytes()
        except OSError as error:
            raise TrtflowError(f"cannot read encryption.key_file: {error.strerror}") from None
    if key is None and (library := os.environ.get(LIBRARY_VARIABLE)):
        return Library(Path(library))
    if (key := os.environ.get(KEY_VARIABLE) if key is None else key) is None:
        return None
    # An editor's byte-order mark and last newline are not part of a key.
    return Key(
        (key.encode() if isinstance(key, str) else key).removeprefix(b"\xef\xbb\xbf").strip()
    )
