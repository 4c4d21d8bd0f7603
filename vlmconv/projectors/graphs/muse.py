"""Muse's encoders: a tower with attention windows, and stages of causal convolutions on audio samples.

llama.cpp: `mtmd_graph_muse_glimmer` in models/muse-glimmer.cpp and `mtmd_graph_muse_spark_audio` in
models/muse-spark-audio.cpp.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import product

from vlmconv.core.errors import FormatError
from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Graph, Layout, Slot, graph
from vlmconv.projectors.graphs.dynamic import Dynamic
from vlmconv.projectors.graphs.geometry import Size, ceil_div
from vlmconv.projectors.graphs.perception import perception_tower
from vlmconv.projectors.graphs.qwen import rotary_faults

MOST_TOKENS = 4096


@graph("muse-glimmer")
class MuseVision(Dynamic):
    title = "Muse Glimmer, Muse Spark"
    optional_keys = {"spatial_merge_size": "UINT32"}
    markers = ("<|image_start|>", "<|image_end|>")
    placeholders = ("<|image_start|><|patch|><|image_end|>", "<|patch|>", "<|video|>")
    default_cells = (1, MOST_TOKENS)
    reads_limits = False

    def slots(self) -> Iterator[Slot]:
        yield from perception_tower(self)
        yield from parts.norm("v.post_ln", self.width)
        yield from parts.linear("mm.0", "projector width", 4 * self.width, bias=False)
        yield from parts.linear("mm.1", "projector width", "projector width", bias=False)
        yield from parts.linear("mm.2", OUT, "projector width", bias=False)

    def faults(self) -> Iterator[str]:
        return rotary_faults(self)

    def image(self, width: int, height: int) -> Layout:
        return self.layout(self._fitted(width, height, self.limits[1], largest_wins=True))

    def trained_size(self, width: int, height: int) -> Size | None:
        limits = self.trained_limits
        return limits and self._fitted(width, height, limits[1], largest_wins=False)

    def _fitted(self, width: int, height: int, pixels: int, largest_wins: bool) -> Size:
        """Each side is rounded up or down to whole cells, whichever keeps the proportions best.

        Among equals the model's processor takes the first in the order of a Python set.
        """
        most, ideal = pixels // self.step**2, (height / self.step, width / self.step)
        if ideal[0] * ideal[1] > most:
            ratio = ideal[1] / ideal[0]
            ideal = math.sqrt(most / ratio), math.sqrt(most / ratio) * ratio
        grids: Iterable[tuple[int, ...]] = set(product(*((math.floor(side), math.ceil(side)) for side in ideal)))
        if largest_wins:
            grids = sorted(sorted(grids), key=math.prod, reverse=True)
        rows, columns = min(
            (cells for cells in grids if 0 < math.prod(cells) <= most),
            key=lambda cells: abs(cells[0] / cells[1] - height / width),
            default=[max(round(side), 1) for side in ideal],
        )
        return columns * self.step, rows * self.step


@graph("muse-spark-audio", modality="audio")
class MuseAudio(Graph):
    title = "Muse Spark"
    required_keys = {"conv_kernel_size": "UINT32"} | dict.fromkeys(("hidden_sizes", "patch_sizes", "depths"), "INT32[]")
    markers = ("<|soft_audio_start|>", "<|soft_audio_end|>")
    placeholders = ("<|soft_audio_start|><|audio|><|soft_audio_end|>", "<|audio|>")
    sample_rate = 24_000

    @property
    def stages(self) -> list[tuple[int, int, int]]:
        """For each, how many positions it folds into one, its width and its number of blocks."""
        folds, widths, depths = map(self.integers, ("patch_sizes", "hidden_sizes", "depths"))
        if not 0 < len(folds) == len(widths) == len(depths) or min(folds + widths) < 1 or min(depths) < 0:
            raise FormatError("patch_sizes, hidden_sizes and depths need one positive number for each stage")
        if sum(depths) != self.blocks:
            raise FormatError(f"the stages have {sum(depths)} blocks, but block_count is {self.blocks}")
        return list(zip(folds, widths, depths, strict=True))

    def slots(self) -> Iterator[Slot]:
        inputs, first = 1, 0
        for stage, (fold, width, depth) in enumerate(self.stages):
            yield from parts.linear(
                f"a.patch.{stage}", width, fold * inputs, role=Role.MATRIX if stage else Role.PRECISE
            )
            yield from parts.norm(f"a.patch.{stage}.norm", width, bias=False)
            for block in range(first, first + depth):
                yield Slot(
                    f"a.conv1d.{block}.weight", (width, 1, self.integer("conv_kernel_size")), Role.CONVOLUTION_1D
                )
                yield Slot(f"a.conv1d.{block}.bias", (width,))
                yield from parts.norm(f"a.conv1d.{block}.norm", width, bias=False)
                yield from parts.linear(f"a.blk.{block}.ffn_up", f"inner width of block {block}", width)
                yield from parts.linear(f"a.blk.{block}.ffn_down", width, f"inner width of block {block}")
            inputs, first = width, first + depth
        yield from parts.norm("a.pre_ln", inputs, bias=False)
        yield from parts.linear("mm.a.fc", OUT, inputs)
        yield from parts.norm("a.post_ln", OUT, bias=False)

    def faults(self) -> Iterator[str]:
        if self.integer("num_mel_bins") != 1:
            yield "num_mel_bins must be 1, since this graph reads samples"

    def audio(self, samples: int) -> Layout:
        return Layout((self.markers[0], self.trained_audio(samples), self.markers[1]))

    def trained_audio(self, samples: int) -> int:
        return ceil_div(samples, math.prod(fold for fold, _, _ in self.stages))
