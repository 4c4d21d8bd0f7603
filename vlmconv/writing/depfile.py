"""A rule that says which files an output was made from, in the syntax that Make, Ninja and CMake have in common."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from vlmconv.core.errors import OutputError
from vlmconv.core.text import printable, quoted
from vlmconv.writing.atomic import write_text

#: What Make acts on, and has no escape for that Ninja reads too. A name that ends in ")" is a member of an archive.
_NEVER = re.compile(r"[\x00-\x1f\x7f;|\\*?]|[) ]\Z")
#: Before the colon, these also make an assignment, a pattern, a home folder and a group.
_NOT_IN_TARGET = re.compile(r"[=%]|\A~|&\Z")
_WRITTEN = re.compile(r"[^\n]+:( \\\r?\n  (\w:)?/[^\n]*?)*\r?\n")
_LARGEST = 1 << 24


def write_depfile(path: Path, target: Path, inputs: Iterable[Path]) -> None:
    write_text(path, depfile_text(path, target, inputs))


def depfile_text(path: Path, target: Path, inputs: Iterable[Path]) -> str:
    """Refuses a name that cannot be stated, and a `path` that holds anything but a depfile."""
    if os.path.realpath(path) == os.path.realpath(target):
        raise OutputError(f"{path} is the output itself; choose another --depfile")
    names = [_escaped(Path(os.path.abspath(file)), _NEVER) for file in inputs]
    # With "=" in the first input, Make reads the rule as an assignment. It takes a later one as it stands, so
    # a file that never changes goes first. Make's own escape would hide the input from Ninja.
    if names and "=" in names[0]:
        names.insert(0, _escaped(Path(__file__), _NEVER, re.compile("=")))
    head = f"{_escaped(target, _NEVER, _NOT_IN_TARGET)}:"
    if os.path.exists(path) and not _is_depfile(path, head):
        raise OutputError(f"{path} exists and is not a depfile; choose another --depfile")
    return " \\\n  ".join([head, *names]) + "\n"


def _escaped(path: Path, *refused: re.Pattern[str]) -> str:
    name = path.as_posix()
    found = [match[0] for pattern in refused if (match := pattern.search(name))]
    # Make leaves a name with brackets alone unless, as a pattern, it matches another file.
    if found or ("[" in name and any(Path(other) != path for other in glob.glob(name))):
        raise OutputError(
            f"a depfile cannot name {printable(name)}: Make would act on its {quoted([*found, '['][0])}. "
            "Rename it, or reach it through a link with a plain name"
        )
    return path.drive + re.sub(r"([ #:])", r"\\\1", name[len(path.drive) :]).replace("$", "$$")


def _is_depfile(path: Path, head: str) -> bool:
    """Empty, or as vlmconv writes one for any output, or a lone rule for this output without a recipe."""
    if not path.is_file() or path.stat().st_size > _LARGEST:
        return False
    text = path.read_bytes().decode("utf-8", "surrogateescape")
    is_ours = bool(_WRITTEN.fullmatch(text))
    return not text or is_ours or bool(re.fullmatch(rf"{re.escape(head)}(\\\r?\n|[^\n;])*\n*", text))
