"""Works out what to do to an image of some size, and what llama.cpp will then make of the result."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

from vlmconv.core.declaration import Difference
from vlmconv.core.errors import UsageError
from vlmconv.core.text import some
from vlmconv.preprocessing.geometry import Geometry
from vlmconv.preprocessing.steps import Step, check_steps
from vlmconv.projectors.batches import batch_flags, batch_needed
from vlmconv.projectors.graphs import Graph
from vlmconv.projectors.graphs.dynamic import Dynamic
from vlmconv.projectors.graphs.geometry import Size

_PROPORTIONS = ((1, 1), (7, 7), (8, 6), (6, 8), (9, 5), (12, 2), (2, 12))


@dataclass(frozen=True)
class Flags:
    """The values of llama.cpp's flags that an image needs; None where the default serves."""

    min_tokens: int | None = None
    max_tokens: int | None = None
    ubatch: int | None = None

    @staticmethod
    def for_all(each: Iterable["Flags"]) -> "Flags":
        listed = list(each)
        return Flags(
            min((flags.min_tokens for flags in listed if flags.min_tokens), default=None),
            max((flags.max_tokens for flags in listed if flags.max_tokens), default=None),
            max((flags.ubatch for flags in listed if flags.ubatch), default=None),
        )

    def words(self) -> tuple[str, ...]:
        named = {"--image-min-tokens": self.min_tokens, "--image-max-tokens": self.max_tokens}
        tokens = (f"{flag} {value}" for flag, value in named.items() if value)
        return (*tokens, *(batch_flags(self.ubatch) if self.ubatch else ()))


@dataclass(frozen=True)
class Shaping:
    steps: tuple[Step, ...]
    size: Size
    #: The image tokens that llama.cpp gives for the result, when it runs with `flags`.
    tokens: int
    flags: Flags
    remains: tuple[Difference, ...]


def shape(geometry: Geometry, size: Size, name: str = "the image") -> Shaping:
    """Refuses an image that would pass through too large a size."""
    steps = tuple(geometry.steps(size))
    check_steps(size, steps, name)
    result = steps[-1].size if steps else size
    least, most = _token_flags(geometry, result, reshaped=bool(steps))
    runtime: Graph = geometry.runtime.with_token_flags(least, most)
    layout, remains = runtime.image(*result), list(geometry.remains(size))
    if keys := some(geometry.unfollowed()):
        remains.append(Difference("processor setting", f"neither llama.cpp nor vlmconv follows this model's {keys}"))
    trained = geometry.trained.trained_image(*size)
    if trained not in (None, layout.tokens):
        remains.append(Difference("token count", f"llama.cpp gives {layout.tokens} tokens, and the model {trained}"))
    elif steps and not remains and layout.size not in (None, result):
        remains.append(Difference("resized again", "llama.cpp resizes the result to {}x{}".format(*layout.size)))
    return Shaping(steps, result, layout.tokens, Flags(least, most, batch_needed(runtime, layout)), tuple(remains))


def flags_for_any(geometry: Geometry) -> Flags:
    """Those that suit every image, as found on sizes from an icon to a 48-megapixel photograph."""
    each = []
    for side, (across, down) in product((1, 20, 300, 1000), _PROPORTIONS):
        with suppress(UsageError):
            each.append(shape(geometry, (side * across, side * down)).flags)
    return Flags.for_all(each)


def _token_flags(geometry: Geometry, size: Size, reshaped: bool) -> tuple[int | None, int | None]:
    """The limits that let a reshaped image pass as it is, or that make the runtime size any other as the model does."""
    runtime, limits = geometry.runtime, geometry.token_limits
    if not isinstance(runtime, Dynamic):
        return None, None
    if reshaped:
        cell, area = runtime.step**2, size[0] * size[1]
        least, most = limits or (area // cell, area // cell)
        flags = (
            min(least, area // cell) if area < runtime.limits[0] else None,
            max(most, area // cell) if area > runtime.limits[1] else None,
        )
    else:
        flags = limits or (None, None)
    return flags if runtime.with_token_flags(*flags).image(*size) != runtime.image(*size) else (None, None)
