"""Replaces a file only once its successor is complete."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vlmconv.errors import FormatError, OutputError
from vlmconv.mmproj.reader import read_gguf
from vlmconv.writing.temporary import temporary_file


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """An empty file beside `path` that takes its name if the block succeeds, and is removed if not.

    A symbolic link is followed, and the permissions of a replaced file are kept.
    """
    target = Path(os.path.realpath(path))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with temporary_file(target.parent) as temporary:
            yield temporary
            with suppress(OSError):
                temporary.chmod(stat.S_IMODE(target.stat().st_mode))
            os.replace(temporary, target)
    except OSError as error:
        raise OutputError(
            f"cannot write {path}: {error.strerror or error}. Any earlier file is untouched; free space or choose "
            "another place"
        ) from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(text.encode("utf-8", "surrogateescape"))


def guard_output(path: Path, force: bool) -> None:
    """Refuse to replace anything but an mmproj or an empty file, unless forced; never replace a folder or device."""
    try:
        status = path.stat()
    except OSError:
        return
    if not stat.S_ISREG(status.st_mode):
        raise OutputError(f"{path} is not a regular file; choose another --outfile")
    if force or not status.st_size:
        return
    with suppress(FormatError):
        if read_gguf(path).is_mmproj:
            return
    raise OutputError(f"{path} exists and is not an mmproj; choose another --outfile, or replace it with --force")
