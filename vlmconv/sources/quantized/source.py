"""A source that shows every quantized layer as a plain `weight` of floats."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from vlmconv.core.errors import SourceError
from vlmconv.core.findings import Findings
from vlmconv.core.tensor import FLOAT_STORAGE, Array, Tensor
from vlmconv.core.text import counted, printable, some
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.sources.derived import PreparedCache
from vlmconv.sources.history import DequantizedTensor, Grid
from vlmconv.sources.quantized import bitsandbytes, grouped, scaled
from vlmconv.sources.quantized.layer import FLOATS, Layer, Unpacked, UnsupportedSchemeError
from vlmconv.sources.quantized.parts import FOREIGN, KNOWN, plain_names, quantized_layers, stack_scale
from vlmconv.sources.quantized.stacked import unpacked_stack
from vlmconv.sources.table import Table
from vlmconv.sources.wrapper import Wrapper


class Dequantized(Wrapper):
    """Names alone tell which layers are packed, so quantized text weights are never looked at."""

    def __init__(self, inner: Checkpoint) -> None:
        super().__init__(inner)
        self._recent = PreparedCache()
        self._schemes: dict[str, str] = {}
        self._idle_scales: set[str] = set()
        self._refusals: dict[str, SourceError] = {}

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        return Table(plain_names(self.inner.tensors, self._layers), self._tensor)

    def review(self, used: Collection[str], roots: Collection[str], findings: Findings) -> None:
        self.inner.review(used, roots, findings)
        for scheme, count in sorted(Counter(self._schemes[name] for name in used if name in self._schemes).items()):
            findings.warn(
                f"dequantized {counted(count, 'tensor')} of {printable(self.label)} from {scheme}. What that "
                "quantization lost stays lost; the unquantized model gives a better file"
            )
        if idle := self._idle_scales.intersection(used):
            findings.warn(
                f"did not apply the scales beside {counted(len(idle), 'float tensor')} of {printable(self.label)}: "
                "the values are those of weights, so the scales are left over from calibration"
            )

    @cached_property
    def _layers(self) -> Mapping[str, Collection[str]]:
        return quantized_layers(self.inner.tensors, str(self._settings.get("quant_method") or ""))

    def _tensor(self, name: str) -> Tensor:
        """A scheme is refused under the name of its first layer each time, and so as one problem."""
        try:
            return self._floats(name)
        except UnsupportedSchemeError as error:
            raise self._refusals.setdefault(error.scheme, error).with_traceback(None) from None

    def _floats(self, name: str) -> Tensor:
        stored = self.inner.tensors
        module, _, part = name.rpartition(".")
        layer = Layer(self.label, module, stored, self._settings, self._recent)
        if part == "weight" and module in self._layers:
            if weight := _weight(layer, self._layers[module]):
                self._schemes[name] = weight.scheme
                return weight
            if any(map(layer.has, scaled.SCALES)):
                self._idle_scales.add(name)
        if scale := stack_scale(stored, name):
            self._schemes[name] = "FP8"
            return unpacked_stack(layer, part, scale.rpartition(".")[2])
        tensor = stored[name]
        if tensor.dtype in scaled.FP8:
            if self._settings and (part == "weight" or module.endswith(".experts")):
                raise SourceError(f"{printable(self.label)}: {printable(tensor.origin)} is FP8, but has no scale")
            self._schemes[name] = "FP8"
        is_buffer = tensor.dtype in ("I64", "I32", "BOOL") and len(tensor.shape) < 2 and part not in ("weight", "bias")
        if tensor.dtype in ("F64", *scaled.FP8) or is_buffer:  # Such as the indices that RADIO keeps.
            return _Cast(tensor)
        if tensor.dtype not in FLOAT_STORAGE:
            method = printable(str(self._settings.get("quant_method", "an unknown scheme")))
            raise UnsupportedSchemeError(
                f"{printable(self.label)}: {printable(tensor.origin)} is stored as {tensor.dtype} by {method}, "
                "which cannot be dequantized. Convert the unquantized model instead",
                tensor.dtype,
            )
        return tensor

    @cached_property
    def _settings(self) -> Mapping[str, Any]:
        found = next(_quantization_sections(self.inner.config().data), None)
        if found is None and (old := self.inner.document("quantize_config.json")).found:
            return {"quant_method": "gptq", **old.data}
        return found or {}


class _Cast(DequantizedTensor):
    def __init__(self, stored: Tensor) -> None:
        super().__init__(stored.shape, "F32", stored.origin, [stored])
        self.grid = Grid("FP8", 8, False) if stored.dtype in scaled.FP8 else None

    def read(self, start: int, stop: int) -> Array:
        stored = self.inputs[0]
        if stored.dtype in scaled.FP8:
            return scaled.fp8_values(stored.dtype).take(stored.read(start, stop))
        with np.errstate(over="ignore"):
            return stored.floats(start, stop)

    def _leaves(self, start: int, stop: int) -> Iterator[tuple[Tensor, int, int]]:
        return self.inputs[0]._leaves(start, stop)


def _weight(layer: Layer, parts: Collection[str]) -> Unpacked | None:
    """None for a weight that is stored as it is. `parts` are the layer's other tensors."""
    if layer.has("qweight"):
        return grouped.awq_or_gptq(layer)
    if layer.has("weight_packed"):
        return scaled.packed(layer)
    if layer.has("weight.absmax"):
        return bitsandbytes.four_bit(layer)
    if scheme := next((scheme for part, scheme in FOREIGN.items() if layer.has(part)), None):
        raise layer.unsupported(scheme)
    if unknown := sorted(part for part in parts if part not in KNOWN or not layer.has("weight")):
        raise layer.unsupported(f"a scheme that has {some(unknown, 3)}")
    if layer.has("SCB"):
        return bitsandbytes.eight_bit(layer)
    if any(map(layer.has, scaled.SCALES)) and (layer.part("weight").dtype not in FLOATS or scaled.holds_codes(layer)):
        return scaled.unpacked(layer)
    return None


def _quantization_sections(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The top-level section first; some tools put it in a sub-config."""
    for key in ("quantization_config", "compression_config"):
        if isinstance(config.get(key), Mapping):
            yield config[key]
    for key in sorted(config, key=lambda key: (key.startswith(("text", "llm")), key)):
        if isinstance(config[key], Mapping):
            yield from _quantization_sections(config[key])
