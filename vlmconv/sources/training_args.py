"""What a trainer applied before the processor, and recorded only in a file of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

from vlmconv.core.errors import SourceError
from vlmconv.core.text import quoted
from vlmconv.sources import limits
from vlmconv.sources.files import Files

_SWIFT = "args.json"
#: Its early releases do not record their version.
_SWIFT_KEYS = ("swift_version", "template")


def swift_arguments(folders: Sequence[Files]) -> tuple[Mapping[str, Any], str]:
    """Those of the first folder that has them, and their file. Other tools write an `args.json` too, in any form."""
    for files in folders:
        content = files.content(_SWIFT, limits.CONFIG.size).replace(b"\0", b"") if files.has(_SWIFT) else b""
        is_likely = any(f'"{key}"'.encode() in content for key in _SWIFT_KEYS)
        if is_likely and not (arguments := files.json(_SWIFT)).keys().isdisjoint(_SWIFT_KEYS):
            return arguments, files.where(_SWIFT)
    return {}, ""


def swift_max_pixels(folders: Sequence[Files]) -> tuple[int, str] | None:
    """ms-swift's `--max_pixels`, and the file that states it."""
    arguments, where = swift_arguments(folders)
    if (pixels := arguments.get("max_pixels")) is None:
        return None
    if type(pixels) not in (int, float) or not 1 <= pixels < 2**31:
        raise SourceError(f"{where}: max_pixels is {quoted(pixels)}, but must be a number of pixels")
    return int(pixels), where


def pixel_settings(processor: Mapping[str, Any], pixels: int) -> dict[str, int]:
    """The settings, by dotted key, under which the processor alone shrinks images as the trainer did first."""
    size = processor["size"] if isinstance(processor.get("size"), Mapping) else {}
    stated = {**processor, **{f"size.{key}": value for key, value in size.items()}}
    if str(processor.get("image_processor_type")).startswith("Glm"):  # Its limits count an image as two frames.
        pixels *= 2
    # The processor still enlarges an image that is then below its minimum.
    floors = (stated.get(key) for key in ("min_pixels", "size.shortest_edge", "size.min_pixels"))
    limit = max(pixels, next((floor for floor in floors if type(floor) is int), 0))
    keys = [key for key in ("max_pixels", "size.longest_edge", "size.max_pixels") if type(stated.get(key)) is int]
    if not keys and "merge_size" in processor:
        return {"max_pixels": limit}
    return {key: limit for key in keys if limit < stated[key]}
