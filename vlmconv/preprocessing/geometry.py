"""What a family states about its processor's geometry, and how that statement is found for a file.

Most projector types take one of the `pieces` as it is, in `families/shared/geometry.py`. A family that needs more has
a subclass in its own module `geometry`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeVar

from vlmconv.core.config import Config, Document, SettingsLog
from vlmconv.core.declaration import Difference
from vlmconv.core.discovery import import_all, module_names
from vlmconv.core.errors import UsageError
from vlmconv.core.findings import Findings
from vlmconv.preprocessing.steps import Colour, Filter, Resize, Step
from vlmconv.projectors.graphs import Graph
from vlmconv.projectors.graphs.dynamic import Dynamic
from vlmconv.projectors.graphs.geometry import Size

#: The size of a phone's photograph.
ORDINARY = (4032, 3024)


@dataclass
class Geometry:
    """How one model's processor reshapes an image."""

    #: The encoder as llama.cpp reads it from the file.
    runtime: Any
    #: The same `Graph`, with the keys that the file lacks taken from the source.
    trained: Any
    #: The source's config and image processor. Without a source both are empty, and `has_source` is false.
    config: Config
    processor: Config
    has_source: bool
    #: What shows through a transparent image. None drops the alpha channel, as transformers does for a file.
    background: Colour | None = None

    #: The filter of the published checkpoints. The source's `resample` counts before it.
    usual_filter: ClassVar[Filter] = Filter.BICUBIC
    #: The processor's switches, with the values for which `steps` is written.
    assumes: ClassVar[Mapping[str, bool]] = {"do_resize": True, "do_center_crop": False}

    def steps(self, size: Size) -> Sequence[Step]:
        """What turns an upright image of this size into one that the runtime treats as the model does."""
        raise NotImplementedError

    def remains(self, size: Size) -> Iterable[Difference]:
        """What `steps` cannot fix. A second resize by llama.cpp, or another token count, is found without it."""
        return ()

    def unfollowed(self) -> Iterator[str]:
        """The source's settings that change the pixels in a way that `steps` does not follow."""
        yield from (key for key, value in self.assumes.items() if self.switch(key, value) != value)
        if self.processor.has("pad_size") and self.switch("do_pad", False):
            yield "pad_size"

    def switch(self, key: str, default: bool) -> bool:
        return self.processor.flag(key) if self.processor.has(key) else default

    @property
    def token_limits(self) -> tuple[int, int] | None:
        """Values of --image-min-tokens and --image-max-tokens that suit all of this model's images."""
        limits = self.trained.trained_limits if isinstance(self.trained, Dynamic) else None
        return limits and (max(limits[0] // self.trained.step**2, 1), limits[1] // self.trained.step**2)

    @cached_property
    def filter(self) -> Filter:
        if self.processor.has("resample"):
            return Filter(self.processor.integer("resample", minimum=0, maximum=max(Filter)))
        return self.usual_filter

    @property
    def mean_colour(self) -> Colour:
        """The colour that normalizes to about zero, with which several processors pad."""
        return tuple(int(255 * value) for value in self.trained.metadata["clip.vision.image_mean"].plain()[:3])

    def resize(self, size: Size) -> Resize:
        return Resize(size, self.filter)

    def trained_size(self, size: Size) -> Size:
        """The graph's `trained_size`, which a file from another converter may lack the keys for."""
        trained: Size | None = self.trained.trained_size(*size)
        if trained is None:
            raise UsageError(
                "the file does not hold the image sizes that the model's processor allows; name its checkpoint with "
                "--source"
            )
        return trained


G = TypeVar("G", bound=type[Geometry])

_GEOMETRIES: dict[tuple[str, str | None], type[Geometry]] = {}


def geometry(*projectors: str, family: str | None = None) -> Callable[[G], G]:
    """Register a geometry for these projector types: for files of one `family`, or else for all the others."""

    def add(cls: G) -> G:
        _GEOMETRIES.update({(projector, family): cls for projector in projectors})
        return cls

    return add


def geometry_class(graph: Graph) -> type[Geometry] | None:
    for package in module_names("vlmconv.families"):
        import_all(package, "geometry")
    return _GEOMETRIES.get((graph.projector, graph.family)) or _GEOMETRIES.get((graph.projector, None))


def is_reshaped(graph: Graph) -> bool:
    """Whether `preprocess` does the resizing for this freshly converted encoder, or leaves it to the runtime."""
    cls, empty = geometry_class(graph), Config(Document("", {}), SettingsLog(Findings()))
    return cls is not None and bool(cls(graph, graph, empty, empty, False).steps(ORDINARY))
