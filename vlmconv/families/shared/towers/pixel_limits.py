"""The limits that processors of dynamic-size towers put on an input's area, as keys."""

from collections.abc import Iterable

from vlmconv.conversion.converter import Job
from vlmconv.core.config import Config
from vlmconv.mmproj.metadata import Value, boolean, u32
from vlmconv.projectors.graphs.dynamic import PIXEL_KEYS, TRAINED_VIDEO_KEYS, WHOLE_VIDEO_KEY, Limits


def size_defaults(least: int, most: int) -> dict[str, int]:
    """transformers calls the limits edges, although they count pixels."""
    return {"size.shortest_edge": least, "size.longest_edge": most}


def pixel_limits(processor: Config, size_only: bool = False) -> Limits:
    """The older `min_pixels` and `max_pixels` win over `size`, except in processors that know `size_only`."""

    def limit(edge: str, older: str) -> int:
        return processor.integer(*[edge] if size_only else [older, edge, f"size.{older}"])

    return limit("size.shortest_edge", "min_pixels"), limit("size.longest_edge", "max_pixels")


def limit_keys(limits: Limits, names: Iterable[str] = PIXEL_KEYS) -> dict[str, Value]:
    return dict(zip(names, map(u32, limits), strict=True))


def video_keys(job: Job, defaults: Limits, all_frames: bool) -> dict[str, Value]:
    """What `tokens` needs to count a video as in training. The runtime reads none of it."""
    processor = Config(job.checkpoint.processor("video"), job.reading).with_defaults(size_defaults(*defaults))
    if processor.switch("cap_pixels_per_frame", False):
        return {}
    limits = pixel_limits(processor, size_only=all_frames)
    return {**limit_keys(limits, TRAINED_VIDEO_KEYS), WHOLE_VIDEO_KEY: boolean(all_frames)}


def require_cells(processor: Config, patch_size: int) -> None:
    """Refuse a processor that cuts other patches than the tower takes: it belongs to another model."""
    processor.require("patch_size", patch_size, why=f"the tower's patches have a side of {patch_size}")
    processor.require("merge_size", 2, why="the tower merges 2x2 patches")
