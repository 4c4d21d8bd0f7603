"""SigLIP 2 with a resized position table, a pixel shuffle and an MLP. A large image becomes tiles and a thumbnail.

llama.cpp: `mtmd_graph_siglip` in models/siglip.cpp.
"""

from collections.abc import Iterator
from math import isqrt

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Layout, Slot, graph
from vlmconv.projectors.graphs.dynamic import TRAINED_IMAGE_KEYS, Dynamic, Limits, processor_size
from vlmconv.projectors.graphs.geometry import MAX_TILES, Size, closest_grid, tile_grids

#: The runtime's limits of one view, in tokens. No key changes them.
CELLS = (64, 256)
#: The values of `image_resize_algo`, by Pillow's numbers.
FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}
THUMBNAIL = "vlmconv.processor.use_thumbnail"


@graph("lfm2")
class Lfm2(Dynamic):
    title = "LFM2-VL"
    required_keys = {"projector.scale_factor": "UINT32"}
    optional_keys = {
        **dict.fromkeys(("preproc_min_tiles", "preproc_max_tiles", "preproc_tile_size"), "UINT32"),
        "preproc_max_pixels_tolerance": "FLOAT32",
        "image_resize_algo": "STRING",
    }
    fallbacks = {
        "image_resize_algo": "resizes bilinearly, whatever the model's filter",
        "preproc_max_tiles": "cuts a large image into up to 10 tiles, whatever the model's limit",
    }
    markers = ("<|image_start|>", "<|image_end|>", "<|img_thumbnail|>")
    default_cells = CELLS
    reads_limits = False

    @property
    def merge(self) -> int:
        return self.integer("projector.scale_factor", minimum=2)

    @property
    def tile(self) -> int:
        return self.integer("preproc_tile_size", 512)

    @property
    def tile_limits(self) -> tuple[int, int]:
        return self.integer("preproc_min_tiles", 2), self.integer("preproc_max_tiles", 10, maximum=MAX_TILES)

    def slots(self) -> Iterator[Slot]:
        merged = self.width * self.merge**2
        yield from parts.siglip(self, positions=None)
        yield from parts.norm("v.post_ln", self.width)  # Here it is not optional.
        yield from parts.norm("mm.input_norm", merged, required=False)
        yield from parts.linear("mm.1", "projector width", merged)
        yield from parts.linear("mm.2", OUT, "projector width")

    def faults(self) -> Iterator[str]:
        least, most = self.tile_limits
        if least > most:
            yield f"preproc_min_tiles, {least}, is above preproc_max_tiles, {most}"
        if most > 1 and self.tile % self.step:
            yield f"a tile of {self.tile} pixels cannot be cut into cells of {self.step}"
        if self.text("image_resize_algo", "bilinear") not in FILTERS.values():
            yield f"image_resize_algo must be one of {', '.join(FILTERS.values())}"
        if "v.position_embd.weight" in self.tensors:
            positions = self.shape("v.position_embd.weight", 2)[0]
            if isqrt(positions) ** 2 != positions:
                yield f"the {positions} rows of v.position_embd.weight do not form a square grid"

    def image(self, width: int, height: int) -> Layout:
        start, end, thumbnail = self.markers
        whole = processor_size(width, height, self.step, self.limits)
        grid = self._grid(width, height, self.limits)
        if grid is None:
            return Layout((start, self.token_count(whole), end), whole)
        columns, rows = grid
        sequence: list[str | int] = [start]
        for row in range(rows):
            for column in range(columns):
                sequence += [f"<|img_row_{row + 1}_col_{column + 1}|>", self.token_count((self.tile, self.tile))]
        return Layout(
            (*sequence, thumbnail, self.token_count(whole), end), (columns * self.tile, rows * self.tile), grid
        )

    def trained_image(self, width: int, height: int) -> int:
        limits = self.stated_limits(*TRAINED_IMAGE_KEYS) or self.limits
        whole = self.token_count(processor_size(width, height, self.step, limits))
        grid = self._grid(width, height, limits)
        if grid is None:
            return whole
        tiles = grid[0] * grid[1]
        return tiles * self.token_count((self.tile, self.tile)) + whole * (tiles > 1 and self.flag(THUMBNAIL, True))

    def _grid(self, width: int, height: int, limits: Limits) -> Size | None:
        """None for an image that stays whole."""
        sides = [max(round(side / self.step) * self.step, self.patch_size) for side in (width, height)]
        if self.tile_limits[1] == 1 or sides[0] * sides[1] <= limits[1] * self.number(
            "preproc_max_pixels_tolerance", 2
        ):
            return None
        return closest_grid(width, height, self.tile, tile_grids(*self.tile_limits))
