"""The one idea under every place and format: named files whose byte ranges can be read."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from vlmconv.errors import SourceError
from vlmconv.findings import Findings
from vlmconv.sources import limits
from vlmconv.sources.jsonfile import parse_object
from vlmconv.tensor import Bytes
from vlmconv.text import printable

#: A file name, a first byte, and the byte after the last.
Range = tuple[str, int, int]

_LFS_POINTER = b"version https://git-lfs"


class Files(ABC):
    """The files of one checkpoint. Reads are thread-safe."""

    label: str
    name: str

    @property
    @abstractmethod
    def names(self) -> Collection[str]:
        """The files at the top level."""

    @abstractmethod
    def size(self, file: str) -> int:
        """Raises SourceError if the file is missing."""

    @abstractmethod
    def read(self, file: str, start: int, stop: int) -> Bytes:
        """Exactly these bytes."""

    def has(self, file: str) -> bool:
        return file in self.names

    def is_local(self, file: str) -> bool:
        """Whether a look into the file costs next to nothing."""
        return True

    def path(self, file: str) -> Path:
        """The file on this machine, for a reader that cannot work on byte ranges."""
        raise self.missing(file)

    @property
    def commits(self) -> Mapping[str, str]:
        return {}

    def local_inputs(self) -> list[Path]:
        return []

    def review(self, findings: Findings) -> None:  # noqa: B027
        """Report what the user should know about where the files came from."""

    def expect(self, ranges: Iterable[Range]) -> None:  # noqa: B027
        """Learn that these ranges are about to be read in this order, and forget the earlier ones."""

    def where(self, file: str) -> str:
        """The file as messages name it."""
        return printable(f"{self.label.rstrip('/')}/{file}")

    def missing(self, file: str) -> SourceError:
        return SourceError(f"{self.where(file)} is missing. Download or copy the checkpoint again")

    def refuse_pointer(self, file: str, start: bytes) -> None:
        if start.startswith(_LFS_POINTER):
            raise SourceError(
                f"{self.where(file)} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that repository"
            )

    def content(self, file: str, limit: int) -> bytes:
        size = self.size(file)
        if size > limit:
            raise SourceError(f"{self.where(file)} has {size:,} bytes, but the limit is {limit // limits.MIB} MiB")
        raw = self.read(file, 0, size).tobytes()
        self.refuse_pointer(file, raw)
        return raw

    def json(self, file: str, limit: limits.JsonLimit = limits.CONFIG) -> dict[str, Any]:
        return parse_object(self.content(file, limit.size), self.where(file), limit)


class Folder(Files):
    """Files on this machine. Each read opens its own handle, so threads share no position and nothing stays open."""

    def __init__(self, folder: Path, label: str | None = None) -> None:
        self.folder = Path(os.path.abspath(folder))
        self.label = str(folder) if label is None else label
        self.name = _short_name(self.folder)
        self._first_seen: dict[str, tuple[int, int]] = {}

    @cached_property
    def names(self) -> Collection[str]:
        try:
            with os.scandir(self.folder) as entries:
                # A dangling link is listed, so that it is reported and not taken for an optional file that is absent.
                return {entry.name for entry in entries if not entry.name.startswith(".") and not entry.is_dir()}
        except OSError as error:
            raise SourceError(f"cannot list {printable(self.label)}: {error.strerror}") from None

    def has(self, file: str) -> bool:
        return file in self.names if "/" not in file else os.path.isfile(self.folder / file)

    def path(self, file: str) -> Path:
        self.size(file)
        return self.folder / file

    def size(self, file: str) -> int:
        path = self.folder / file
        if not os.path.isfile(path):  # Also keeps a pipe from blocking the run.
            if os.path.islink(path):
                raise SourceError(f"{self.where(file)} is a link to a missing file, {printable(os.readlink(path))}")
            raise SourceError(f"{self.where(file)} is not a regular file") if self.has(file) else self.missing(file)
        return self._unchanged(file, path.stat())

    def read(self, file: str, start: int, stop: int) -> Bytes:
        buffer = np.empty(stop - start, np.uint8)
        rest = buffer.data
        try:
            with open(os.path.join(self.folder, file), "rb", buffering=0) as handle:
                handle.seek(start)
                while rest and (count := handle.readinto(rest)):
                    rest = rest[count:]
                self._unchanged(file, os.fstat(handle.fileno()))
        except OSError as error:
            raise SourceError(f"cannot read {self.where(file)}: {error.strerror}") from None
        if rest:
            raise SourceError(f"{self.where(file)} ends before byte {stop:,}. Download or copy it again")
        return buffer

    def local_inputs(self) -> list[Path]:
        return [self.folder / file for file in sorted(self._first_seen)]

    def _unchanged(self, file: str, status: os.stat_result) -> int:
        """The size. A trainer that saves again meanwhile would otherwise give a mix of two checkpoints."""
        stamp = (status.st_size, status.st_mtime_ns)
        if self._first_seen.setdefault(file, stamp) != stamp:
            raise SourceError(f"{self.where(file)} changed while it was being read. Wait until it is written")
        return status.st_size


def _short_name(folder: Path) -> str:
    """A snapshot in the hub's cache is named after its commit; the model's name stands two levels up."""
    if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--"):
        return folder.parent.parent.name.split("--")[-1]
    return folder.name or "model"
