"""A tower with a class token, on an image that is padded to whole cells, and an MLP over each cell.

llama.cpp: `mtmd_graph_inkling2v` in models/inkling2v.cpp.
"""

from collections.abc import Iterator

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Layout, Slot, graph
from vlmconv.projectors.graphs.dynamic import Dynamic, runtime_size
from vlmconv.projectors.graphs.geometry import Size, ceil_div
from vlmconv.projectors.graphs.perception import layer_scales, perception_tower
from vlmconv.projectors.graphs.rotary import rotary_faults


@graph("inkling2v")
class Inkling2(Dynamic):
    title = "Inkling 2"
    required_keys = {"spatial_merge_size": "UINT32"}
    markers = ("<|content_image|>",)
    default_cells = (1, 4096)
    reads_limits = False

    def slots(self) -> Iterator[Slot]:
        yield from perception_tower(self)
        yield from layer_scales(self)
        yield from (Slot(name, (self.width,)) for name in ("v.class_embd", "v.class_position_embd.weight"))
        yield from parts.linear("mm.1", "projector width", self.width * self.merge**2, bias=None)
        yield from parts.linear("mm.2", OUT, "projector width", bias=None)

    def faults(self) -> Iterator[str]:
        yield from rotary_faults(self)
        if self.merge < 2:
            yield "spatial_merge_size is 1, but this graph must merge patches"

    def image(self, width: int, height: int) -> Layout:
        padded, most = self.trained_size(width, height), self.limits[1]
        fits = padded[0] * padded[1] <= most
        return self.layout(padded if fits else runtime_size(width, height, self.step, (0, most)))

    def trained_size(self, width: int, height: int) -> Size:
        return ceil_div(width, self.step) * self.step, ceil_div(height, self.step) * self.step
