"""Checks an encoder's keys and tensors against its graph. A plan and a finished file get the same checks."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from vlmconv.core.errors import FormatError
from vlmconv.core.tensor import Tensor, with_rank
from vlmconv.core.text import printable, shape_text
from vlmconv.mmproj.reader import MAX_DIMENSIONS
from vlmconv.projectors.graphs import Graph, Slot
from vlmconv.projectors.graphs.base import OUT
from vlmconv.projectors.graphs.header import full_key

_REQUIRED = {
    "embedding_length": "UINT32",
    "attention.head_count": "UINT32",
    "block_count": "UINT32",
    "feed_forward_length": "UINT32",
    "projection_dim": "UINT32",
    "attention.layer_norm_epsilon": "FLOAT32",
}
_REQUIRED_BY_MODALITY = {
    "vision": {"image_size": "UINT32", "patch_size": "UINT32", "image_mean": "FLOAT32[]", "image_std": "FLOAT32[]"},
    "audio": {"num_mel_bins": "UINT32"},
}
_OPTIONAL = {
    "clip.use_gelu": "BOOL",
    "clip.use_silu": "BOOL",
    "clip.minicpmv_version": "INT32",
    "clip.minicpmv_query_num": "UINT32",
    "attention.head_count_kv": "UINT32",
    "attention.head_dim": "UINT32",
    "feature_layer": "INT32[]",
    "image_grid_pinpoints": "INT32[]",
    "max_slice_nums": "UINT32",
}


@dataclass
class Conformance:
    faults: list[str] = field(default_factory=list)
    #: The length found for each named dimension.
    lengths: dict[str, int] = field(default_factory=dict)
    #: The tensors that the graph reads; empty if its keys were too damaged to tell.
    slots: dict[str, Slot] = field(default_factory=dict)

    @property
    def output_width(self) -> int | None:
        return self.lengths.get(OUT)


def check_graph(
    graph: Graph,
    expected: Mapping[str, int] | None = None,
    missing: Callable[[str], str] = lambda name: f"tensor {name} is missing",
) -> Conformance:
    """`expected` fixes named dimensions beforehand; `missing` gives the error message for an absent tensor."""
    result = Conformance(list(_key_faults(graph)), dict(expected or {}))
    if result.faults:
        return result
    try:
        result.faults += [*_value_faults(graph), *graph.faults()]
        result.slots = {slot.name: slot for slot in graph.slots()}
    except FormatError as error:
        result.faults.append(str(error))
    absent = {*_gaps(list(result.slots.values()), graph.tensors)}
    for slot in result.slots.values():
        tensor = graph.tensors.get(slot.name)
        if tensor is not None:
            result.faults += _shape_faults(slot, tensor, result.lengths)
        elif slot.required or slot.name in absent:
            result.faults.append(missing(slot.name))
    return result


def swapped_blocks(graph: Graph) -> list[str]:
    """The blocks whose `ffn_up` and `ffn_down` the loader will exchange."""
    if not graph.swaps_ffn:
        return []
    blocks = [name.removesuffix(".ffn_down.weight") for name in graph.tensors if name.endswith(".ffn_down.weight")]
    return [
        block
        for block in blocks
        if block.startswith(f"{graph.prefix}.blk.") and graph.shape(f"{block}.ffn_down.weight", 1) == (graph.width,)
    ]


def unread_keys(graph: Graph) -> list[str]:
    """The encoder's keys that its graph does not list, and that the runtime therefore ignores."""
    listed = {
        *_REQUIRED,
        *_REQUIRED_BY_MODALITY[graph.modality],
        *_OPTIONAL,
        *graph.required_keys,
        *graph.optional_keys,
    }
    read = {full_key(graph.modality, key) for key in (*listed, "projector_type")}
    return [key for key in graph.metadata if key.startswith(f"clip.{graph.modality}.") and key not in read]


def _key_faults(graph: Graph) -> Iterator[str]:
    required = {**_REQUIRED, **_REQUIRED_BY_MODALITY[graph.modality], **graph.required_keys}
    for short, type_name in {**_OPTIONAL, **graph.optional_keys, **required}.items():
        key = full_key(graph.modality, short)
        value = graph.metadata.get(key)
        if value is None and short in required:
            yield f"key {key} is missing"
        elif value is not None and value.type_name != type_name:
            yield f"key {key} is {value.type_name}, but the runtime reads it as {type_name}"


def _value_faults(graph: Graph) -> Iterator[str]:
    if graph.flag("clip.use_gelu") and graph.flag("clip.use_silu"):
        yield "clip.use_gelu and clip.use_silu are both set"
    if graph.blocks and not graph.has("attention.head_dim") and graph.width % graph.heads:
        yield f"a width of {graph.width} cannot be divided among {graph.heads} heads"
    if graph.modality == "vision":
        mean, std = graph.numbers("image_mean"), graph.numbers("image_std")
        if min(len(mean), len(std)) < 3 or not all(abs(value) > 0 for value in std):
            yield "image_mean and image_std need three values each, and no std may be 0"


def _gaps(slots: Sequence[Slot], tensors: Mapping[str, Tensor]) -> Iterator[str]:
    """Optional tensors that are absent although their siblings in other blocks are there."""
    siblings = defaultdict(list)
    for slot in slots:
        if not slot.required:
            siblings[re.sub(r"\.blk\.\d+\.", ".blk.", slot.name)].append(slot.name)
    for names in siblings.values():
        if any(name in tensors for name in names):
            yield from (name for name in names if name not in tensors)


def _shape_faults(slot: Slot, tensor: Tensor, lengths: dict[str, int]) -> Iterator[str]:
    rank = max(MAX_DIMENSIONS, len(tensor.shape))
    actual = with_rank(tensor.shape, rank)
    wanted = list(with_rank(slot.shape, rank))
    for axis, side in enumerate(wanted):
        wanted[axis] = lengths.setdefault(side, actual[axis]) if isinstance(side, str) else side
    if not tensor.size or any(side not in (None, length) for side, length in zip(wanted, actual, strict=True)):
        implied = shape_text(["any" if side is None else side for side in wanted[rank - len(slot.shape) :]])
        origin = "" if tensor.origin == slot.name else f" (from {printable(tensor.origin)})"
        yield f"{slot.name}{origin} has shape {shape_text(tensor.shape)}, but the settings imply {implied}"
