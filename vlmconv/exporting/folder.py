"""Writing a folder so that it is always the old export, the new one, or plainly incomplete."""

import filecmp
import hashlib
import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from vlmconv.core.errors import OutputError
from vlmconv.core.files import file_digest
from vlmconv.core.findings import Findings, Progress, ProgressCallback
from vlmconv.core.text import size_text, some
from vlmconv.exporting.layout import INCOMPLETE, MMPROJ_PREFIX, SUMS, listed_files, sums_text
from vlmconv.sources import Checkpoint
from vlmconv.sources.files import Folder
from vlmconv.writing import ledger
from vlmconv.writing.temporary import taking_turns, temporary_folder

_PIECE = 1 << 20
_INCOMPLETE_TEXT = b"`vlmconv export` stopped while it replaced the files of this folder. Run it again.\n"
#: The files of a checkpoint that decide its text model.
_DECISIVE = re.compile(
    r".*\.(safetensors|bin|pth?|model|jinja)|merges\.txt"
    r"|((adapter_|generation_)?config|params|args|.*token.*|vocab|tekken|chat_template)\.json"
)


class Staging:
    """The new files of a folder, gathered in `path`. What lies in `scratch` is thrown away."""

    def __init__(self, scratch: Path, progress: ProgressCallback | None) -> None:
        self.scratch = scratch
        self.path = scratch / "files"
        self.path.mkdir()
        #: SHA-256 by file name, in the order of writing.
        self.digests: dict[str, str] = {}
        self._progress = progress

    def write(self, name: str, text: str) -> None:
        data = text.encode(errors="replace")
        (self.path / name).write_bytes(data)
        self.digests[name] = hashlib.sha256(data).hexdigest()

    def copy(self, source: Path, name: str, *, header: bytes = b"", start: int = 0) -> None:
        """`header` takes the place of the bytes before `start`."""
        digest, size = hashlib.sha256(header), source.stat().st_size
        with open(source, "rb") as reader, open(self.path / name, "wb") as writer:
            writer.write(header)
            reader.seek(start)
            while data := reader.read(_PIECE):
                digest.update(data)
                writer.write(data)
                if self._progress:
                    self._progress(Progress("copying", reader.tell(), size))
        self.digests[name] = digest.hexdigest()

    def adopt(self, scratch: Path, name: str) -> None:
        """Take in a file that another program wrote."""
        self.digests[name] = file_digest(scratch.rename(self.path / name))


@dataclass(frozen=True)
class Earlier:
    """What becomes of the files of an earlier export of the same source."""

    #: SHA-256 by name: the text models of other types, which stay a part of the folder.
    kept: Mapping[str, str]
    removed: tuple[str, ...]


@dataclass(frozen=True)
class Destination:
    """The folder to write. Without `force` it may hold only an untouched export of the same `origin`."""

    path: Path
    origin: str
    force: bool
    #: May lie in the folder too.
    depfile: Path | None = None

    def own_files(self) -> list[str]:
        """The names of what an export of this origin wrote. Raises OutputError if the folder holds anything else."""
        if not os.path.lexists(self.path):
            return []
        if not self.path.is_dir():
            raise OutputError(f"{self.path} is not a folder; choose another --output")
        depfile = self.depfile and os.path.realpath(self.depfile)
        try:
            paths = [self.path / name for name in sorted(os.listdir(self.path)) if not name.startswith(".")]
        except OSError as error:
            raise OutputError(f"cannot list {self.path}: {error.strerror}; choose another --output") from error
        paths = [path for path in paths if os.path.realpath(path) != depfile]
        others = [path for path in paths if not self._is_own(path)]
        if others and not self.force:
            is_recorded = all(map(ledger.is_unchanged, others))
            held = "another run's files" if is_recorded else "edited files, or files that vlmconv has no record of"
            raise OutputError(
                f"{self.path} holds {held}: {some(path.name for path in others)}. "
                "Choose another --output, or add --force, which replaces files of the same names and keeps the others"
            )
        return [path.name for path in paths if path not in others and path.name != INCOMPLETE]

    def earlier(self, version: str, text_files: Collection[str], findings: Findings) -> Earlier:
        """A text model goes only for a new one: of the same name, or of a source that has changed since."""
        own = self.own_files()
        models = [n for n in own if n.endswith(".gguf") and not n.startswith(MMPROJ_PREFIX) and n not in text_files]
        rest = tuple(name for name in own if name not in models)
        if not models or ledger.is_from(self.path / SUMS, self.origin + version):
            return Earlier({name: digest for name, digest in listed_files(self.path).items() if name in models}, rest)
        if text_files:
            findings.note(f"the new text model replaces {some(models)}, as the source has changed since that export")
            return Earlier({}, tuple(own))
        if not self.force:
            raise OutputError(
                f"{self.path} holds {some(models)}, and the source has changed since that export, so a new mmproj "
                "may not belong with it. Leave out --no-text-model, or choose another --output"
            )
        return Earlier({}, rest)

    def check_space(self, needed: int) -> None:
        free = shutil.disk_usage(self.nearest_folder).free
        if needed > free:
            raise OutputError(
                f"the export needs about {size_text(needed)} while it runs, but the disk of {self.path} has "
                f"{size_text(free)} free. Free some space, or choose another --output"
            )

    @property
    def nearest_folder(self) -> Path:
        """The folder itself or the nearest that exists above it, which is on the same disk."""
        target = self.path.resolve()
        return next(folder for folder in (target, *target.parents) if folder.is_dir())

    @contextmanager
    def staging(self, progress: ProgressCallback | None) -> Iterator[Staging]:
        """The folder stays as it is unless the block calls `commit`."""
        try:
            with temporary_folder(self.nearest_folder) as scratch:
                yield Staging(scratch, progress)
        except OSError as error:
            raise OutputError(f"cannot write {self.path}: {error.strerror or error}") from error

    def commit(self, staging: Staging, earlier: Earlier, version: str, inputs: Sequence[Path]) -> dict[str, str]:
        """Put the staged files in place. Returns the SHA-256 of each file of the folder."""
        digests, target = {**earlier.kept, **staging.digests}, self.path.resolve()
        staging.write(SUMS, sums_text(digests))
        if target.exists():
            with taking_turns(target / SUMS):
                own = self.own_files()  # Minutes may have passed since the first look.
                removed = [name for name in earlier.removed if name in own and not is_input(target / name, inputs)]
                self._exchange(staging, _arriving(staging, target, inputs), removed)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            staging.path.rename(target)
            for name in staging.digests:
                ledger.record(target / name, self.origin)
        ledger.record(target / SUMS, self.origin + version)
        return digests | staging.digests

    def _exchange(self, staging: Staging, arriving: Sequence[str], removed: Sequence[str]) -> None:
        """Old files move out, their checksums first; new ones move in, their checksums last. A failure undoes it."""
        target, aside = self.path.resolve(), staging.scratch / "old"
        aside.mkdir()
        leaving = [name for name in dict.fromkeys([SUMS, *removed, *arriving]) if os.path.lexists(target / name)]
        moves = [(target / name, aside / name) for name in leaving]
        moves += [(staging.path / name, target / name) for name in arriving]
        for name in arriving:
            _sync(staging.path / name)
        was_incomplete = (marker := target / INCOMPLETE).exists()
        marker.write_bytes(_INCOMPLETE_TEXT)
        _sync_folder(target)
        done = []
        try:
            for old, new in moves:
                os.replace(old, new)
                done.append((old, new))
                if new.parent == target:
                    ledger.record(new, self.origin)
        except BaseException as error:
            for was, now in reversed(done):
                os.replace(now, was)
                if was.name in removed and was.name != SUMS:
                    ledger.record(was, self.origin)
            if not was_incomplete:
                marker.unlink()
            if not isinstance(error, OSError):
                raise
            raise OutputError(
                f"cannot replace {self.path / moves[len(done)][0].name}: {error.strerror or error}. The folder is as "
                "it was; stop any server that has the file open, or choose another --output"
            ) from error
        _sync_folder(target)
        marker.unlink()

    def _is_own(self, path: Path) -> bool:
        if not path.is_file():
            return False
        if path.name == INCOMPLETE:
            return path.stat().st_size <= len(_INCOMPLETE_TEXT) and _INCOMPLETE_TEXT.startswith(path.read_bytes())
        return ledger.is_unchanged(path) if path.name == SUMS else ledger.is_from(path, self.origin)


def source_version(checkpoint: Checkpoint) -> str:
    """Changes when the checkpoint is saved again. A model in memory may have changed at any time."""
    stamps: list[object] = [sorted(checkpoint.commits.items())]
    for files in checkpoint.folders:
        if isinstance(files, Folder):
            paths = (files.folder / name for name in sorted(files.names) if _DECISIVE.fullmatch(name))
            stamps += [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists()]
        elif not files.commits:
            stamps.append(os.urandom(8))
    return repr(stamps)


def is_input(path: Path, inputs: Sequence[Path]) -> bool:
    return path.exists() and any(map(path.samefile, inputs))


def _arriving(staging: Staging, target: Path, inputs: Sequence[Path]) -> list[str]:
    """The staged files, but for those that are there already as an input, such as an adapter's own template."""
    if folders := [name for name in staging.digests if (target / name).is_dir()]:
        raise OutputError(f"{target} holds a folder named {some(folders)}; choose another --output")
    present = [name for name in staging.digests if is_input(target / name, inputs)]
    for name in present:
        if not filecmp.cmp(target / name, staging.path / name, shallow=False):
            raise OutputError(f"{target / name} is an input of this run; choose another --output")
    return [name for name in staging.digests if name not in present]


def _sync(path: Path) -> None:
    with open(path, "rb+") as file:
        os.fsync(file.fileno())


def _sync_folder(path: Path) -> None:
    with suppress(OSError):  # Windows and some shares cannot.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
