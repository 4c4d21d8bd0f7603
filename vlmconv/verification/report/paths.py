"""Paths in a result's sentences: filled in for the terminal, and left out of the page, which gets passed on."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from vlmconv.core.text import printable, shell_line
from vlmconv.verification.results import EncoderCheck, VerifyResult

_COMMAND = re.compile(r"vlmconv preprocess FILE IMAGE[^`]*")
_ABSOLUTE = re.compile(r"(?<![^\s'(])(?:/|[A-Za-z]:\\)(?:[^\s/\\]+[/\\])+")


def with_real_paths(result: VerifyResult) -> VerifyResult:
    """The advice names this file, image and checkpoint."""
    return replace(result, checks=tuple(_advised(check, result.file, result.source) for check in result.checks))


def _advised(check: EncoderCheck, file: Path, source: str) -> EncoderCheck:
    if check.path is None:
        image, output = "IMAGE", Path("preprocessed.png")
    else:
        image, output = str(check.path), check.path.with_name(f"{check.path.stem}-preprocessed.png")
    command = shell_line(["vlmconv", "preprocess", file, image, "--output", output, "--source", source])
    filled = (replace(known, advice=_COMMAND.sub(lambda _: command, known.advice)) for known in check.known_differences)
    return replace(check, known_differences=tuple(filled))


def last_part(location: object) -> str:
    """Of a path, a hub id or an address, without any query. Credentials stand before it or in that query."""
    text = str(location)
    text = re.split(r"[?#]", text)[0] if "://" in text else os.path.abspath(os.path.expanduser(text))
    return re.split(r"[/\\]", text.rstrip("/\\"))[-1].rpartition("@" if "://" in text else "/")[2]


def without_paths(text: str, locations: Iterable[object]) -> str:
    """Each of these locations is cut to its last part, and so is any other absolute path."""
    for location in sorted({str(each) for each in locations if re.search(r"[/\\]", str(each))}, key=len, reverse=True):
        for spelling in (location, printable(location)):
            text = text.replace(spelling, last_part(location))
    return _ABSOLUTE.sub("", text)
