"""The geometries that many processors have. A family takes one as it is, or overrides a part of it."""

from collections.abc import Iterator, Sequence

from vlmconv.core.declaration import Difference
from vlmconv.preprocessing.geometry import Geometry
from vlmconv.preprocessing.steps import Colour, Filter, Frame, Step, centred
from vlmconv.projectors.graphs.geometry import Size

RESIZED_TWICE = Difference("resized twice", "llama.cpp resizes the reshaped image again, which softens it a little")
OVERVIEW = Difference(
    "overview", "llama.cpp makes the overview from the reshaped image, so it is resized twice, and a little softer"
)


class Untouched(Geometry):
    """The runtime does what the processor does, or else nothing that is done beforehand brings it nearer."""

    @property
    def runtime_filter(self) -> Filter:
        return self.usual_filter

    def steps(self, size: Size) -> Sequence[Step]:
        return ()

    def remains(self, size: Size) -> Iterator[Difference]:
        if self.filter != self.runtime_filter:
            ours, theirs = self.runtime_filter.name.lower(), self.filter.name.lower()
            yield Difference("resize filter", f"llama.cpp resizes with the {ours} filter, and the model with {theirs}")


class Unknown(Untouched):
    """For a projector type whose family states no geometry."""

    def remains(self, size: Size) -> Iterator[Difference]:
        explanation = "vlmconv does not know this model's processor, so the image was only turned upright and flattened"
        yield Difference("unknown processor", explanation)


class Stretched(Geometry):
    """To the tower's square, whatever the proportions."""

    def steps(self, size: Size) -> Sequence[Step]:
        return [self.resize(square(self.trained.image_size))]

    def unfollowed(self) -> Iterator[str]:
        yield from super().unfollowed()
        yield from other_sizes(self, "size")


class Letterboxed(Geometry):
    """The longer side is scaled to the tower's, the shorter one is rounded, and margins make the square."""

    assumes = {**Geometry.assumes, "do_pad": True}

    @property
    def fill(self) -> Colour:
        return self.mean_colour

    @property
    def shortest_side(self) -> int:
        return 1

    def steps(self, size: Size) -> Sequence[Step]:
        side = self.trained.image_size
        width, height = (max(round(length * (side / max(size))), self.shortest_side) for length in size)
        return [self.resize((width, height)), centred((width, height), square(side), self.fill)]

    def unfollowed(self) -> Iterator[str]:
        yield from super().unfollowed()
        yield from other_sizes(self, "size")


class Resized(Geometry):
    """Stretched to the graph's `trained_size`: whole cells within limits of area, say."""

    def steps(self, size: Size) -> Sequence[Step]:
        return [self.resize(self.trained_size(size))]


class Tiled(Geometry):
    """Stretched over the tiles of the graph's `trained_size`, with an overview of the original beside several.

    The runtime letterboxes. So an image that has just the proportions of its tiles is best left as it is.
    """

    def steps(self, size: Size) -> Sequence[Step]:
        canvas = self.trained_size(size)
        fits = size[0] * canvas[1] == size[1] * canvas[0] and self.runtime.image(*size).size == canvas
        return () if fits and self._has_overview(size) and self.filter is Filter.BICUBIC else [self.resize(canvas)]

    def remains(self, size: Size) -> Iterator[Difference]:
        if self._has_overview(size) and self.steps(size):
            yield OVERVIEW

    def _has_overview(self, size: Size) -> bool:
        return max(self.trained_size(size)) > int(self.trained.image_size)


def other_sizes(geometry: Geometry, key: str) -> list[str]:
    """The parts of a size among the processor's settings that are not the tower's."""
    parts = (key, f"{key}.height", f"{key}.width", f"{key}.shortest_edge")
    stated = {part: value for part in parts if isinstance(value := geometry.processor.get(part), int | float)}
    return [part for part, value in stated.items() if value != geometry.trained.image_size]


def square(side: int) -> Size:
    return side, side


def padded_to_square(size: Size, fill: Colour) -> Frame:
    return centred(size, square(max(size)), fill)
