"""Kanana-V: Qwen2-VL's tower without its merger, and a convolutional projector, the C-Abstractor.

llama.cpp has no graph for this; it runs in PyTorch.
"""

from collections.abc import Iterator

from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Layout, Slot, graph
from vlmconv.projectors.graphs.dynamic import PIXEL_KEYS, at_least, processor_size
from vlmconv.projectors.graphs.pytorch import ACTIVATION, TorchGraph

MERGE = "spatial_merge_size"
HIDDEN = "projector.embedding_length"
STAGE_DEPTH = "projector.block_count"
READOUT_DEPTH = "projector.readout_count"
MAX_DEPTH = 64
TABLE = "mm.position_embd.weight"


@graph("kanana_v")
class KananaV(TorchGraph):
    title = "Kanana-V"
    required_keys = {
        ACTIVATION: "STRING",
        **dict.fromkeys((MERGE, HIDDEN, STAGE_DEPTH, READOUT_DEPTH, *PIXEL_KEYS), "UINT32"),
    }

    @property
    def merge(self) -> int:
        return self.integer(MERGE)

    def stage(self, index: int) -> list[str]:
        """The names of the blocks of the stage before the merge (0) or after it (1)."""
        return [f"mm.stage.{index}.{block}" for block in range(self.integer(STAGE_DEPTH, maximum=MAX_DEPTH))]

    @property
    def readout(self) -> list[str]:
        return [f"mm.readout.{layer}" for layer in range(self.integer(READOUT_DEPTH, maximum=MAX_DEPTH))]

    def slots(self) -> Iterator[Slot]:
        hidden = self.integer(HIDDEN)
        for kernel in parts.patch_embedding(self, bias=False):
            yield from (kernel, kernel._replace(name=f"{kernel.name}.1"))
        yield from parts.blocks(self, fused=True)
        yield from parts.norm("mm.input_norm", self.width, required=False)
        yield Slot(TABLE, (None, self.width), required=False)
        for index, inputs in enumerate((self.width, self.merge**2 * hidden)):
            for block, name in enumerate(self.stage(index)):
                yield from _bottleneck(name, hidden if block else inputs, hidden)
        for layer, name in enumerate(self.readout):
            yield from parts.linear(name, OUT, OUT if layer else hidden)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        yield from self.square_tables(TABLE)
        if self.width % (4 * self.heads):
            yield "rotary positions in two dimensions need a head size that is a multiple of 4"

    def image(self, width: int, height: int) -> Layout:
        step = self.patch_size * self.merge
        limits = self.integer("image_min_pixels"), self.integer("image_max_pixels")
        size = processor_size(*at_least(width, height, step), step, limits)
        return Layout((size[0] * size[1] // step**2,), size)


def _bottleneck(name: str, inputs: int, width: int) -> Iterator[Slot]:
    matrices = {"in": inputs, "out": width} | ({"skip": inputs} if inputs != width else {})
    for part, columns in matrices.items():
        yield from parts.linear(f"{name}.{part}", width, columns, bias=False)
    yield Slot(f"{name}.depthwise.weight", (width, 1, 3, 3), Role.CONVOLUTION)
    for part in (*matrices, "depthwise"):
        yield from parts.norm(f"{name}.{part}_norm", width)
    # These see one vector for a whole image, so their errors do not average out.
    yield from parts.linear(f"{name}.squeeze", round(inputs / 4), width, role=Role.PRECISE)
    yield from parts.linear(f"{name}.excite", width, round(inputs / 4), role=Role.PRECISE)
