"""Named files whose byte ranges can be read: what a folder, a repository and a model in memory all provide."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from vlmconv.core.errors import SourceError
from vlmconv.core.findings import Findings
from vlmconv.core.tensor import Bytes
from vlmconv.core.text import printable
from vlmconv.sources import limits
from vlmconv.sources.jsonfile import parse_object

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

    @property
    def paths(self) -> Collection[str]:
        """The files at any depth, with slashes."""
        return self.names

    @property
    def location(self) -> str:
        """The same text for every spelling of one folder; that of a folder within it continues with a slash."""
        return self.label

    def within(self, folder: str) -> "Files":
        return Subfolder(self, folder) if folder else self

    def parent(self) -> "Files | None":
        return None

    def at_top(self, file: str) -> tuple["Files", str]:
        """The repository that the file is fetched from, and its path there."""
        return self, file

    @property
    def hub_id(self) -> str | None:
        """`owner/name` or `owner/name/folder`, if it was resolved on the hub or in its cache."""
        return None

    def has(self, file: str) -> bool:
        return file in self.names

    def holds(self, entry: str) -> bool:
        """Whether there is a file or a folder of that name."""
        return any(f"{path}/".startswith(f"{entry}/") for path in self.paths)

    def start(self, file: str, count: int) -> bytes:
        """The first bytes of a file, or all of a shorter one."""
        return self.read(file, 0, min(self.size(file), count)).tobytes()

    def is_local(self, file: str) -> bool:
        """Whether a look into the file costs next to nothing."""
        return True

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
        missing = SourceError(f"{self.where(file)} is missing. Download or copy the checkpoint again")
        return self.absence(self.where(file)) or missing

    def absence(self, what: str) -> SourceError | None:
        """The error for something that may exist, if only a cache of these files can be seen."""
        return None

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

    @cached_property
    def paths(self) -> Collection[str]:
        """Within limits, since a dataset or an environment may lie beside a model."""
        paths, folders = list(self.names), [""]
        seen = {os.path.realpath(self.folder)}
        for folder in islice(folders, limits.FOLDERS):
            with suppress(OSError), os.scandir(self.folder / folder) as entries:
                for entry in islice(entries, limits.FOLDER_ENTRIES if folder else None):
                    if entry.name.startswith(".") or entry.name == "site-packages":
                        continue
                    if not entry.is_dir():
                        paths += [folder + entry.name] if folder else []
                    elif folder.count("/") < limits.FOLDER_DEPTH and (real := os.path.realpath(entry)) not in seen:
                        seen.add(real)
                        folders.append(f"{folder}{entry.name}/")
        return paths

    @cached_property
    def location(self) -> str:
        return Path(os.path.realpath(self.folder)).as_posix()

    def within(self, folder: str) -> "Folder":
        return Folder(self.folder / folder, os.path.join(self.label, folder) if folder else self.label)

    def parent(self) -> "Folder":
        return Folder(self.folder.parent)

    def has(self, file: str) -> bool:
        return file in self.names if "/" not in file else os.path.isfile(self.folder / file)

    def holds(self, entry: str) -> bool:
        return os.path.exists(self.folder / entry)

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


class Subfolder(Files):
    """A folder within a repository."""

    def __init__(self, whole: Files, folder: str) -> None:
        self.label, self.name = f"{whole.label}/{folder}", folder.rpartition("/")[2]
        self._whole, self._prefix = whole, f"{folder}/"

    @cached_property
    def paths(self) -> Collection[str]:
        return {path.removeprefix(self._prefix) for path in self._whole.paths if path.startswith(self._prefix)}

    @property
    def names(self) -> Collection[str]:
        return [path for path in self.paths if "/" not in path and not path.startswith(".")]

    def within(self, folder: str) -> Files:
        return Subfolder(self._whole, self._prefix + folder) if folder else self

    def parent(self) -> Files:
        return self._whole.within(self._prefix[:-1].rpartition("/")[0])

    def at_top(self, file: str) -> tuple[Files, str]:
        return self._whole.at_top(self._prefix + file)

    @property
    def hub_id(self) -> str | None:
        return self._whole.hub_id and f"{self._whole.hub_id}/{self._prefix[:-1]}"

    def absence(self, what: str) -> SourceError | None:
        return self._whole.absence(what)

    def has(self, file: str) -> bool:
        return file in self.paths

    def size(self, file: str) -> int:
        return self._whole.size(self._prefix + file)

    def read(self, file: str, start: int, stop: int) -> Bytes:
        return self._whole.read(self._prefix + file, start, stop)

    def is_local(self, file: str) -> bool:
        return self._whole.is_local(self._prefix + file)

    @property
    def commits(self) -> Mapping[str, str]:
        return self._whole.commits

    def review(self, findings: Findings) -> None:
        self._whole.review(findings)

    def expect(self, ranges: Iterable[Range]) -> None:
        self._whole.expect((self._prefix + file, start, stop) for file, start, stop in ranges)


def _short_name(folder: Path) -> str:
    """A snapshot in the hub's cache is named after its commit; the model's name stands two levels up."""
    if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--"):
        return folder.parent.parent.name.split("--")[-1]
    return folder.name or "model"
