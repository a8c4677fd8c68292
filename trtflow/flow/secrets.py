"""Keeping passwords and tokens out of everything that is printed or saved.

A secret is swapped for a placeholder as it enters, and swapped back only where it is used.
"""

import os
import random
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

_WORDS = r"(?:password|passwd|pwd|secret|token|api_?key|access_?key|encryption[._]key|credentials?|signature|sig)"
_SECRET_KEY = re.compile(rf"(?:^|[._-]){_WORDS}$", re.IGNORECASE)
_IN_URI = re.compile(
    rf"(://[^/:@\s]*:)([^\s]+?)(?=@[^@/\s]*(?:[/?\s,'\"]|$))"  # user:PASSWORD@host
    r"|(https?://)([^/:@\s]+)(?=@[^@/\s]*(?:[/?\s,'\"]|$))"  # TOKEN@host
    rf"|([?&;][\w-]*{_WORDS}=)([^&;\s'\"]+)",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile(r"\*\*\*\d{6}")
vault: dict[str, str] = {}


def hide(value: Any, key: str = "") -> Any:
    """`value`, with placeholders for URIs' passwords and for the values of secret-like keys."""
    if isinstance(value, Mapping):
        return {name: hide(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [hide(item, key) for item in value]
    if not isinstance(value, str):
        return value
    if (
        _SECRET_KEY.search(key)
        and not key.startswith("dims.")
        and value
        and not value.startswith("${")
    ):
        return _placeholder(value)
    return _IN_URI.sub(_hide_match, value)


def _hide_match(match: re.Match[str]) -> str:
    lead, secret = (group for group in match.groups() if group is not None)
    return lead + (secret if secret.startswith("${") else _placeholder(secret))


def _placeholder(secret: str) -> str:
    if _PLACEHOLDER.fullmatch(secret):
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
        return _PLACEHOLDER.sub(lambda match: vault.get(match[0], match[0]), value)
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
    ambient = [value for name, value in os.environ.items() if _SECRET_KEY.search(name)]
    # PWD is no password, and blanking a very short secret would only garble the text.
    found = {form for secret in (*vault.values(), *ambient) for form in (secret, unquote(secret))}
    for secret in sorted(found - {os.environ.get("PWD", "")}, key=len, reverse=True):
        if len(secret) >= 4:
            text = text.replace(secret, "***")
    return text
