"""Which variables are secret, and keeping their values out of whatever is stored or shown."""

import os
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "<hidden>"
SECRET_NAME = (
    r"(?i)(^|[_-])"
    r"(token|secret|(api|access|secret)?key|[a-z]*passw(or)?d|credentials?|auth(orization)?)($|[_-])"
)
# Shorter values, and numbers, are settings such as --dbo-decode-token-threshold 32.
SECRET_VALUE = r"(?s)(?!\d+$).{8,}"
URL_PASSWORD = r"(://[^\s/:@]{0,200}:)[^\s/@]{1,200}(?=@)"

_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]{1,100})=([^\s"'\\,]+)""")


def is_secret(name: str, value: str | None) -> bool:
    return bool(value and re.search(SECRET_NAME, name) and re.match(SECRET_VALUE, value))


def hide_secrets(text: str, env: Mapping[str, str | None] | None = None) -> str:
    """`text` without the secrets of `env`, of this process, and of settings and URLs in it."""
    pairs = [*os.environ.items(), *(env or {}).items(), *_ASSIGNMENT.findall(text)]
    values = {value for name, value in pairs if value and is_secret(name, value)}
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, HIDDEN)
    return re.sub(URL_PASSWORD, rf"\1{HIDDEN}", text)


def hide_in(document: Any, name: str = "") -> Any:
    """JSON data without its secrets: those in its text, and the values of secret keys and flags."""
    if isinstance(document, dict):
        return {key: hide_in(value, key) for key, value in document.items()}
    if isinstance(document, list):
        flags = [item if str(item).startswith("--") else "" for item in ["", *document]]
        return [hide_in(item, flag) for item, flag in zip(document, flags, strict=False)]
    if isinstance(document, str):
        return HIDDEN if is_secret(name, document) else hide_secrets(document)
    return document
