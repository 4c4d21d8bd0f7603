"""The limit that the batch sizes of llama-server and llama-mtmd-cli put on images that are read non-causally."""

from vlmconv.projectors.graphs import Graph, Layout

#: The defaults of -ub and -b. The first is cut to the second.
UBATCH = 512
_BATCH = 2048


def batch_needed(graph: Graph, layout: Layout) -> int | None:
    """The `n_ubatch` that an input needs, if the default is too small for it."""
    longest = max((part for part in layout.parts if isinstance(part, int)), default=0)
    if not graph.non_causal or longest <= UBATCH:
        return None
    # Anything below the encoder's own ceiling would become the ceiling, and so change the size of a large image.
    return max(longest, graph.most_tokens or 0)


def batch_flags(tokens: int) -> tuple[str, ...]:
    return (f"-ub {tokens}", f"-b {tokens}") if tokens > _BATCH else (f"-ub {tokens}",)
