"""CLIP or SigLIP, read after chosen blocks, and a two-layer MLP; run on one view, or on tiles and an overview.

llama.cpp: `mtmd_graph_llava` in models/llava.cpp.
"""

from collections.abc import Iterator

from vlmconv.core.errors import FormatError
from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Graph, Layout, Slot, graph
from vlmconv.projectors.graphs.geometry import MAX_TILES, Size, best_fit, ceil_div

#: The workaround that moves only the class token's position embedding.
CLASS_ROW_LAST = "llava-class-row-last"
#: The workaround that moves the token itself, in two added blocks.
CLASS_TOKEN_FIRST = "llava-class-token-first"
#: Files from vlmconv 0.1 moved it in one added block of a widened tower.
SHIFT_BLOCK = "llava-shift-block"
#: False if the model takes its tiles whole, where most stitch them, cut the padding and end each row with a newline.
STITCHES = "vlmconv.processor.stitch_tiles"

_HIDDEN = "projector width"


@graph("mlp")
class Mlp(Graph):
    title = "LLaVA"
    swaps_ffn = True

    @property
    def feature_layers(self) -> list[int]:
        """After how many blocks each feature is taken, in the order in which they are joined."""
        return sorted({layer for layer in self.integers("feature_layer", ()) if layer >= 0}) or [self.blocks - 1]

    @property
    def view_side(self) -> int:
        """The tokens along one side of a view."""
        return self.side

    @property
    def added_blocks(self) -> int:
        """How many blocks put the class token first."""
        return 2 if CLASS_TOKEN_FIRST in self.workarounds else int(SHIFT_BLOCK in self.workarounds)

    def slots(self) -> Iterator[Slot]:
        added = [f"v.blk.{index}." for index in range(self.added_blocks)]
        slots = parts.kept_precise(self._slots(), *added)
        if CLASS_TOKEN_FIRST not in self.workarounds:
            return slots
        per_head = self.side**2 + 1, self.head_dim
        tables = {f"{block}attn_{part}.bias": per_head for block in added for part in "qkv"}
        tables["v.patch_embd.bias"] = self.side**2, self.width
        tables["v.blk.1.attn_out.bias"] = self.side**2 + 1, self.width
        return parts.with_tables(slots, tables | {"v.position_embd.weight": per_head})

    def _slots(self) -> Iterator[Slot]:
        width, has_class = self.width, "v.class_embd" in self.tensors
        yield from parts.patch_embedding(self, bias=None)
        yield Slot("v.class_embd", (width,), required=False)
        yield Slot("v.position_embd.weight", (self.side**2 + has_class, width), Role.LOOKUP)
        yield from parts.norm("v.pre_ln", width, required=False)
        yield from parts.blocks(self)
        yield from parts.norm("v.post_ln", width, required=False)
        yield from parts.linear("mm.0", _HIDDEN, width * len(self.feature_layers))
        if "mm.3.weight" in self.tensors:  # Its presence selects the projector of Yi-VL.
            yield from (*parts.norm("mm.1", _HIDDEN), *parts.linear("mm.3", OUT, _HIDDEN), *parts.norm("mm.4", OUT))
        else:
            yield from parts.linear("mm.2", OUT, _HIDDEN)
        yield Slot("v.image_newline", (OUT,), required=False)

    def faults(self) -> Iterator[str]:
        if self.feature_layers[-1] > self.blocks:
            yield f"feature layer {self.feature_layers[-1]} lies beyond the {self.blocks} blocks"
        for width, height in self.canvases:
            if width % self.image_size or height % self.image_size:
                yield f"the grid pinpoint {width}x{height} is not a whole number of tiles of {self.image_size} pixels"

    def image(self, width: int, height: int) -> Layout:
        tile, tokens_per_view = self.image_size, self.side**2
        if not self.canvases or max(width, height) <= tile:
            return Layout((tokens_per_view,), (tile, tile))
        canvas = best_fit(width, height, self.canvases)
        columns, rows = self._grid(canvas)
        return Layout((tokens_per_view,) * (columns * rows + 1), canvas, (columns, rows))

    def trained_image(self, width: int, height: int) -> int:
        if not self.canvases:
            return self.view_side**2
        return self.stitched_tokens(width, height, _trained_canvas(width, height, self.canvases))

    def stitched_tokens(self, width: int, height: int, canvas: Size) -> int:
        """The tokens that the model makes of an overview and of the tiles of this canvas."""
        overview = self.view_side**2
        columns, rows = (count * self.view_side for count in self._grid(canvas))
        if not self.flag(STITCHES, True):
            return overview + columns * rows
        if width / height > columns / rows:
            rows = _unpadded(rows, height * (columns / width))
        else:
            columns = _unpadded(columns, width * (rows / height))
        return overview + rows * (columns + 1)

    def _grid(self, canvas: Size) -> Size:
        columns, rows = (ceil_div(side, self.image_size) for side in canvas)
        if columns * rows > MAX_TILES:
            raise FormatError(f"the grid pinpoint {canvas[0]}x{canvas[1]} has more than {MAX_TILES} tiles")
        return columns, rows


def _trained_canvas(width: int, height: int, canvases: list[Size]) -> Size:
    """The rule of `best_fit`, which the model's processor works in float64."""

    def merit(canvas: Size) -> tuple[int, int]:
        scale = min(canvas[0] / width, canvas[1] / height)
        return min(int(width * scale) * int(height * scale), width * height), -canvas[0] * canvas[1]

    return max(canvases, key=merit)


def _unpadded(cells: int, filled: float) -> int:
    """What is left of a side when equally many empty cells are cut from both ends."""
    return cells - (cells - int(round(filled, 7))) // 2 * 2
