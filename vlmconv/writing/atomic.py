"""Replaces a file only if that loses nothing of the user's, and only once its successor is complete."""

import filecmp
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from vlmconv.core.errors import OutputError
from vlmconv.writing import ledger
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
    """The bytes reach the disk before they take the name, so a power cut leaves the old text or the new."""
    with replacing(path) as temporary, open(temporary, "wb") as file:
        file.write(text.encode("utf-8", "surrogateescape"))
        file.flush()
        os.fsync(file.fileno())


@dataclass(frozen=True)
class Output:
    """A file to write. Without `force` it replaces only what vlmconv wrote there and nobody has changed since."""

    path: Path
    force: bool = False
    #: What the file is made from, such as the real path of its input.
    origin: str = ""
    #: Whether the user named the file. If vlmconv chose the name, the earlier file must be of the same `origin` too.
    named: bool = True
    #: The flag that chooses another place, and how to replace the file all the same.
    flag: str = "--output"
    override: str = "replace it with --force"

    def check(self, size: int | None = None) -> None:
        """Refuse before the work. A file of the new one's `size` may equal it, so it is compared afterwards."""
        if (refusal := self._refusal()) and not (self.path.is_file() and self.path.stat().st_size == size):
            raise refusal

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """As `replacing`. An equal file is always replaced, since that loses nothing."""
        with replacing(self.path) as temporary:
            yield temporary
            if (refusal := self._refusal()) and not filecmp.cmp(temporary, self.path, shallow=False):
                raise refusal
        ledger.record(self.path, self.origin)

    def _refusal(self) -> OutputError | None:
        try:
            status = self.path.stat()
        except OSError:
            return None
        if not stat.S_ISREG(status.st_mode):
            return OutputError(f"{self.path} is not a regular file; choose another {self.flag}")
        if self.force or not status.st_size or ledger.is_from(self.path, self.origin):
            return None
        if not ledger.is_unchanged(self.path):
            reason = "exists, and vlmconv has no record of writing it as it is now"
        elif not self.named:
            reason = "exists, and was made from another input"
        else:
            return None
        return OutputError(f"{self.path} {reason}; choose another {self.flag}, or {self.override}")
