"""The head sizes that 2-D RoPE requires.

llama.cpp: `mtmd_graph::build_rope_2d` in mtmd-graph.cpp.
"""

from collections.abc import Iterator

from vlmconv.projectors.graphs.base import Graph


def rotary_faults(graph: Graph) -> Iterator[str]:
    if (head := graph.integer("attention.head_dim", graph.width // graph.heads, minimum=0)) % 4:
        yield f"a head of {head} values cannot be rotated in pairs along two axes"
