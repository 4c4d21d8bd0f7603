"""FP8 and compressed-tensors: codes times a scale for the tensor, for each row, for each group or for each block."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from vlmconv.core.tensor import Array, Floats, Tensor, widen
from vlmconv.core.text import quoted, shape_text
from vlmconv.sources.history import Grid
from vlmconv.sources.quantized.layer import FLOATS, Layer, Rows, Unpacked, group_order, raw, unpack, words_for

FP8 = ("F8_E4M3", "F8_E5M2")
_PLAIN_METHODS = ("", "fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "quark")
#: The names of a weight's scale. Whatever its name says, the first too is a factor: the inverse of the quantizer's.
SCALES = ("weight_scale_inv", "weight_scale", "scale_weight")
_COMFY_FORMATS = {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
_SAMPLE = 1 << 16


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
    """One FP8 or int8 code per element, which may have been widened to a float type."""
    _refuse_extras(layer)
    declared = _comfy_type(layer)
    weight = layer.part("weight", (*FP8, *FLOATS, "U8" if declared else "I8"), [None, None])
    method = str(layer.settings.get("quant_method", "")).lower()
    if method not in _PLAIN_METHODS or (weight.dtype == "I8" and method != "compressed-tensors"):
        raise layer.unsupported(f"{method or 'an unnamed scheme'} ({weight.dtype})")
    scale = _scale(layer, weight.shape)
    zeros = []
    if layer.has("weight_zero_point"):
        zeros.append(layer.part("weight_zero_point", (*FP8, *FLOATS, "I8"), scale.shape))

    def values(tensor: Tensor, codes: Array) -> Array:
        dtype = declared if tensor.dtype == "U8" else tensor.dtype
        return fp8_values(dtype).take(codes) if dtype in FP8 else widen(codes, dtype)

    def load() -> tuple[Rows, Array | None]:
        codes = raw(weight)
        return lambda first, last: values(weight, codes[first:last]), values(zeros[0], raw(zeros[0])) if zeros else None

    widened = f"codes stored as {weight.dtype}, with their scales" if weight.dtype in FLOATS else "FP8"
    scheme = "compressed-tensors int8" if weight.dtype == "I8" else widened
    return _scaled(layer, Grid(scheme, 8, weight.dtype == "I8"), weight.shape, [weight, *zeros], scale, load)


def holds_codes(layer: Layer) -> bool:
    """Whether a weight of a float type still lacks the scale beside it.

    Casting a quantized model leaves codes; calibrating or decompressing one leaves the weight itself. The config is
    the same for both, but codes are few distinct numbers and fill their range, while a weight is a few hundred
    times its scale at most.
    """
    weight, scale = layer.part("weight"), layer.part(_scale_part(layer), (*FLOATS, "F8_E8M0"))
    scales = scale_values(scale)
    if np.all(scales == 1):
        return False
    if layer.has("scale_weight"):  # ComfyUI applies it whatever the type.
        return True
    values = weight.floats(0, min(weight.size, _SAMPLE))
    largest = np.abs(values).max()
    is_fp8 = any(np.isin(values, fp8_values(dtype)).all() for dtype in FP8)
    if (is_fp8 and largest >= 32) or (largest and np.array_equal(values, np.rint(values))):
        return True
    is_calibrated = layer.settings.get("quantization_status") in (
        "initialized",
        "calibration",
        "frozen",
        "decompressed",
    )
    if is_calibrated or not largest or 1 <= largest / np.abs(scales).max() <= 512:
        return False
    if is_fp8:
        return True
    raise layer.unsupported(f"a {_scale_part(layer)} beside floats that may or may not include it")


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

    levels = Grid(f"compressed-tensors int{bits}", bits, True)
    return _scaled(layer, levels, (outputs, inputs), [words, *zeros], scale, load)


def _scaled(
    layer: Layer,
    levels: Grid,
    shape: tuple[int, ...],
    parts: list[Tensor],
    scale: Tensor,
    load_codes: Callable[[], tuple[Rows, Array | None]],
) -> Unpacked:
    grid = scale.shape if len(scale.shape) == 2 else (scale.size, 1)
    order = [layer.part("weight_g_idx", ["I32", "I64"], shape[1:])] if layer.has("weight_g_idx") else []
    height, width = block_size(layer, shape, grid)

    def load() -> Rows:
        codes, zero = load_codes()
        scales = scale_values(scale).reshape(grid)
        columns = group_order(layer, order[0], grid[1]) if order else np.arange(shape[1]) // width

        def rows(first: int, last: int) -> Array:
            def spread(values: Array) -> Array:
                return values.reshape(grid)[np.arange(first, last) // height].take(columns, 1)

            result: Array = codes(first, last) if zero is None else codes(first, last) - spread(zero)
            result = result * spread(scales)
            return result

        return rows

    return layer.weight(replace(levels, group=width), shape, [*parts, scale, *order], load)


def _scale(layer: Layer, shape: tuple[int, ...]) -> Tensor:
    return layer.part(_scale_part(layer), (*FLOATS, "F8_E8M0"), [], [1], shape[:1], [None, None])


def scale_values(scale: Tensor) -> Array:
    return scale.numpy() if scale.dtype in FLOATS else fp8_values("F8_E8M0")[raw(scale)]


def _scale_part(layer: Layer) -> str:
    return next(filter(layer.has, SCALES), "weight_scale")


def _comfy_type(layer: Layer) -> str:
    """The FP8 type that ComfyUI's description of the layer states, if there is one. The codes may be plain bytes."""
    if not layer.has("comfy_quant"):
        return ""
    stated = layer.json("comfy_quant")
    if stated.get("convrot") or (name := str(stated.get("format"))) not in _COMFY_FORMATS:
        raise layer.unsupported(f"ComfyUI's format {quoted(stated, 60)}")
    return _COMFY_FORMATS[name]


def block_size(layer: Layer, shape: tuple[int, ...], grid: tuple[int, ...]) -> tuple[int, int]:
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
        raise layer.unsupported("NVFP4's two levels of scales")
    if layer.settings.get("transform_config"):
        raise layer.unsupported("compressed-tensors and a rotation (transform_config)")
