"""bitsandbytes: 4-bit codes into a stored table with a scale per block, and int8 with a scale per row."""

from math import prod
from typing import Any

import numpy as np

from vlmconv.core.tensor import Array
from vlmconv.core.text import quoted
from vlmconv.sources.history import Grid
from vlmconv.sources.quantized.layer import FLOATS, Layer, Rows, Unpacked, raw
from vlmconv.sources.stored_tensor import STORAGE


def four_bit(layer: Layer) -> Unpacked:
    kind = "fp4" if layer.has("weight.quant_state.bitsandbytes__fp4") else "nf4"
    state = _state(layer, f"weight.quant_state.bitsandbytes__{kind}")
    shape, block = state["shape"], state["blocksize"]
    width, blocks = prod(shape[1:]), -(-prod(shape) // block)
    packed = layer.part("weight", ("U8", "I8", *FLOATS))  # Sharded training stores the bytes under a float type.
    if packed.size * STORAGE[packed.dtype].itemsize != -(-prod(shape) // 2):
        raise layer.refusal(f"has {packed.size:,} packed values, which does not fit its recorded shape {shape}")
    is_nested = "nested_blocksize" in state
    table = layer.part("weight.quant_map", FLOATS, [16])
    absmax = layer.part("weight.absmax", ["U8"] if is_nested else FLOATS, [blocks])
    nested = []
    if is_nested:
        nested.append(layer.part("weight.nested_quant_map", FLOATS, [256]))
        nested.append(layer.part("weight.nested_absmax", FLOATS, [-(-blocks // state["nested_blocksize"])]))

    def load() -> Rows:
        octets, values = raw(packed).reshape(-1).view(np.uint8), table.numpy()
        pairs = np.stack([values.repeat(16), np.tile(values, 16)], axis=1)  # The high half of a byte comes first.
        if nested:
            outer = nested[1].numpy()[np.arange(blocks) // state["nested_blocksize"]]
            scales = nested[0].numpy()[raw(absmax)] * outer + np.float32(state["nested_offset"])
        else:
            scales = absmax.numpy()

        def rows(first: int, last: int) -> Array:
            start, stop = first * width, last * width
            codes = pairs.take(octets[start // 2 : -(-stop // 2)], axis=0).reshape(-1)[start % 2 :][: stop - start]
            result: Array = codes * scales.take(np.arange(start, stop) // block)
            return result.reshape(-1, width)

        return rows

    return layer.weight(
        Grid(f"bitsandbytes {kind.upper()}", 4, False, block), shape, [packed, table, absmax, *nested], load
    )


def eight_bit(layer: Layer) -> Unpacked:
    weight = layer.part("weight", ["I8"], [None, None])
    absmax = layer.part("SCB", FLOATS, weight.shape[:1])
    if layer.has("weight_format") and raw(layer.part("weight_format", ["U8"])).any():
        raise layer.unsupported("bitsandbytes int8 in the tiled layout of a GPU")

    def load() -> Rows:
        codes, scales = raw(weight), absmax.numpy()[:, None]
        return lambda first, last: codes[first:last] * scales[first:last] * np.float32(1 / 127)

    return layer.weight(Grid("bitsandbytes int8", 8, True, weight.shape[1]), weight.shape, [weight, absmax], load)


def _state(layer: Layer, part: str) -> dict[str, Any]:
    """The shape and the block sizes, which are stored as the bytes of a small JSON text."""
    state = layer.json(part)
    shape = state.get("shape")
    sizes = [*shape, state.get("blocksize"), state.get("nested_blocksize", 1)] if isinstance(shape, list) else []
    has_offset = "nested_blocksize" not in state or type(state.get("nested_offset")) is float
    if len(sizes) < 4 or not has_offset or not all(type(size) is int and 0 < size < 1 << 31 for size in sizes):
        raise layer.refusal(f"has a damaged {part}: {quoted(state)}")
    return state
