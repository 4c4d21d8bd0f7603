"""From what the user typed to the files that it means."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from vlmconv.errors import SourceError, UsageError
from vlmconv.sources.files import Files, Folder
from vlmconv.text import natural_key, printable, quoted, some

Location = str | os.PathLike[str]

_PART = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}"
_HUB_ID = re.compile(rf"(?:https://huggingface\.co/)?(?P<id>{_PART}/{_PART})/?(?:@(?P<revision>\S+))?")
_CHECKPOINT_FILES = (".json", ".safetensors", ".bin", ".pt", ".pth")


def is_hub_id(source: Location) -> bool:
    """Whether `source` will be looked for on the hub. A path that exists wins, and a Path object is always a path."""
    if not isinstance(source, str) or os.path.lexists(source):
        return False
    return bool(_HUB_ID.fullmatch(source)) and not source.endswith((*_CHECKPOINT_FILES, ".gguf"))


def locate(source: Location, revision: str | None, pins: Mapping[str, str]) -> tuple[Files, str | None]:
    """The files, and the one among them that was named in place of its folder."""
    text = os.fspath(source)
    if is_hub_id(source) and (match := _HUB_ID.fullmatch(text)):
        from vlmconv.sources.hub import open_repository

        return open_repository(match["id"], pins.get(match["id"]) or revision or match["revision"]), None
    path = Path(os.path.expanduser(text))
    if not text or not os.path.exists(path):
        raise SourceError(f"{quoted(text)} is neither a folder that exists nor a hub id of the form owner/name")
    if revision is not None:
        raise UsageError(f"--revision applies to a hub id, but {printable(text)} is a local path")
    if path.is_dir():
        return Folder(path, text), None
    folder = Folder(path.parent)
    if folder.read(path.name, 0, min(4, folder.size(path.name))).tobytes() == b"GGUF" or path.suffix == ".gguf":
        raise SourceError(
            f"{printable(text)} is a GGUF file, but the source must be the original checkpoint, as a folder or a "
            "hub id. To change the type of an existing mmproj, use `vlmconv quantize`"
        )
    if not path.name.endswith(_CHECKPOINT_FILES):
        raise SourceError(f"{printable(text)} is not a file of a checkpoint. Name the folder that holds config.json")
    return folder, path.name


def follow(reference: str, origin: Files, what: str, revision: str | None, pins: Mapping[str, str]) -> Files:
    """The checkpoint that a config of `origin` names. A config from the hub cannot point into this machine."""
    if isinstance(origin, Folder):
        for start in (origin.folder, origin.folder.parent, Path()):
            path = start / reference
            if reference and os.path.isdir(path) and not path.samefile(origin.folder):
                return Folder(path, reference)
    if is_hub_id(reference):
        try:
            return locate(reference, revision, pins)[0]
        except SourceError as error:
            raise SourceError(
                f"{what} is {quoted(reference)}: {error}. A local copy can be named with --base"
            ) from None
    raise SourceError(f"{what} is {quoted(reference)}, which is not a folder here or a hub id. Name it with --base")


def no_checkpoint(files: Files) -> SourceError:
    """Says what the place holds instead of weights."""
    start = f"{printable(files.label)} has no weights (*.safetensors or pytorch_model.bin)"
    if ggufs := sorted(name for name in files.names if name.endswith(".gguf")):
        return SourceError(f"{start}, only GGUF files ({some(ggufs, 2)}). The original checkpoint is needed")
    if isinstance(files, Folder):
        inner = [
            path.parent for pattern in ("*/", "snapshots/*/") for path in files.folder.glob(f"{pattern}*config.json")
        ]
        if folders := sorted({str(path.relative_to(files.folder)) for path in inner}, key=natural_key):
            return SourceError(f"{start}. Name one of the folders in it: {some(folders)}")
    if files.has("adapter_model.safetensors") or files.has("adapter_model.bin"):
        return SourceError(f"{start}, only an adapter whose adapter_config.json is missing")
    return SourceError(f"{start}. If they are those of another model, name it with --base")
