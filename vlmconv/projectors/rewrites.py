"""Changes to an mmproj's tensors that leave its results as they are."""

from collections.abc import Mapping
from typing import TypeVar

from vlmconv.core.tensor import Tensor
from vlmconv.mmproj.metadata import Metadata
from vlmconv.projectors.conformance import swapped_blocks
from vlmconv.projectors.graphs import graphs_of

T = TypeVar("T", bound=Tensor)


def ffn_input_layers(tensors: Mapping[str, Tensor], block: str) -> dict[str, Tensor]:
    """The tensors of a block's FFN whose first axis runs over its hidden units."""
    names = (f"{block}.ffn_{layer}.{part}" for layer in ("up", "gate") for part in ("weight", "bias"))
    return {name: tensors[name] for name in names if name in tensors}


def pad_ffn(tensors: Mapping[str, Tensor], block: str, width: int) -> dict[str, Tensor]:
    """The tensors of a block's FFN, widened with zeros. Exact, since the new columns of `ffn_down` are zero."""
    padded = {name: tensor.pad_first(width) for name, tensor in ffn_input_layers(tensors, block).items()}
    return {**padded, f"{block}.ffn_down.weight": tensors[f"{block}.ffn_down.weight"].pad_last(width)}


def as_loaded(metadata: Metadata, tensors: Mapping[str, T]) -> dict[str, T]:
    """Tensors by the names that the loader takes them for. Early files have `ffn_up` and `ffn_down` reversed."""
    named = dict(tensors)
    for graph in graphs_of(metadata, tensors):
        for block in swapped_blocks(graph) if graph.has("embedding_length") else ():
            if graph.shape(f"{block}.ffn_down.weight", 2)[0] == graph.width:
                continue  # Square, so nothing tells which way round it was meant.
            for part in ("weight", "bias"):
                up, down = f"{block}.ffn_up.{part}", f"{block}.ffn_down.{part}"
                named.pop(up, None)
                named.pop(down, None)
                named |= {new: tensors[old] for old, new in ((up, down), (down, up)) if old in tensors}
    return named
