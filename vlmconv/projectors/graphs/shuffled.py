"""Towers of a fixed size whose patches are merged in squares by a pixel shuffle.

llama.cpp: `mtmd_graph::build_patch_merge_permute` in mtmd-graph.cpp.
"""

from collections.abc import Iterator
from typing import ClassVar

from vlmconv.projectors.graphs.base import Graph


class Shuffled(Graph):
    required_keys = {"projector.scale_factor": "UINT32"}
    least_scale: ClassVar[int] = 1

    @property
    def scale(self) -> int:
        return self.integer("projector.scale_factor", minimum=self.least_scale)

    @property
    def tokens_per_view(self) -> int:
        return (self.side // self.scale) ** 2

    def faults(self) -> Iterator[str]:
        if self.side % self.scale:
            yield f"a side of {self.side} patches cannot be merged in groups of {self.scale}"
