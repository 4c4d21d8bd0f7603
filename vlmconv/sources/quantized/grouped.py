"""AWQ and GPTQ: integers packed into 32-bit words, stored transposed, with a scale and a zero per group of inputs."""

import numpy as np

from vlmconv.core.tensor import Array
from vlmconv.core.text import quoted
from vlmconv.sources.history import Grid
from vlmconv.sources.quantized.layer import FLOATS, Layer, Rows, Unpacked, group_order, raw, unpack, words_for

#: AWQ puts a word's even outputs in its low half and the odd ones in its high half.
_AWQ_FIELDS = np.arange(8).reshape(2, 4).T.reshape(-1)


def awq_or_gptq(layer: Layer) -> Unpacked:
    """Both use the same part names, so only the config tells them, and their relatives, apart."""
    method = str(layer.settings.get("quant_method", "")).lower()
    if method == "awq":
        return _awq(layer)
    if method == "gptq":
        return _gptq(layer)
    if not method:
        raise layer.refusal("is packed, but config.json has no quantization_config that says how")
    raise layer.unsupported(method)


def _awq(layer: Layer) -> Unpacked:
    version = str(layer.settings.get("version") or layer.settings.get("format") or "gemm").lower()
    bits = layer.settings.get("bits", layer.settings.get("w_bit", 4))
    if version != "gemm" or bits != 4:
        raise layer.unsupported(f"AWQ in the layout {quoted(version)} with {quoted(bits)} bits")
    packed = layer.part("qweight", ["I32"], [None, None])
    inputs, outputs = packed.shape[0], packed.shape[1] * 8
    scales = layer.part("scales", FLOATS, [None, outputs])
    zeros = layer.part("qzeros", ["I32"], [scales.shape[0], outputs // 8])

    def fields(words: Array) -> Array:
        return unpack(words, 4).reshape(len(words), -1, 8)[:, :, _AWQ_FIELDS].reshape(len(words), -1)

    group = _even_groups(layer, inputs, scales.shape[0])

    def load() -> Rows:
        words, scale, zero = raw(packed), scales.numpy().T.copy(), fields(raw(zeros)).T.copy()

        def rows(first: int, last: int) -> Array:
            codes = fields(words[:, first // 8 : -(-last // 8)])[:, first % 8 :][:, : last - first].T
            result: Array = (codes - zero[first:last].take(group, 1)) * scale[first:last].take(group, 1)
            return result

        return rows

    return layer.weight(
        Grid("AWQ", 4, True, inputs // scales.shape[0]), (outputs, inputs), [packed, scales, zeros], load
    )


def _gptq(layer: Layer) -> Unpacked:
    layout = str(layer.settings.get("checkpoint_format") or layer.settings.get("format") or "gptq").lower()
    if layout not in ("gptq", "gptq_v2") or layer.settings.get("is_marlin_format"):
        raise layer.unsupported(f"GPTQ in the layout {quoted(layout)}")
    packed = layer.part("qweight", ["I32"], [None, None])
    outputs = packed.shape[1]
    scales = layer.part("scales", FLOATS, [None, outputs])
    zeros = layer.part("qzeros", ["I32"], [scales.shape[0], None])
    order = [layer.part("g_idx", ["I32", "I64"], [None])] if layer.has("g_idx") else []
    # The config's width can be overridden for single layers; the zeros show the one in use.
    widths = [bits for bits in (2, 3, 4, 8) if words_for(outputs, bits) == zeros.shape[1]]
    if not widths:
        raise layer.unsupported(f"GPTQ with {zeros.shape[1] * 32 / outputs:g} bits")
    bits = next((bits for bits in widths if bits == layer.settings.get("bits")), widths[0])
    inputs = order[0].size if order else packed.shape[0] * 32 // bits
    layer.part("qweight", (), [words_for(inputs, bits), outputs])
    even = None if order else _even_groups(layer, inputs, scales.shape[0])

    def load() -> Rows:
        words, scale = raw(packed), scales.numpy().T.copy()
        zero = unpack(raw(zeros), bits)[:, :outputs].T.copy()
        if layout == "gptq":  # The first format stores each zero less one.
            zero += 1
        group = group_order(layer, order[0], scales.shape[0]) if even is None else even

        def rows(first: int, last: int) -> Array:
            codes = unpack(words[:, first:last].T, bits)[:, :inputs]
            result: Array = (codes - zero[first:last].take(group, 1)) * scale[first:last].take(group, 1)
            return result

        return rows

    grid = Grid(f"GPTQ {bits}-bit", bits, True, inputs // scales.shape[0])
    return layer.weight(grid, (outputs, inputs), [packed, scales, zeros, *order], load)


def _even_groups(layer: Layer, inputs: int, groups: int) -> Array:
    stated = layer.settings.get("group_size")
    if type(stated) is int and stated > 0 and -(-inputs // stated) == groups:
        return np.arange(inputs) // stated
    if inputs % groups:
        raise layer.refusal(f"has {groups} groups for {inputs} inputs, which does not fit group_size {quoted(stated)}")
    return np.arange(inputs) // (inputs // groups)
