"""Addresses on the hub, in the spellings that people type and paste."""

import os
import re
from typing import NamedTuple
from urllib.parse import unquote

_PART = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}"
_ID = rf"(?P<id>{_PART}/{_PART}?)(?:\.git)?"
_PATH = r"(?P<path>(?:/[^/@?#]+)*)/?"
#: Where a path follows, a revision ends at its first slash, unless it is one of the hub's own references.
_REVISION = r"(?P<revision>refs/(?:pr|convert|heads|tags)/[^/?#]+|[^/?#]+)"
_HOST = r"(?:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|git@(?:huggingface|hf)\.co:)"
_PASTED = (
    re.compile(rf"{_HOST}{_ID}(?:/(?:tree|blob|resolve|raw|commit)/{_REVISION})?{_PATH}(?:[?#].*)?"),
    re.compile(rf"{_HOST}{_ID}{_PATH}@(?P<revision>\S+)"),
    re.compile(rf"hf://(?:models/(?=[^/]+/[^/]))?{_ID}(?:@{_REVISION})?{_PATH}"),
)
_BARE = re.compile(rf"{_ID}{_PATH}(?:@(?P<revision>\S+))?")


class Address(NamedTuple):
    repository: str
    revision: str | None
    #: A folder or a file within the repository; empty for its top level.
    path: str


def parse_address(text: str, file_suffixes: tuple[str, ...]) -> Address | None:
    """None for what reads as a local path: `folder/file.suffix`, or a longer path that starts in a folder here."""
    text = text.strip()
    if match := next(filter(None, (form.fullmatch(text) for form in _PASTED)), None):
        address = Address(match["id"], match["revision"] and unquote(match["revision"]), unquote(match["path"][1:]))
    elif match := _BARE.fullmatch(text):
        address = Address(match["id"], match["revision"], match["path"][1:])
        if os.path.lexists(text.partition("/")[0]) if address.path else text.endswith(file_suffixes):
            return None
    else:
        return None
    return None if {".", ".."} & set(address.path.split("/")) else address
