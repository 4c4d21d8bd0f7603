"""Tells text that may name a place on the user's machine, or hold a credential, from text that is fit to publish."""

import re
from urllib.parse import urlsplit

#: Recorded in place of a folder, or of a model in memory.
LOCAL = "(local)"

_ADDRESS = re.compile(r"\b[a-z][a-z0-9+.-]*://[^\s<>\"')\]]*", re.IGNORECASE)
_TOKEN = re.compile(
    r"\b(hf|gh[pousr]|github_pat|glpat|sk|api_org|xox[abp])[_-][\w-]{16,}|\bA[KS]IA[A-Z0-9]{16}|\bBearer [\w.-]{16,}"
    r"|(?i:(token|passw(or)?d|secret|(api|access)[_-]?key)['\"]? ?[=:])"
)
_PLACE_KEY = re.compile(r"(tower|encoder|adapter|path|dir|folder|file|model_id|model_name)$")


def is_private(text: str) -> bool:
    """Any slash outside a plain public address counts, since a relative path has no other mark."""
    rest = _ADDRESS.sub(lambda address: "" if _is_public(address[0]) else "/", text)
    return bool(re.search(r"[/\\]|%2[Ff]|%5[Cc]|^~\w*$|^[A-Z]:\S", rest) or _TOKEN.search(text))


def names_a_place(key: str, value: object) -> bool:
    """Whether a setting may hold a path. A folder beside the user needs no slash, so the key counts too."""
    if isinstance(value, dict):
        return any(names_a_place(str(name), item) for name, item in value.items())
    if isinstance(value, list | tuple):
        return any(names_a_place(key, item) for item in value)
    return isinstance(value, str) and bool(is_private(value) or (value and _PLACE_KEY.search(key)))


def _is_public(address: str) -> bool:
    """A web address with no user, query or port, at a host that is not plainly inside a private network."""
    try:
        parts = urlsplit(address)
    except ValueError:
        return False
    is_named = re.fullmatch(r"([\w-]+\.)+(?!(local|internal|lan|home|corp)$)[a-z]{2,}", parts.netloc.lower())
    return parts.scheme in ("http", "https") and bool(is_named) and not parts.query
