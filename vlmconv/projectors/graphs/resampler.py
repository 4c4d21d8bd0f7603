"""SigLIP, and learned queries that attend to its patches, run on an overview and slices.

llama.cpp: `mtmd_graph_minicpmv` in models/minicpmv.cpp.
"""

from collections.abc import Iterator

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Layout, Slot, graph
from vlmconv.projectors.graphs.slicing import POSITION_SIDE, Sliced, Slicer, resampler_views, slice_parts

#: The values of `clip.minicpmv_version` that load. The first has markers and a number of queries of its own.
VERSIONS = (2, 3, 4, 5, 6, 100045)
HEAD_WIDTH = 128


@graph("resampler")
class Resampler(Sliced):
    title = "MiniCPM-V 2.5 to 4.5, MiniCPM-o"

    @property
    def version(self) -> int:
        return self.integer("clip.minicpmv_version", 0, minimum=0) or VERSIONS[0]

    @property
    def queries(self) -> int:
        return self.integer("clip.minicpmv_query_num", 0, minimum=0) or (96 if self.version == VERSIONS[0] else 64)

    def slots(self) -> Iterator[Slot]:
        yield from parts.siglip(self, POSITION_SIDE**2)
        yield from parts.linear("resampler.proj", OUT, OUT, bias=False)
        yield Slot("resampler.query", (self.queries, OUT))
        yield Slot("resampler.pos_embed_k", (None, None))  # The loader insists on it, and nothing reads it.
        yield from parts.linear("resampler.kv", OUT, self.width, bias=False)
        for name in ("q", "kv", "post"):
            yield from parts.norm(f"resampler.ln_{name}", OUT)
        for name in ("q", "k", "v", "out"):
            yield from parts.linear(f"resampler.attn.{name}", OUT, OUT)

    def faults(self) -> Iterator[str]:
        if self.version not in VERSIONS:
            yield f"clip.minicpmv_version is {self.version}, but llama.cpp knows only {', '.join(map(str, VERSIONS))}"
        if "resampler.query" in self.tensors and (width := self.shape("resampler.query", 1)[0]) % HEAD_WIDTH:
            yield f"the resampler's width of {width} cannot be divided into llama.cpp's heads of {HEAD_WIDTH}"

    def image(self, width: int, height: int) -> Layout:
        views = resampler_views(self.image_size, self.patch_size, self.most_slices, (width, height))
        overview = ("<image>", self.queries, "</image>")
        if not views.grid[0]:
            return Layout(overview, views.canvas)
        if self.version == VERSIONS[0]:
            slices: list[str | int] = ["<slice>", *slice_parts(views.grid, self.queries, "image"), "</slice>"]
        else:
            slices = slice_parts(views.grid, self.queries)
        return Layout((*overview, *slices), views.canvas, views.grid)

    def trained_image(self, width: int, height: int) -> int:
        views = Slicer(self.image_size, self.patch_size, self.most_slices).trained(width, height)
        return self.queries * len(views.sizes)
