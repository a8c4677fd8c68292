"""Keeping passwords and tokens out of everything that is printed or saved.

A secret is swapped for a placeholder as it enters, and swapped back only where it is used.
"""

import os
import random
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

_WORDS = r"(?:password|passwd|pwd|secret|token|key|credentials?|signature|sig)"
# These match a name in lower case, with "_" between its words.
_ANYWHERE = re.compile(r"password|passwd|passphrase|secret|credential|authorization|webhook")
_AT_THE_END = re.compile(
    r"(token|(api|access|private|encryption|auth|signing|license|account|master)_?key"
    r"|(^|_)(pwd|pass|signature|sig|auth|bearer|cookie|auth_header))$"
)
_ABOUT_ONE = re.compile(r"_(file|path|dir|env|var|name|length|type)$")
_OF_A_MODEL = re.compile(
    r"(^|_)((pad|eos|bos|cls|sep|mask|unk|start|end|stop|max|min|per)_token"
    r"|(first|second|last|single|two|multi|forward|backward)_pass)$"
)
_IN_URI = re.compile(
    rf"(://[^/:@\s]*:)([^\s]+?)(?=@[^@/\s]*(?:[/?\s,'\"]|$))"  # user:PASSWORD@host
    r"|(https?://)([^/:@\s]+)(?=@[^@/\s]*(?:[/?\s,'\"]|$))"  # TOKEN@host
    rf"|([?&;][\w-]*{_WORDS}=)([^&;\s'\"]+)"
    r"|((?:^|\s)(?:password|pwd) ?= ?)('[^']+'|[^;\s'\"]+)",  # host=db password=SECRET
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile(r"\*\*\*\d{6}")
vault: dict[str, str | int | float] = {}


def _words(key: str) -> str:
    """The last step of a dotted key, and its section where that says what the key is of."""
    name = key if key.endswith(".key") else key.rpartition(".")[2]
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+", "_", name).lower().rstrip("_0123456789")


def speaks_of_secret(key: str) -> bool:
    """Whether it names a secret, or where one is kept."""
    words = _ABOUT_ONE.sub("", _words(key))
    return is_secret(words, "") or words.rpartition("_")[2] == "key"


def is_secret(key: str, value: object) -> bool:
    steps, words = key.split("."), _words(key)
    if "dims" in steps[:-1] or words == "_target" or _ABOUT_ONE.search(words):
        return False
    if _OF_A_MODEL.search(words):
        return False
    if _ANYWHERE.search(words) or _AT_THE_END.search(words):
        return True
    # The first two steps are `stages` and a stage's name; later ones are a setting and its parts.
    inside = steps[2 if steps[0] == "stages" else 1 : -1]
    if any(is_secret(step, "") for step in inside):
        return True
    # Any other key is more often a column's than a service's, so the value decides.
    looks_random = re.fullmatch(r"(?=.*\d)\S{16,}", str(value))
    return words.rpartition("_")[2] == "key" and bool(looks_random)


def hide(value: Any, key: str = "") -> Any:
    """`value`, with placeholders for URIs' passwords and for the values of secret-like keys."""
    if isinstance(value, Mapping):
        return {name: hide(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list):
        return [hide(item, key) for item in value]
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return value
    if is_secret(key, value) and value != "" and not str(value).startswith("${"):
        return _placeholder(value)
    return _IN_URI.sub(_hide_match, value) if isinstance(value, str) else value


def _hide_match(match: re.Match[str]) -> str:
    lead, secret = (group for group in match.groups() if group is not None)
    return lead + (secret if secret.startswith("${") else _placeholder(secret))


def _placeholder(secret: str | int | float) -> str:
    if isinstance(secret, str) and _PLACEHOLDER.fullmatch(secret):
        return secret
    for placeholder, known in vault.items():
        if known == secret:
            return placeholder
    # Not counted: one that an earlier process saved must not stand for a secret of this one.
    placeholder = f"***{random.SystemRandom().randrange(10**5, 10**6)}"
    vault[placeholder] = secret
    return placeholder


def reveal(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: reveal(item) for name, item in value.items()}
    if isinstance(value, list):
        return [reveal(item) for item in value]
    if isinstance(value, str):
        text = _PLACEHOLDER.sub(lambda match: str(vault.get(match[0], match[0])), value)
        return vault.get(value, text)  # a number stays one
    return value


def is_lost(revealed: Any) -> bool:
    """Whether it still holds a placeholder, which an earlier process made."""
    return bool(_PLACEHOLDER.search(repr(revealed)))


def reveal_uri(uri: str) -> str:
    """Without its credentials if an earlier process hid them: the environment may have some."""
    return re.sub(r"(?<=://)[^/@]*\*\*\*\d{6}@", "", reveal(uri))


def scrub(text: str) -> str:
    """Text from anywhere, such as a library's error, without the secrets that it may quote."""
    text = hide(text)
    ambient = [value for name, value in os.environ.items() if is_secret(name, value)]
    # PWD is no password, and blanking a very short secret would only garble the text.
    known = map(str, (*vault.values(), *ambient))
    found = {form for secret in known for form in (secret, unquote(secret))}
    for secret in sorted(
        found - {os.environ.get("PWD", ""), "true", "false"}, key=len, reverse=True
    ):
        if len(secret) >= 4:
            text = text.replace(secret, "***")
    return text.encode(errors="backslashreplace").decode()  # a file's name may not be UTF-8
