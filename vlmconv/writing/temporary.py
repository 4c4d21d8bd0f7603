"""Files that last only as long as the run that made them.

A run keeps its own open and locked. The system lets go of both however the run ends, so a later run can tell what a
killed one left from what is in use, and removes it.
"""

import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from vlmconv.errors import OutputError

_TEMPORARY = re.compile(r"\.vlmconv-[0-9a-f]{16}\.tmp")
#: Seconds to wait for another run's turn, which takes milliseconds.
_PATIENCE = 60


@contextmanager
def temporary_file(folder: Path) -> Iterator[Path]:
    """An empty file in `folder`, which is removed unless the block renames it."""
    with suppress(OSError):
        for name in filter(_TEMPORARY.fullmatch, os.listdir(folder)):
            _remove_if_abandoned(folder / name)
    with ExitStack() as stack:
        while not _create(path := folder / f".vlmconv-{os.urandom(8).hex()}.tmp", stack):
            pass
        yield path


@contextmanager
def temporary_folder(parent: Path) -> Iterator[Path]:
    """An empty, private folder in `parent`, which is removed with all that it holds."""
    with temporary_file(parent) as marker:
        _folder_of(marker).mkdir(0o700)
        yield _folder_of(marker)


@contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """Run the block while no other run is in one for the same `path`."""
    target = Path(os.path.realpath(path))
    marker, deadline = target.with_name(f".{target.name}.busy"), time.monotonic() + _PATIENCE
    with ExitStack() as stack:
        while not _create(marker, stack):
            if time.monotonic() > deadline:
                raise OutputError(f"another run is writing {path}. If none is, delete {marker}")
            time.sleep(0.02)
            _remove_if_abandoned(marker)
        yield


def _create(path: Path, stack: ExitStack) -> bool:
    """Make a file and hold it until `stack` closes. False if another run has it, or took it for abandoned."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:
        return False
    if sys.platform == "win32":
        # An open file can be neither deleted nor renamed there, so a second one stands for it.
        os.close(descriptor)
        descriptor = os.open(_witness(path), os.O_RDWR | os.O_CREAT | os.O_TEMPORARY)
    stack.callback(os.close, descriptor)
    with suppress(OSError):  # A file system without locks, where nothing counts as abandoned either.
        if not _lock(descriptor, path):
            return False
    stack.callback(_remove, path)
    return True


def _remove_if_abandoned(path: Path) -> None:
    with suppress(OSError):
        status = path.lstat()
        if not stat.S_ISREG(status.st_mode):
            return
        if sys.platform == "win32":
            if not _witness(path).exists() and time.time() - status.st_mtime > 5:  # Else it may be about to appear.
                _remove(path)
            return
        with open(path, "r+b") as file:
            if _lock(file.fileno(), path):
                _remove(path)


def _lock(descriptor: int, path: Path) -> bool:
    """Whether this run now holds the file, and the file still has that name."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return os.path.samestat(os.fstat(descriptor), path.lstat())
        except (BlockingIOError, FileNotFoundError):
            return False
    return True


def _remove(path: Path) -> None:
    shutil.rmtree(_folder_of(path), ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _folder_of(marker: Path) -> Path:
    return marker.with_name(f"{marker.name}.d")


def _witness(path: Path) -> Path:
    """Windows deletes this file when its run ends."""
    return path.with_name(f"{path.name}.live")
