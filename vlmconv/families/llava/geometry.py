"""LLaVA's processors crop, stretch or pad, and the file does not tell which."""

from collections.abc import Iterator, Sequence

from vlmconv.core.declaration import Difference
from vlmconv.families.llava import CLASS_TOKEN, SHIFT, TILE_ORDER
from vlmconv.preprocessing.geometry import Geometry, geometry
from vlmconv.preprocessing.pieces import other_sizes, padded_to_square, square
from vlmconv.preprocessing.steps import Frame, Step
from vlmconv.projectors.graphs.geometry import Size
from vlmconv.projectors.graphs.mlp import CLASS_ROW_LAST


@geometry("mlp")
class Llava(Geometry):
    """LLaVA-NeXT's images stay as they are: llama.cpp cuts the model's tiles, and no input mends their order."""

    @property
    def is_clip(self) -> bool:
        return "v.class_embd" in self.runtime.tensors

    @property
    def pads(self) -> bool:
        kind, processor = self.processor.get("image_processor_type"), self.processor
        by_processor = str(kind).startswith("LlavaImageProcessor") and processor.get("do_pad") is True
        return by_processor or self.config.get("image_aspect_ratio") == "pad"

    @property
    def crops(self) -> bool:
        if self.processor.has("size"):
            return not self.processor.has("size.height")
        return self.is_clip and not self.runtime.stretches

    def steps(self, size: Size) -> Sequence[Step]:
        if self.runtime.canvases:
            return ()
        steps: list[Step] = [padded_to_square(size, self.mean_colour)] if self.pads else []
        size, side = steps[0].size if steps else size, self.trained.image_size
        if self.switch("do_resize", True):
            steps.append(self.resize(size := self._resized(size)))
        if not self._has_crop:  # The model then takes only an image of the tower's size.
            return [*steps, self.resize(square(side))]
        # The crop's spare line is cut from the end, but the spare line of a margin comes first.
        return [*steps, Frame(square(side), (-((size[0] - side) // 2), -((size[1] - side) // 2)))]

    def unfollowed(self) -> Iterator[str]:
        if self.runtime.canvases or self._has_crop:
            yield from other_sizes(self, "crop_size")
        if self.runtime.canvases or not self._has_crop:
            yield from other_sizes(self, "size")
        if not (self.runtime.canvases or self._has_crop):
            yield from ["do_center_crop"] if self.crops and not self.pads else []
            yield from [] if self.switch("do_resize", True) else ["do_resize"]
        if self.processor.has("size.longest_edge", "size.max_height"):
            yield "size"
        if self.processor.has("pad_size") and self.switch("do_pad", False) and not self.pads:
            yield "pad_size"

    def remains(self, size: Size) -> Iterator[Difference]:
        if self.is_clip and not self.runtime.added_blocks:
            yield SHIFT if CLASS_ROW_LAST in self.runtime.workarounds else CLASS_TOKEN
        if self.runtime.canvases:
            yield TILE_ORDER
        elif not self.has_source and not self.runtime.stretches and size[0] != size[1]:
            taken = "cropped" if self.crops else "stretched"
            explanation = (
                f"the image was {taken}, as is usual, but the file does not tell if this model pads it instead"
            )
            yield Difference("unknown setting", explanation, "Name its checkpoint with --source.")

    @property
    def _has_crop(self) -> bool:
        return self.switch("do_center_crop", not str(self.processor.get("image_processor_type")).startswith("Siglip"))

    def _resized(self, size: Size) -> Size:
        processor, side = self.processor, self.trained.image_size
        if not self.crops:
            stated = processor.has("size")
            return (processor.integer("size.width"), processor.integer("size.height")) if stated else square(side)
        key = next((key for key in ("size.shortest_edge", "size") if isinstance(processor.get(key), int)), None)
        short = processor.integer(key) if key else side
        return int(short * size[0] / min(size)), int(short * size[1] / min(size))
