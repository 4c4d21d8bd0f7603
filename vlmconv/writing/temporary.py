"""Files that last only as long as the run that made them.

A run holds a marker file beside them. The system lets go of it however the run ends, so a later run can tell what a
killed one left from what is in use, and removes it. The marker is a file of its own because Windows and SMB shares
neither write to a locked file nor rename an open one.
"""

import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from vlmconv.core.errors import OutputError

_HOLDER = re.compile(r"\.vlmconv-[0-9a-f]{16}\.tmp")
#: Seconds to wait for another run's turn, which takes milliseconds.
_PATIENCE = 60
_LARGE_FOLDER = 100
_next_sweep: dict[Path, float] = {}


@contextmanager
def temporary_file(parent: Path) -> Iterator[Path]:
    """An empty file below `parent`, which is removed unless the block renames it."""
    with _holder(parent, 0o777) as holder:
        (holder / "file").touch()
        yield holder / "file"


@contextmanager
def temporary_folder(parent: Path) -> Iterator[Path]:
    """An empty folder below `parent`, out of other users' reach, which is removed with all that it holds."""
    # On Windows that mode sets an owner-only ACL, which files would keep after they are moved out.
    with _holder(parent, 0o777 if sys.platform == "win32" else 0o700) as holder:
        (holder / "folder").mkdir()
        yield holder / "folder"


@contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """Run the block while no other run is in one for the same `path`."""
    target = Path(os.path.realpath(path))
    marker, deadline = target.with_name(f".{target.name}.busy"), time.monotonic() + _PATIENCE
    with ExitStack() as stack:
        try:
            while not _hold(marker, stack, without_locks=True):
                if time.monotonic() > deadline:
                    raise OutputError(f"another run has been writing {path} for {_PATIENCE} s. End it, and try again")
                time.sleep(0.02)
        except OSError as error:
            raise OutputError(f"cannot write {path}: {error.strerror}") from error
        yield


@contextmanager
def _holder(parent: Path, mode: int) -> Iterator[Path]:
    """A new folder that is held for the block. Those that nobody holds are removed first."""
    _sweep(parent)
    while True:
        holder = parent / f".vlmconv-{os.urandom(8).hex()}.tmp"
        with ExitStack() as stack:
            holder.mkdir(mode)
            if _take(holder, stack, without_locks=True):  # Else another run has just taken it for abandoned.
                yield holder
                return


def _sweep(parent: Path) -> None:
    """Listing a large folder for each of many small files would cost more than writing them, so it is rationed."""
    start = time.monotonic()
    if start < _next_sweep.get(parent, 0):
        return
    with suppress(OSError):
        names = os.listdir(parent)
        if len(names) > _LARGE_FOLDER:
            _next_sweep[parent] = start + 60
        for holder in (parent / name for name in names if _HOLDER.fullmatch(name)):
            with suppress(OSError), ExitStack() as stack:
                if not os.listdir(holder):  # A live run that is about to hold it starts again.
                    holder.rmdir()
                elif not holder.is_symlink():
                    _take(holder, stack, without_locks=False)


def _take(holder: Path, stack: ExitStack, *, without_locks: bool) -> bool:
    """Hold a folder, which is then removed when `stack` closes."""
    stack.callback(_quietly, os.rmdir, holder)  # Some systems keep the marker until it is closed.
    try:
        is_held = _hold(holder / "held", stack, without_locks=without_locks)
    except FileNotFoundError:
        return False
    if is_held:
        stack.callback(shutil.rmtree, holder, ignore_errors=True)
    return is_held


def _hold(marker: Path, stack: ExitStack, *, without_locks: bool) -> bool:
    """Hold `marker` until `stack` closes, unless another run does. If the system cannot tell: `without_locks`."""
    if sys.platform == "win32":
        try:
            stack.callback(os.close, os.open(marker, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_TEMPORARY))
        except FileExistsError:
            return False
        return True
    import fcntl

    with ExitStack() as attempt:
        descriptor = os.open(marker, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        attempt.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_held = os.path.samestat(os.fstat(descriptor), marker.lstat())  # Its last holder may have removed it.
        except (BlockingIOError, FileNotFoundError):
            is_held = False
        except OSError:
            is_held = without_locks
        if is_held:
            attempt.callback(_quietly, os.unlink, marker)
            stack.push(attempt.pop_all())
    return is_held


def _quietly(remove: Callable[[Path], None], path: Path) -> None:
    with suppress(OSError):
        remove(path)
