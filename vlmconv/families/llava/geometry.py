"""LLaVA's processors crop, stretch or pad, and the file does not tell which."""

from collections.abc import Iterator, Sequence

from vlmconv.declaration import Difference
from vlmconv.families.llava import CLASS_TOKEN, SHIFT, TILE_ORDER
from vlmconv.mmproj.graphs.geometry import Size
from vlmconv.mmproj.graphs.mlp import SHIFT_BLOCK
from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Cropped, padded_to_square, square
from vlmconv.preprocessing.steps import Step, centred


@geometry("mlp")
class Llava(Cropped):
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
        return not self.processor.has("size.height") if self.processor.has("size") else self.is_clip

    def steps(self, size: Size) -> Sequence[Step]:
        if self.runtime.canvases:
            return ()
        margins = [padded_to_square(size, self.mean_colour)] if self.pads else []
        if self.crops:
            return [*margins, *super().steps(margins[0].size if margins else size)]
        side = self.trained.image_size
        stretched = square(self.processor.side("size") if self.processor.has("size") else side)
        return [*margins, self.resize(stretched), centred(stretched, square(side))]

    def remains(self, size: Size) -> Iterator[Difference]:
        if self.is_clip and SHIFT_BLOCK not in self.runtime.workarounds:
            yield SHIFT if self.runtime.workarounds else CLASS_TOKEN
        if self.runtime.canvases:
            yield TILE_ORDER
        elif not self.has_source and size[0] != size[1]:
            taken = "cropped" if self.crops else "stretched"
            explanation = (
                f"the image was {taken}, as is usual, but the file does not tell if this model pads it instead"
            )
            yield Difference("unknown setting", explanation, "Name its checkpoint with --source.")
