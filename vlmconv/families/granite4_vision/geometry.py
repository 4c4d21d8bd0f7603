"""llama.cpp cuts Granite 4 Vision's tiles as the processor does."""

from collections.abc import Iterator

from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Untouched, other_sizes


@geometry("granite4_vision")
class Granite4Vision(Untouched):
    def unfollowed(self) -> Iterator[str]:
        """Resizing and cropping apply to finished tiles, and change nothing while their sizes are the tower's."""
        yield from (*other_sizes(self, "size"), *other_sizes(self, "crop_size"))
