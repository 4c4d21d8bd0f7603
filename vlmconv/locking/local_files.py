"""The local inputs of a target, as far as they can be checked without deriving its bytes."""

import hashlib
import os
from pathlib import Path

from vlmconv.core.files import file_digest
from vlmconv.locking.lockfile import Locked
from vlmconv.locking.manifest import Target
from vlmconv.pipeline.options import locations

_TEXT = (".json", ".txt", ".yaml", ".yml", ".jinja")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth")


def digest_if_present(path: Path) -> str | None:
    return file_digest(path) if path.is_file() else None


def local_digests(target: Target, inputs: list[Path]) -> dict[str, str]:
    """The table `Locked.files`."""
    files = {}
    for option, place in target.local_places().items():
        root = Path(os.path.abspath(place))
        for path in map(Path, map(os.path.abspath, inputs)):
            if path.is_relative_to(root) and path.is_file():
                key = (option / path.relative_to(root)).as_posix()
                files[key] = input_digests(key, path)[0]
    return files


def local_file(target: Target, key: str) -> Path | None:
    """The file that a key of `Locked.files` stands for."""
    option, _, rest = key.partition("/")
    place = target.local_places().get(option)
    return place and (place.parent if rest and place.is_file() else place) / rest


def is_settings(key: str) -> bool:
    return key == "metadata" or key.endswith(_TEXT)


def input_digests(key: str, path: Path) -> list[str]:
    """The digest to record, then others that mean the same input: git may check text out with either line ending."""
    if not (is_settings(key) and path.is_file()):
        return list(filter(None, [digest_if_present(path)]))
    stored = path.read_bytes()
    plain = stored.replace(b"\r\n", b"\n")
    return [hashlib.sha256(form).hexdigest() for form in (plain, plain.replace(b"\n", b"\r\n"), stored)]


def absent_weights(target: Target, locked: Locked) -> list[Path]:
    """The target's local checkpoints and adapters that do not exist, or are folders without weights."""
    places = [target.source, *locations(target.options.get("base")), *locations(target.options.get("lora"))]
    # An absent folder such as models/tower reads as a hub id, but the lock has no commit for it.
    paths = [
        target.folder / place if isinstance(place, str) else Path(place)
        for place in places
        if not isinstance(place, str) or not any(repository in place for repository in locked.commits)
    ]
    return [path for path in paths if not path.is_file() and not any(map(_is_weights, path.glob("*")))]


def _is_weights(path: Path) -> bool:
    return path.suffix in _WEIGHTS and path.name != "training_args.bin" and path.is_file()
