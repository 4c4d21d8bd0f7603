"""SigLIP with a 2x2 merger part of the way up and another at the end, run on an overview and slices.

llama.cpp: `mtmd_graph_minicpmv4_6` in models/minicpmv.cpp.
"""

from collections.abc import Iterator

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Layout, Slot, graph
from vlmconv.projectors.graphs.geometry import Size
from vlmconv.projectors.graphs.slicing import POSITION_SIDE, Sliced, Slicer, Views, merger_views, slice_parts

#: The tokens whose embeddings are the rows of `v.tok_embd_sep`.
SEPARATORS = ("</image>", "<slice>", "</slice>", "\n")

# The runtime numbers a prompt's images from 0.
_START = "<image_id>0</image_id><image>"


@graph("minicpmv4_6")
class MiniCPMV46(Sliced):
    title = "MiniCPM-V 4.6"
    optional_keys = {"projector.scale_factor": "UINT32", "wa_layer_indexes": "INT32[]"}
    placeholders = ("<|image_pad|>", "<|video_pad|>")

    @property
    def scale(self) -> int:
        """4 with both mergers, 2 with the last alone."""
        return self.integer("projector.scale_factor", 4)

    def slots(self) -> Iterator[Slot]:
        width, merged = self.width, 4 * self.width
        yield from parts.siglip(self, POSITION_SIDE**2)
        if self.scale == 4:
            yield from parts.norm("v.vit_merger.ln1", width)
            yield from parts.attention("v.vit_merger", width)
            yield from parts.norm("v.vit_merger.ds_ln", merged)
            yield from parts.linear("v.vit_merger.ds_ffn_up", "inner merger width", merged)
            yield from parts.linear("v.vit_merger.ds_ffn_down", width, "inner merger width")
        yield from parts.norm("mm.input_norm", merged)
        yield from parts.linear("mm.up", "projector width", merged)
        yield from parts.linear("mm.down", OUT, "projector width")

    def faults(self) -> Iterator[str]:
        if self.scale not in (2, 4):
            yield f"projector.scale_factor is {self.scale}, but llama.cpp takes only 2 or 4"
        for block in self.integers("wa_layer_indexes", ())[:1]:
            if not 0 <= block < self.blocks:
                yield f"wa_layer_indexes puts the merger after block {block}, but there are {self.blocks} blocks"

    def image(self, width: int, height: int) -> Layout:
        return self._layout(self.views(width, height))

    def views(self, width: int, height: int) -> Views:
        return merger_views(self.image_size, self._step(), self.most_slices, (width, height))

    def trained_views(self, width: int, height: int) -> Views:
        return Slicer(self.image_size, self.scale * self.patch_size, self.most_slices).trained(width, height)

    def numbered(self, marker: str, index: int) -> str:
        return marker.replace("<image_id>0<", f"<image_id>{index}<")

    def trained_image(self, width: int, height: int) -> int:
        return self._layout(self.trained_views(width, height)).tokens

    def _step(self) -> int:
        """What the runtime makes a view's sides multiples of, even where the first merger does not run."""
        return 4 * self.patch_size

    def _layout(self, views: Views) -> Layout:
        overview = (_START, self._token_count(views.overview), "</image>")
        slices = slice_parts(views.grid, self._token_count(views.slice))
        return Layout((*overview, *slices), views.canvas, views.grid if slices else None)

    def _token_count(self, size: Size) -> int:
        return size[0] * size[1] // (self.scale * self.patch_size) ** 2


@graph("minicpm_ocr_1_0")
class MiniCPMOCR(MiniCPMV46):
    """The same graph and markers, with views sized as the processor sizes them in either mode."""

    title = "MiniCPM-OCR, MiniCPM-V 4.6 in 4x mode"

    def _step(self) -> int:
        return self.scale * self.patch_size


@graph("minicpmv4_7")
class MiniCPMV47(MiniCPMV46):
    """One run of embeddings holds the whole image: the graph itself appends the embeddings of the markers."""

    title = "MiniCPM-V 4.7"

    def slots(self) -> Iterator[Slot]:
        yield from super().slots()
        yield Slot("v.tok_embd_sep", (len(SEPARATORS), OUT))

    def _layout(self, views: Views) -> Layout:
        marked = super()._layout(views)
        separators = sum(part in SEPARATORS for part in marked.parts)
        return Layout((_START, marked.tokens + separators), marked.size, marked.grid)
