"""A folder that appears whole or not at all, with the checksums of its files."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vlmconv.errors import OutputError
from vlmconv.findings import Progress, ProgressCallback
from vlmconv.text import size_text, some
from vlmconv.writing.temporary import temporary_folder

SUMS, MODELFILE, TEMPLATE = "SHA256SUMS", "Modelfile", "chat_template.jinja"
_LISTED = re.compile(rf"^([0-9a-f]{{64}})  ([\w.+-]+\.gguf|{MODELFILE}|{re.escape(TEMPLATE)})$", re.MULTILINE)
_PIECE = 1 << 20


class Staging:
    """The files of a folder, gathered in `path`. What lies in `scratch` is thrown away."""

    def __init__(self, scratch: Path, progress: ProgressCallback | None) -> None:
        self.scratch = scratch
        self.path = scratch / "files"
        self.path.mkdir()
        #: SHA-256 by file name.
        self.digests: dict[str, str] = {}
        self._progress = progress

    def write(self, name: str, text: str) -> None:
        data = text.encode(errors="replace")
        (self.path / name).write_bytes(data)
        self.digests[name] = hashlib.sha256(data).hexdigest()

    def copy(self, source: Path, name: str) -> None:
        digest, size = hashlib.sha256(), source.stat().st_size
        with open(source, "rb") as reader, open(self.path / name, "wb") as writer:
            while data := reader.read(_PIECE):
                digest.update(data)
                writer.write(data)
                if self._progress:
                    self._progress(Progress("copying", writer.tell(), size))
        self.digests[name] = digest.hexdigest()

    def adopt(self, scratch: Path, name: str) -> None:
        """Take in a file that another program wrote."""
        self.digests[name] = _digest(scratch.rename(self.path / name))


def guard_folder(folder: Path, force: bool) -> list[Path]:
    """The files of an earlier export, which the new one replaces. Any other content needs `force`, and is kept."""
    if not os.path.lexists(folder):
        return []
    if not folder.is_dir():
        raise OutputError(f"{folder} is not a folder; choose another --output")
    sums = (folder / SUMS).read_text(errors="replace") if (folder / SUMS).is_file() else ""
    listed = {name: digest for digest, name in _LISTED.findall(sums) if (folder / name).is_file()}
    if not any(name.startswith("mmproj-") for name in listed):
        listed = {}
    unedited = [name for name, digest in listed.items() if name.endswith(".gguf") or _digest(folder / name) == digest]
    earlier = [*unedited, SUMS] if listed else []
    others = sorted(name for name in os.listdir(folder) if name not in earlier and not name.startswith("."))
    if others and not force:
        raise OutputError(
            f"{folder} holds files that no export wrote, or that were edited since: {some(others)}. Choose another "
            "--output, or add --force, which replaces files of the same names and keeps the others"
        )
    return [folder / name for name in earlier]


def check_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(_nearest_folder(folder)).free
    if needed > free:
        raise OutputError(
            f"the export needs about {size_text(needed)} while it runs, but the disk of {folder} has "
            f"{size_text(free)} free. Free some space, or choose another --output"
        )


@contextmanager
def gathering(folder: Path, earlier: list[Path], progress: ProgressCallback | None) -> Iterator[Staging]:
    """Nothing of `folder` changes unless the block succeeds. Then its files move in, and the `earlier` ones go."""
    target = Path(os.path.realpath(folder))
    try:
        with temporary_folder(_nearest_folder(target)) as scratch:
            staging = Staging(scratch, progress)
            yield staging
            staging.write(SUMS, "".join(f"{digest}  {name}\n" for name, digest in sorted(staging.digests.items())))
            if target.exists():
                _move_in(staging, target, earlier)
            else:
                target.parent.mkdir(parents=True, exist_ok=True)
                staging.path.rename(target)
    except OSError as error:
        raise OutputError(f"cannot write {folder}: {error.strerror or error}") from error


def _move_in(staging: Staging, target: Path, earlier: list[Path]) -> None:
    """The checksums come last, so a folder that has the new ones has all its files."""
    if folders := [name for name in staging.digests if (target / name).is_dir()]:
        raise OutputError(f"{target} holds a folder named {some(folders)}; choose another --output")
    for name in staging.digests:
        os.replace(staging.path / name, target / name)
    for path in earlier:
        if path.name not in staging.digests:
            path.unlink(missing_ok=True)


def _nearest_folder(path: Path) -> Path:
    """The folder itself or the nearest that exists above it, which is on the same disk."""
    return next(folder for folder in (path, *path.absolute().parents) if folder.is_dir())


def _digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
