"""FP8 and compressed-tensors: codes times a scale for the tensor, for each row, for each group or for each block."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from vlmconv.sources.quantized.layer import FLOATS, Layer, Rows, Unpacked, group_order, raw, unpack, words_for
from vlmconv.tensor import Array, Floats, Tensor
from vlmconv.text import quoted, shape_text

FP8 = ("F8_E4M3", "F8_E5M2")
_PLAIN_METHODS = ("", "fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "quark")


@cache
def fp8_values(dtype: str) -> Floats:
    """The value of each of the 256 codes."""
    codes = np.arange(256)
    if dtype == "F8_E5M2":  # The high byte of an F16.
        return (codes << 8).astype(np.uint16).view(np.float16).astype(np.float32)
    if dtype == "F8_E8M0":
        return np.where(codes == 255, np.nan, np.ldexp(1.0, codes - 127)).astype(np.float32)
    exponent, fraction = (codes >> 3) & 15, codes & 7
    size = np.where(exponent, np.ldexp(8.0 + fraction, exponent - 10), np.ldexp(1.0 * fraction, -9))
    return np.where(codes & 127 == 127, np.nan, np.where(codes & 128, -size, size)).astype(np.float32)


def unpacked(layer: Layer) -> Unpacked:
    """One FP8 or int8 code per element."""
    weight = layer.part("weight", (*FP8, "I8"), [None, None])
    method = str(layer.settings.get("quant_method", "")).lower()
    if method not in _PLAIN_METHODS or (weight.dtype == "I8" and method != "compressed-tensors"):
        raise layer.unsupported(f"{method or 'an unnamed scheme'} ({weight.dtype})")
    _refuse_extras(layer)
    scale = _scale(layer, weight.shape)
    zeros = [layer.part("weight_zero_point", (*FP8, "I8"), scale.shape)] if layer.has("weight_zero_point") else []

    def values(tensor: Tensor, codes: Array) -> Array:
        return codes.astype(np.float32) if tensor.dtype == "I8" else fp8_values(tensor.dtype).take(codes)

    def load() -> tuple[Rows, Array | None]:
        codes = raw(weight)
        return lambda first, last: values(weight, codes[first:last]), values(zeros[0], raw(zeros[0])) if zeros else None

    scheme = "compressed-tensors int8" if weight.dtype == "I8" else "FP8"
    return _scaled(layer, scheme, weight.shape, [weight, *zeros], scale, load)


def packed(layer: Layer) -> Unpacked:
    """Signed integers of up to 8 bits, shifted to be positive and packed along each row."""
    if layer.part("weight_packed").dtype == "U8":
        raise layer.unsupported("4-bit or 6-bit floats (NVFP4, MXFP4 or MXFP6)")
    _refuse_extras(layer)
    words = layer.part("weight_packed", ["I32"], [None, None])
    outputs, inputs = raw(layer.part("weight_shape", ["I32", "I64"], [2])).tolist()
    stated = [scheme.get("num_bits") for scheme in _weight_schemes(layer)]
    widths = [bits for bits in range(1, 9) if bits in stated and (outputs, words_for(inputs, bits)) == words.shape]
    if len(widths) != 1:
        raise layer.refusal(
            f"packs {shape_text((outputs, inputs))} into {shape_text(words.shape)} words, which does not fit "
            f"num_bits {quoted(stated)} of its quantization_config"
        )
    bits, scale = widths[0], _scale(layer, (outputs, inputs))
    zeros = []
    if layer.has("weight_zero_point"):
        is_packed = layer.part("weight_zero_point").dtype == "I32"
        shape = (words_for(outputs, bits), scale.size // outputs) if is_packed else scale.shape
        zeros.append(layer.part("weight_zero_point", ["I32", "I8"], shape))

    def signed(fields: Array, count: int) -> Array:
        return unpack(fields, bits)[:, :count] - np.int16(1 << (bits - 1))

    def load() -> tuple[Rows, Array | None]:
        codes, zero = raw(words), raw(zeros[0]) if zeros else None
        if zero is not None and zeros[0].dtype == "I32":  # Packed down each column.
            zero = signed(zero.T, outputs).T
        return lambda first, last: signed(codes[first:last], inputs), zero

    return _scaled(layer, f"compressed-tensors int{bits}", (outputs, inputs), [words, *zeros], scale, load)


def _scaled(
    layer: Layer,
    scheme: str,
    shape: tuple[int, ...],
    parts: list[Tensor],
    scale: Tensor,
    load_codes: Callable[[], tuple[Rows, Array | None]],
) -> Unpacked:
    grid = scale.shape if len(scale.shape) == 2 else (scale.size, 1)
    order = [layer.part("weight_g_idx", ["I32", "I64"], shape[1:])] if layer.has("weight_g_idx") else []
    height, width = _block(layer, shape, grid)

    def load() -> Rows:
        codes, zero = load_codes()
        scales = (scale.numpy() if scale.dtype in FLOATS else fp8_values("F8_E8M0")[raw(scale)]).reshape(grid)
        columns = group_order(layer, order[0], grid[1]) if order else np.arange(shape[1]) // width

        def rows(first: int, last: int) -> Array:
            def spread(values: Array) -> Array:
                return values.reshape(grid)[np.arange(first, last) // height].take(columns, 1)

            result: Array = codes(first, last) if zero is None else codes(first, last) - spread(zero)
            result = result * spread(scales)
            return result

        return rows

    return layer.weight(scheme, shape, [*parts, scale, *order], load)


def _scale(layer: Layer, shape: tuple[int, ...]) -> Tensor:
    """Whatever its name says, `weight_scale_inv` too is a factor: the inverse of the one that quantized."""
    part = "weight_scale_inv" if layer.has("weight_scale_inv") else "weight_scale"
    return layer.part(part, (*FLOATS, "F8_E8M0"), [], [1], shape[:1], [None, None])


def _block(layer: Layer, shape: tuple[int, ...], grid: tuple[int, ...]) -> tuple[int, int]:
    """The rows and columns that share a scale. The last block may be short, so the config goes before division."""
    schemes = _weight_schemes(layer)
    stated = [layer.settings.get("weight_block_size"), *(scheme.get("block_structure") for scheme in schemes)]
    stated += [[1, scheme["group_size"]] for scheme in schemes if scheme.get("group_size")]
    blocks = [block for block in stated if isinstance(block, list) and [type(side) for side in block] == [int, int]]
    for height, width in (block for block in blocks if min(block) > 0):
        if (-(-shape[0] // height), -(-shape[1] // width)) == grid:
            return height, width
    if grid in ((1, 1), (shape[0], 1)):
        return shape[0] // grid[0], shape[1]
    raise layer.refusal(
        f"has {shape_text(grid)} scales for a weight of {shape_text(shape)}, which fits no block or group size of "
        "its quantization_config"
    )


def _weight_schemes(layer: Layer) -> list[Mapping[str, Any]]:
    groups = layer.settings.get("config_groups")
    listed = [group for group in groups.values() if isinstance(group, Mapping)] if isinstance(groups, Mapping) else []
    return [group["weights"] for group in listed if isinstance(group.get("weights"), Mapping)]


def _refuse_extras(layer: Layer) -> None:
    """What would make plain codes times scales the wrong weight."""
    if layer.has("weight_global_scale") or layer.has("weight_scale_2"):
        raise layer.unsupported("two levels of scales (NVFP4)")
    if layer.settings.get("transform_config"):
        raise layer.unsupported("compressed-tensors and a rotation (transform_config)")
