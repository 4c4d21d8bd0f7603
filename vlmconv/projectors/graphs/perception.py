"""The blocks of the Perception Encoder and of towers like it."""

from collections.abc import Iterator

from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import Graph, Slot
from vlmconv.projectors.graphs.qwen import resized_table


def layer_scales(graph: Graph, required: bool = True) -> Iterator[Slot]:
    for block in parts.block_names(graph):
        yield from (Slot(f"{block}.ls{number}.weight", (graph.width,), required=required) for number in (1, 2))


def perception_tower(graph: Graph, fused: bool = False) -> Iterator[Slot]:
    """Without layer scales and a last norm, which only some have."""
    yield from parts.patch_embedding(graph, bias=False)
    yield resized_table(graph)
    yield from parts.norm("v.pre_ln", graph.width)
    yield from parts.blocks(graph, fused=fused)
