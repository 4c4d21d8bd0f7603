"""A plain tower at a dynamic size, and a convolutional projector that adds begin, end and newline embeddings.

llama.cpp: `mtmd_graph_hunyuanvl` in models/hunyuanvl.cpp.
"""

from collections.abc import Iterator

from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Graph, Slot, graph
from vlmconv.projectors.graphs.dynamic import PIXEL_KEYS, Dynamic, pixel_fallbacks
from vlmconv.projectors.graphs.geometry import Size
from vlmconv.projectors.graphs.qwen import merge_faults, resized_table

_BAR, _LOW = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
_BEGIN, _END, _ROW = (f"<{_BAR}hy_place{_LOW}holder{_LOW}no{_LOW}{number}{_BAR}>" for number in (100, 101, 102))


@graph("hunyuanvl")
class HunyuanVL(Dynamic):
    title = "HunYuan-VL"
    optional_keys = {**PIXEL_KEYS, "spatial_merge_size": "UINT32"}
    markers = (_BEGIN, _END)
    placeholders = (_BEGIN + _ROW + _END,)
    multi_axis_positions = True
    default_cells = (256, 16_384)
    fallbacks = pixel_fallbacks(default_cells)

    def with_token_flags(self, least: int | None, most: int | None) -> Graph:
        """Here a key counts before its flag."""
        fixed = [self.has(key) for key in PIXEL_KEYS]
        return super().with_token_flags(None if fixed[0] else least, None if fixed[1] else most)

    def slots(self) -> Iterator[Slot]:
        width, first, second = self.width, "width of mm.0", "width of mm.2"
        yield from parts.patch_embedding(self)
        yield resized_table(self)
        yield from parts.blocks(self)
        yield from parts.norm("mm.pre_norm", width, bias=False)
        yield Slot("mm.0.weight", (first, width, 2, 2), Role.CONVOLUTION)
        yield Slot("mm.0.bias", (first,))
        yield Slot("mm.2.weight", (second, first, 1, 1), Role.CONVOLUTION)
        yield from (Slot(name, (second,)) for name in ("mm.2.bias", "v.image_newline"))
        yield from parts.linear("mm.model.fc", OUT, second)
        yield from (Slot(name, (OUT,)) for name in ("mm.image_begin", "mm.image_end", "mm.post_norm.weight"))
        yield Slot("v.view_seperator", (OUT,), required=False)  # Loaded, but never used.

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        yield from merge_faults(self)  # The graph takes any, but the runtime aborts when it lays out the tokens.

    def token_count(self, size: Size) -> int:
        return (size[0] // self.step + 1) * (size[1] // self.step) + 2
