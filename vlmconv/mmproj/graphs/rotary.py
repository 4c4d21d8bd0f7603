"""What rotary positions along two axes ask of a tower."""

from collections.abc import Iterator

from vlmconv.mmproj.graphs.base import Graph


def rotary_faults(graph: Graph) -> Iterator[str]:
    if (head := graph.width // graph.heads) % 4:
        yield f"a head of {head} values cannot be rotated in pairs along two axes"
