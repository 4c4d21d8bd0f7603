"""Named changes that make up for a fault of the runtime. A file lists its own under `vlmconv.workarounds`."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from vlmconv.core.tensor import Tensor, compute
from vlmconv.mmproj.metadata import Value, strings
from vlmconv.projectors.conformance import swapped_blocks
from vlmconv.projectors.graphs import Graph
from vlmconv.projectors.requirements import KNOWN_TO_NEED_FAULT, NEEDS_FAULT, NEEDS_NEW_BUILD, WORKAROUNDS
from vlmconv.projectors.rewrites import pad_ffn

RUNTIMES = ("current", "legacy", "plain")


@dataclass(frozen=True)
class Workaround:
    name: str
    #: Shown as a warning if the file is then right only in runtimes that have the fault, else as a note.
    effect: str
    needs_the_fault: bool = False
    #: It uses a key that older builds do not read, such as `attention.head_dim`.
    needs_a_new_build: bool = False

    def suits(self, runtime: str) -> bool:
        """Whether to apply it under this value of --runtime."""
        return runtime != "plain" and not (runtime == "legacy" and self.needs_a_new_build)


def recorded(workarounds: Collection[Workaround]) -> dict[str, Value]:
    """The keys that name a file's workarounds and what they need from llama.cpp."""
    names = {
        WORKAROUNDS: {each.name for each in workarounds},
        NEEDS_FAULT: {each.name for each in workarounds if each.needs_the_fault} - KNOWN_TO_NEED_FAULT,
        NEEDS_NEW_BUILD: {each.name for each in workarounds if each.needs_a_new_build},
    }
    return {key: strings(sorted(listed)) for key, listed in names.items() if listed}


FFN_PADDED = Workaround(
    "ffn-padded-against-swap",
    "padded the FFN with zeros, because llama.cpp swaps the layers of an FFN that is as wide as its tower",
)


def pad_against_swap(graph: Graph, tensors: dict[str, Tensor]) -> bool:
    """Widen each FFN that the loader would swap; exact in any runtime. Says whether there was one."""
    blocks = swapped_blocks(graph)
    for block in blocks:
        tensors.update(pad_ffn(tensors, block, graph.width + 32))
    return bool(blocks)


def class_row_last(table: Tensor) -> Tensor:
    """A position table for a graph that appends the class token, which the model puts first."""
    return compute(lambda rows: np.roll(rows, -1, axis=-2), table.shape, f"{table.origin}, row 0 last", table)
