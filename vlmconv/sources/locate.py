"""From what the user typed to the files that it means."""

import os
import posixpath
from collections.abc import Mapping
from pathlib import Path

from vlmconv.core.errors import SourceError, UsageError
from vlmconv.core.text import natural_key, printable, quoted, some
from vlmconv.sources.address import Address, parse_address
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.sources.files import Files, Folder
from vlmconv.sources.neighbours import text_encoder
from vlmconv.sources.weight_files import READABLE, sharded_save, weight_files

Location = str | os.PathLike[str]

_CHECKPOINT_FILES = (".json", *READABLE)


def is_hub_id(source: Location) -> bool:
    """Whether `source` will be looked for on the hub. A path that exists wins, and a Path object is always a path."""
    return _address(source) is not None


def is_known_hub_id(name: str, checkpoint: Checkpoint | None = None) -> bool:
    """Whether a name is that of a repository which `checkpoint` was read from or the hub's cache has. Asks no server.

    A relative path such as `clients/stage1` is spelt like a hub id, so spelling alone must not make a name public.
    """
    if (address := parse_address(name, _CHECKPOINT_FILES)) is None:
        return False
    if checkpoint is not None and address.repository in checkpoint.commits:
        return True
    from huggingface_hub import constants

    return any(Path(constants.HF_HUB_CACHE, f"models--{address.repository.replace('/', '--')}").glob("snapshots/*"))


def names_itself(reference: str, origin: Files) -> bool:
    """Whether the checkpoint that `origin` names is `origin`."""
    if not isinstance(origin, Folder):
        return reference == origin.hub_id
    paths = (start / os.path.expanduser(reference) for start in (origin.folder, origin.folder.parent, Path()))
    return bool(reference) and any(os.path.isdir(path) and path.samefile(origin.folder) for path in paths)


def locate(source: Location, revision: str | None, pins: Mapping[str, str]) -> tuple[Files, str | None]:
    """The files, and the one among them that was named in place of its folder."""
    text = os.fspath(source)
    address = _address(source)
    files, file = _on_hub(address, revision, pins) if address else _on_disk(text, revision)
    if file is None:
        return text_encoder(files) or files, None
    if file.endswith(".gguf") or (files.is_local(file) and files.start(file, 4) == b"GGUF"):
        raise SourceError(
            f"{printable(text)} is a GGUF file, but the source must be the original checkpoint, as a folder or a "
            "hub id. To change the type of an existing mmproj, use `vlmconv quantize`"
        )
    if not file.endswith(_CHECKPOINT_FILES):
        raise SourceError(f"{printable(text)} is not a file of a checkpoint. Name the folder that holds config.json")
    return files, file


def local_folder(reference: str, origin: Files) -> Folder | None:
    """The other folder that a config in `origin` names. A config from the hub cannot point into this machine."""
    if reference and isinstance(origin, Folder):
        for start in (origin.folder, origin.folder.parent, Path()):
            path = start / os.path.expanduser(reference)
            if os.path.isdir(path) and not path.samefile(origin.folder):
                return Folder(path, reference)
    return None


def follow(reference: str, origin: Files, what: str, revision: str | None, pins: Mapping[str, str]) -> Files:
    """The checkpoint that `origin` names or holds."""
    if folder := local_folder(reference, origin):
        return folder
    if not isinstance(origin, Folder) and f"{reference}/config.json" in origin.paths:
        return origin.within(reference)
    if is_hub_id(reference):
        try:
            return locate(reference, revision, pins)[0]
        except SourceError as error:
            raise SourceError(
                f"{what} is {quoted(reference)}: {error}. A local copy can be named with --base"
            ) from None
    raise SourceError(f"{what} is {quoted(reference)}, which is not a folder here or a hub id. Name it with --base")


def no_checkpoint(files: Files) -> SourceError:
    """Says what the folder holds instead of weights."""
    start = f"{printable(files.label)} has no weights (*.safetensors or pytorch_model.bin)"
    held = weight_files(files)
    if ggufs := [path for path in held if path.endswith(".gguf") and "/" not in path]:
        return SourceError(f"{start}, only GGUF files ({some(ggufs, 2)}). The original checkpoint is needed")
    folders = {
        posixpath.dirname(path) for path in files.paths if path.endswith(("/config.json", "/adapter_config.json"))
    }
    if sharded := sharded_save([path for path in held if not path.startswith(tuple(f"{each}/" for each in folders))]):
        return SourceError(f"{start}, only {sharded}")
    if folders:
        return SourceError(f"{start}. Name one of the folders in it: {some(sorted(folders, key=natural_key))}")
    if files.has("adapter_model.safetensors") or files.has("adapter_model.bin"):
        return SourceError(f"{start}, only an adapter whose adapter_config.json is missing")
    if readable := [path for path in held if path.endswith(READABLE)]:
        return SourceError(
            f"{start}, only {some(readable, 3)}. Name the one that holds the model in place of the folder"
        )
    if held:
        return SourceError(f"{start}, only {some(held, 3)}, which cannot be read. The PyTorch checkpoint is needed")
    cached = files.absence(f"the weights of {printable(files.label)}")
    return cached or SourceError(f"{start}. If they are those of another model, name it with --base")


def _address(source: Location) -> Address | None:
    if not isinstance(source, str) or os.path.lexists(source):
        return None
    return parse_address(source, (*_CHECKPOINT_FILES, ".gguf"))


def _on_hub(address: Address, revision: str | None, pins: Mapping[str, str]) -> tuple[Files, str | None]:
    from vlmconv.sources.hub import open_repository

    repository = open_repository(address.repository, pins.get(address.repository) or revision or address.revision)
    if not address.path:
        return repository, None
    if repository.has(address.path):
        folder, file = posixpath.split(address.path)
        return repository.within(folder), file
    if not (files := repository.within(address.path)).paths:
        folders = sorted({path.partition("/")[0] for path in repository.paths if "/" in path}, key=natural_key)
        raise SourceError(
            f"{address.repository} has no folder or file {quoted(address.path)} (folders: {some(folders) or 'none'})"
        )
    return files, None


def _on_disk(text: str, revision: str | None) -> tuple[Files, str | None]:
    path = Path(os.path.expanduser(text))
    if not text or not os.path.exists(path):
        raise SourceError(f"{quoted(text)} is neither a folder that exists nor a hub id of the form owner/name")
    if revision is not None:
        raise UsageError(f"--revision applies to a hub id, but {printable(text)} is a local path")
    return (Folder(path, text), None) if path.is_dir() else (Folder(path.parent), path.name)
