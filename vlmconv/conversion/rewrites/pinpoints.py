"""`image_grid_pinpoints`, which llama.cpp reads for every projector type, as a way to steer its resizing."""

from collections.abc import Iterable

from vlmconv.conversion.converter import AnyConverter
from vlmconv.conversion.workarounds import Workaround
from vlmconv.mmproj.metadata import Value, i32s
from vlmconv.projectors.graphs.header import EMPTY_PINPOINT, PINPOINTS, full_key

STRETCHED = Workaround(
    "empty-pinpoint",
    "wrote a grid pinpoint of 0x0, so that llama.cpp stretches an image to one view as the model's processor does",
)


def set_pinpoints(metadata: dict[str, Value], sizes: Iterable[tuple[int, int]]) -> None:
    metadata[full_key("vision", PINPOINTS)] = i32s(side for size in sizes for side in size)


def stretch_to_one_view(converter: AnyConverter, metadata: dict[str, Value]) -> bool:
    """Apply `STRETCHED`, and say whether --runtime allowed it.

    A pinpoint selects the tiling preprocessor. An empty one leaves only its overview, which is a bicubic stretch.
    """
    if suits := STRETCHED.suits(converter.job.runtime):
        set_pinpoints(metadata, [EMPTY_PINPOINT])
        converter.apply(STRETCHED)
    return suits
