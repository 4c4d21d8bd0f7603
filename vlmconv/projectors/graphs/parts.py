"""Groups of tensors that many graphs share. In each, `bias` is True (needed), False (never read) or None (either).

llama.cpp: `mtmd_graph::build_vit` in mtmd-graph.cpp, and the loader in mtmd-model.cpp.
"""

from collections.abc import Iterable, Iterator, Mapping

from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs.base import Dimension, Graph, Slot


def linear(
    name: str,
    outputs: Dimension,
    inputs: Dimension,
    bias: bool | None = True,
    role: Role = Role.MATRIX,
    required: bool = True,
) -> Iterator[Slot]:
    yield Slot(f"{name}.weight", (outputs, inputs), role, required)
    yield from _bias(name, outputs, bias, required)


def norm(name: str, width: Dimension, bias: bool | None = True, required: bool = True) -> Iterator[Slot]:
    yield Slot(f"{name}.weight", (width,), required=required)
    yield from _bias(name, width, bias, required)


def patch_embedding(graph: Graph, bias: bool | None = True) -> Iterator[Slot]:
    yield Slot("v.patch_embd.weight", (graph.width, 3, graph.patch_size, graph.patch_size), Role.CONVOLUTION)
    yield from _bias("v.patch_embd", graph.width, bias, True)


def ffn_width(block: str) -> str:
    """The name of a block's FFN width. Padding makes it differ from `feed_forward_length`, which is only logged."""
    return f"FFN width of {block}"


def block_names(graph: Graph) -> list[str]:
    return [f"{graph.prefix}.blk.{index}" for index in range(graph.blocks)]


def attention(
    block: str, width: int, bias: bool | None = True, fused: bool = False, inner: int | None = None
) -> Iterator[Slot]:
    """`inner` is the width of all heads together, if that is not the tower's."""
    inner = inner or width
    if fused:
        yield from linear(f"{block}.attn_qkv", 3 * inner, width, bias)
    else:
        for part in "qkv":
            yield from linear(f"{block}.attn_{part}", inner, width, bias)
    yield from linear(f"{block}.attn_out", width, inner, bias)


def feed_forward(block: str, width: int, bias: bool | None = True, gated: bool = False) -> Iterator[Slot]:
    yield from linear(f"{block}.ffn_up", ffn_width(block), width, bias)
    if gated:
        yield from linear(f"{block}.ffn_gate", ffn_width(block), width, bias)
    yield from linear(f"{block}.ffn_down", width, ffn_width(block), bias)


def blocks(
    graph: Graph,
    *,
    norm_bias: bool | None = True,
    attention_bias: bool | None = True,
    ffn_bias: bool | None = True,
    fused: bool = False,
    gated: bool = False,
) -> Iterator[Slot]:
    """Ordinary pre-norm transformer blocks."""
    for block in block_names(graph):
        yield from norm(f"{block}.ln1", graph.width, norm_bias)
        yield from attention(block, graph.width, attention_bias, fused, graph.attention_width)
        yield from norm(f"{block}.ln2", graph.width, norm_bias)
        yield from feed_forward(block, graph.width, ffn_bias, gated)


def siglip(graph: Graph, positions: Dimension = 0) -> Iterator[Slot]:
    """A SigLIP tower; its table has a row per patch of the native size unless `positions` says otherwise."""
    yield from patch_embedding(graph)
    yield Slot("v.position_embd.weight", (graph.side**2 if positions == 0 else positions, graph.width))
    yield from blocks(graph)
    yield from norm("v.post_ln", graph.width, required=False)


def qformer_layer(name: str, width: int, context: int) -> Iterator[Slot]:
    """Attention among the queries, attention to tokens of width `context`, and an FFN, each with a norm after it."""
    for kind, inputs in (("self", width), ("cross", context)):
        for part in ("q", "k", "v", "out"):
            yield from linear(f"{name}.{kind}_attn_{part}", width, inputs if part in "kv" else width)
        yield from norm(f"{name}.{kind}_attn_norm", width)
    yield from feed_forward(name, width)
    yield from norm(f"{name}.ffn_norm", width)


def with_tables(slots: Iterable[Slot], tables: Mapping[str, tuple[Dimension, ...]]) -> Iterator[Slot]:
    """The slots, with the biases and gains in `tables` added, or put in place of those of the same name.

    llama.cpp's loader does not check their shapes and its graphs broadcast them, so where the number of tokens is
    fixed they can hold a value for each position. Like all biases and gains, they stay in F32.
    """
    yield from (slot for slot in slots if slot.name not in tables)
    yield from (Slot(name, shape) for name, shape in tables.items())


def kept_precise(slots: Iterable[Slot], *prefixes: str) -> Iterator[Slot]:
    """The slots, with the matrices whose names start so kept from quantization, as those of an added block must be."""
    for slot in slots:
        precise = slot.role is Role.MATRIX and slot.name.startswith(prefixes)
        yield slot._replace(role=Role.PRECISE) if precise else slot


def _bias(name: str, width: Dimension, bias: bool | None, required: bool) -> Iterator[Slot]:
    if bias is not False:
        yield Slot(f"{name}.bias", (width,), required=required and bias is True)
