"""A source that shows every quantized layer as a plain `weight` of floats."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from vlmconv.errors import SourceError
from vlmconv.findings import Findings
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.sources.derived import PreparedCache
from vlmconv.sources.quantized import bitsandbytes, grouped, scaled
from vlmconv.sources.quantized.layer import Layer, Unpacked
from vlmconv.sources.table import Table
from vlmconv.sources.wrapper import Wrapper
from vlmconv.tensor import FLOAT_STORAGE, Array, Tensor
from vlmconv.text import counted, printable

#: Parts that stand in place of `weight`, for the schemes that are refused.
_FOREIGN = {
    "W_q": "HQQ",
    "q_weight": "EXL2",
    "trellis": "EXL3",
    "codebooks": "AQLM",
    "_weight_qdata": "torchao",
    "weight._data": "Quanto",
    "weight._data._data": "Quanto",
    "weight_blocks": "MXFP4",
    "bitmask": "a sparse compressed-tensors format",
}
_CODES = frozenset({"qweight", "weight_packed", *_FOREIGN})
#: Parts that only serve a weight. Some are ordinary words, so they count only beside one.
_COMPANIONS = frozenset(
    {"qzeros", "scales", "g_idx", "SCB", "weight_format", "weight_scale", "weight_scale_inv", "weight_scale_2"}
    | {"weight_shape", "weight_zero_point", "weight_g_idx", "weight_global_scale", "activation_scale"}
    | {"input_scale", "input_scale_ub", "input_zero_point", "input_global_scale", "output_scale"}
)


class Dequantized(Wrapper):
    """Names alone tell which layers are packed, so quantized text weights are never looked at."""

    def __init__(self, inner: Checkpoint) -> None:
        super().__init__(inner)
        self._recent = PreparedCache()
        self._schemes: dict[str, str] = {}

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        return Table(dict.fromkeys(_plain_names(self.inner.tensors)), self._tensor)

    def review(self, used: Collection[str], roots: Collection[str], findings: Findings) -> None:
        self.inner.review(used, roots, findings)
        for scheme, count in sorted(Counter(self._schemes[name] for name in used if name in self._schemes).items()):
            findings.warn(
                f"dequantized {counted(count, 'tensor')} of {printable(self.label)} from {scheme}. What that "
                "quantization lost is lost in the mmproj too; the unquantized model gives a better file"
            )

    def _tensor(self, name: str) -> Tensor:
        stored = self.inner.tensors
        module, _, part = name.rpartition(".")
        if part == "weight" and (weight := _weight(Layer(self.label, module, stored, self._settings, self._recent))):
            self._schemes[name] = weight.scheme
            return weight
        tensor = stored[name]
        if tensor.dtype in scaled.FP8:
            if self._settings and part == "weight":
                raise SourceError(f"{printable(self.label)}: {printable(tensor.origin)} is FP8, but has no scale")
            self._schemes[name] = "FP8"
        if tensor.dtype in ("F64", *scaled.FP8):
            return _Cast(tensor)
        if tensor.dtype not in FLOAT_STORAGE:
            method = printable(str(self._settings.get("quant_method", "an unknown scheme")))
            raise SourceError(
                f"{printable(self.label)}: {printable(tensor.origin)} is stored as {tensor.dtype} by {method}, "
                "which cannot be dequantized. Convert the unquantized model instead"
            )
        return tensor

    @cached_property
    def _settings(self) -> Mapping[str, Any]:
        found = next(_quantization_sections(self.inner.config().data), None)
        if found is None and (old := self.inner.document("quantize_config.json")).found:
            return {"quant_method": "gptq", **old.data}
        return found or {}


class _Cast(Tensor):
    def __init__(self, stored: Tensor) -> None:
        super().__init__(stored.shape, "F32", stored.origin, [stored])

    def read(self, start: int, stop: int) -> Array:
        stored = self.inputs[0]
        if stored.dtype in scaled.FP8:
            return scaled.fp8_values(stored.dtype).take(stored.read(start, stop))
        with np.errstate(over="ignore"):
            return stored.floats(start, stop)

    def _leaves(self, start: int, stop: int) -> Iterator[tuple[Tensor, int, int]]:
        return self.inputs[0]._leaves(start, stop)


def _plain_names(stored: Mapping[str, Tensor]) -> Iterator[str]:
    for name in stored:
        module, inside, part = name.partition(".weight.")
        if not inside:
            module, _, part = name.rpartition(".")
        if inside or part in _CODES:
            yield f"{module}.weight"
        elif part not in _COMPANIONS or not any(f"{module}.{code}" in stored for code in ("weight", *_CODES)):
            yield name


def _weight(layer: Layer) -> Unpacked | None:
    if layer.has("qweight"):
        return grouped.awq_or_gptq(layer)
    if layer.has("weight_packed"):
        return scaled.packed(layer)
    if layer.has("weight.absmax"):
        return bitsandbytes.four_bit(layer)
    if scheme := next((scheme for part, scheme in _FOREIGN.items() if layer.has(part)), None):
        raise layer.unsupported(scheme)
    if not layer.has("weight"):
        raise layer.unsupported("an unknown scheme")
    if layer.has("SCB"):
        return bitsandbytes.eight_bit(layer)
    # Scales beside a float weight are left over from calibration; the weight is the original one.
    has_scale = layer.has("weight_scale") or layer.has("weight_scale_inv")
    return scaled.unpacked(layer) if has_scale and layer.part("weight").dtype not in FLOAT_STORAGE else None


def _quantization_sections(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The top-level section first; some tools put it in a sub-config."""
    for key in ("quantization_config", "compression_config"):
        if isinstance(config.get(key), Mapping):
            yield config[key]
    for key in sorted(config, key=lambda key: (key.startswith(("text", "llm")), key)):
        if isinstance(config[key], Mapping):
            yield from _quantization_sections(config[key])
