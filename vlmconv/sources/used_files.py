"""What a conversion takes from the folder of a source or of an adapter."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from vlmconv.sources.base_overlay import has_encoder
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.sources.discovery import CONFIG, PROJECTOR_ONLY, Discovery, discover
from vlmconv.sources.files import Files
from vlmconv.sources.locate import no_checkpoint
from vlmconv.sources.lora.adapter import ADAPTER_CONFIG, adapter_files
from vlmconv.sources.names import sounds_like_encoder
from vlmconv.sources.quantized import Dequantized
from vlmconv.sources.stored_checkpoint import StoredCheckpoint
from vlmconv.sources.weight_files import READABLE


@dataclass(frozen=True)
class UsedFiles:
    files: Files
    #: The weight files that are read.
    taken: Sequence[str]
    #: Whether the user named a weight file, and so chose it over the others.
    is_chosen: bool = False
    is_adapter: bool = False
    #: Whether its config is that of a text model alone, so that its trainer never held a tower.
    is_text_model: bool = False
    #: Files that the model's own code passes over, though they may hold other values.
    ignored_by_model: Collection[str] = ()


def open_folder(
    files: Files, chosen: str | None, has_base: bool
) -> tuple[StoredCheckpoint, tuple[UsedFiles, ...], bool]:
    """The source, its folder's used files, and whether its text weights are passed over for being MLX's.

    A single file among others that have nothing to do with it has no folder.
    """
    found, is_mlx = discover(files, chosen), False
    saved = StoredCheckpoint(files, found)
    if found.has_other_names and files.has(ADAPTER_CONFIG) and adapter_files(files) and not _is_whole_model(saved):
        found = Discovery(found.config_file)
        saved = StoredCheckpoint(files, found)
    elif is_mlx := has_base and saved.is_mlx_text_model():  # Its embeddings, too, must come from the base.
        saved = StoredCheckpoint(files, Discovery(found.config_file))
    if _is_weights(chosen) and not files.has(CONFIG) and not files.has(ADAPTER_CONFIG):
        return saved, (), is_mlx
    config = saved.config()
    folder = UsedFiles(
        files,
        found.taken,
        _is_weights(chosen),
        is_text_model=config.found and not has_encoder(config.data),
        # LLaVA's own checkpoints keep a projector file beside the full weights.
        ignored_by_model=[PROJECTOR_ONLY] if "mm_vision_tower" in config.data else [],
    )
    return saved, (folder,), is_mlx


def open_model(files: Files, saved: StoredCheckpoint | None = None) -> Checkpoint:
    """A base, as it is stored."""
    model = Dequantized(saved or StoredCheckpoint(files, discover(files)))
    if not model.config().found and not model.processor("image").found and not model.tensors:
        raise no_checkpoint(files)
    return model


def with_adapter(folders: Sequence[UsedFiles], files: Files, chosen: str | None) -> tuple[UsedFiles, ...]:
    """A folder that is both the source and an adapter stays one entry."""
    by_location = {folder.files.location: folder for folder in folders}
    own = by_location.get(files.location, UsedFiles(files, [], _is_weights(chosen)))
    taken = [*own.taken, *adapter_files(files)]
    by_location[files.location] = replace(own, taken=taken, is_adapter=own.is_adapter or not own.taken)
    return tuple(by_location.values())


def _is_weights(chosen: str | None) -> bool:
    return chosen is not None and chosen.endswith((*READABLE, ".index.json"))


def _is_whole_model(saved: StoredCheckpoint) -> bool:
    """Whether it has a config, a tower and a text model, and so is more than what was trained beside an adapter."""
    return saved.config().found and len({sounds_like_encoder(name) for name in saved.tensors if ".0." in name}) == 2
