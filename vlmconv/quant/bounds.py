"""Tells from the weights which matrices of a tower's blocks can overflow on a GPU.

Vulkan, CUDA and some ARM kernels sum the products of F16 and quantized weights in F16. A norm's output has a fixed
length, so the weights bound the output of a matrix that reads it, for every input. `attn_out` and `ffn_down` add up
such bounded values. The sum of their bounds is a proof, but a loose one; the root of the sum of their squares is an
estimate, which trained layers with massive activations reach to within a factor of three.

The weights are measured as the writer reads them, so a file is written again only if that finds something new.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlmconv.core.tensor import Array, Bytes, Floats, Tensor, constant, widen
from vlmconv.mmproj.contents import Contents, Draft, Entry
from vlmconv.mmproj.types import BF16, F32, Role
from vlmconv.projectors.graphs import graphs_of, roles
from vlmconv.quant.encoding import encode, weighted_squares
from vlmconv.quant.gptq import Rounded
from vlmconv.quant.shrinking import shrink_factors

Doubles = NDArray[np.float64]

_F16_MAX = 65504
_PIECE = 1 << 20  # values
_MATRIX = re.compile(r"(.*\.blk\.\d+)\.(attn_(?:q|k|v|qkv|out)|ffn_(?:up|gate|down))\.weight")
#: The norm that each matrix reads, and the matrices whose product the other two read.
_NORMS = {"attn_q": "ln1", "attn_k": "ln1", "attn_v": "ln1", "attn_qkv": "ln1", "ffn_up": "ln2", "ffn_gate": "ln2"}
_FEEDERS = {"attn_out": ("attn_v", "attn_qkv"), "ffn_down": ("ffn_up", "ffn_gate")}


@dataclass(frozen=True)
class Overflows:
    """What only the weights tell, and the next plan must allow for."""

    #: The tensors that hold a value beyond the range of their type.
    weights: frozenset[str] = frozenset()
    #: The matrices whose products can exceed F16, even if the tower is shrunk.
    sums: frozenset[str] = frozenset()
    #: Whether to shrink the tower; see `shrinking`.
    shrink: bool = False

    def __or__(self, other: Overflows) -> Overflows:
        return Overflows(self.weights | other.weights, self.sums | other.sums, self.shrink or other.shrink)


class _Peak(NamedTuple):
    """The largest magnitude in a matrix product."""

    bound: float
    estimate: float


class Bounds:
    """Of the matrices whose names start with `prefix`. Write the contents that are `watching`, or `measure` them."""

    def __init__(self, contents: Contents, prefix: str = "") -> None:
        self._contents = contents
        self._tensors = tensors = {entry.name: entry.tensor for entry in contents.entries}
        role_of = roles(contents.metadata, tensors)
        chosen = (entry for entry in contents.entries if entry.name.startswith(prefix))
        narrow = (e.name for e in chosen if e.type not in (F32, BF16) and role_of.get(e.name) is Role.MATRIX)
        #: Layers, such as `v.blk.0.ffn_down`, that are summed in F16, each with those that read a norm and feed it.
        self._layers = {name.removesuffix(".weight"): chain for name in narrow if (chain := _chain(name, tensors))}
        self._readers = {layer: _norm_of(layer) for chain in self._layers.values() for layer in chain}
        self._factors = shrink_factors(Draft(contents.metadata, tensors)) if self._layers else {}
        self._norms: dict[str, Floats] = {}
        #: For a matrix that reads a norm, a bound on each output. For other tensors, each column's largest magnitude.
        self._sizes: dict[str, Doubles] = {}
        self._lock = threading.Lock()

    @classmethod
    def of_last_block(cls, contents: Contents) -> Bounds | None:
        """For a type of tower that is known to overflow. Its last block usually tells, which saves writing twice."""
        draft = Draft(contents.metadata, {entry.name: entry.tensor for entry in contents.entries})
        if not shrink_factors(draft):
            return None
        bounds = cls(contents, f"v.blk.{graphs_of(draft.metadata, draft.tensors)[0].blocks - 1}.")
        return bounds if bounds._layers else None

    @property
    def tensors(self) -> list[Tensor]:
        """All that `measure` reads, in that order."""
        return [*self.norms.values(), *(entry.tensor for entry in self._measured())]

    @property
    def norms(self) -> dict[str, Tensor]:
        names = {f"{norm}.{part}" for norm in self._readers.values() for part in ("weight", "bias")}
        return {name: tensor for name, tensor in self._tensors.items() if name in names}

    def measure(self) -> Overflows:
        self._read_norms()
        for entry in self._measured():
            rows = entry.tensor.size // entry.shape[-1]
            step = max(_PIECE // entry.shape[-1], 1) if entry.tensor.streams else rows
            for first in range(0, rows, step):
                self._measure(entry, first, min(first + step, rows))
        return self.overflows()

    def watching(self) -> Contents:
        """The same contents, which are measured as they are encoded. This reads the `norms`."""
        self._read_norms()
        entries = {entry.name: entry for entry in self._contents.entries}
        for name, values in self._norms.items():  # So that none is fetched twice.
            entries[name] = replace(entries[name], tensor=constant(values, entries[name].origin))
        entries |= {entry.name: replace(entry, encoder=partial(self._encode, entry)) for entry in self._measured()}
        return Contents(self._contents.metadata, tuple(entries.values()))

    def overflows(self) -> Overflows:
        """A tower that can be shrunk is, unless it is proven safe. Beyond that, the estimate decides."""
        with np.errstate(all="ignore"):
            shrink = any(self._peak(layer, {}).bound > _F16_MAX for layer in self._layers if layer.startswith("v."))
            factors = self._factors if shrink else {}
            sums = (f"{layer}.weight" for layer in self._layers if self._peak(layer, factors).estimate > _F16_MAX)
            return Overflows(sums=frozenset(sums), shrink=bool(factors))

    def _measured(self) -> Iterator[Entry]:
        names = {f"{layer}.weight" for layer in self._layers}
        names |= {f"{layer}.{part}" for layer in self._readers for part in ("weight", "bias")}
        return (entry for entry in self._contents.entries if entry.name in names)

    def _read_norms(self) -> None:
        self._norms = {name: tensor.numpy() for name, tensor in self.norms.items()}

    def _encode(self, entry: Entry, first: int, last: int) -> Bytes:
        rows = self._measure(entry, first, last)
        if isinstance(entry.tensor, Rounded):
            return entry.tensor.encode_rows(widen(rows, entry.tensor.dtype))
        return entry.encoder(first, last) if entry.encoder else encode(rows, entry.tensor.dtype, entry.type)

    def _measure(self, entry: Entry, first: int, last: int) -> Array:
        tensor, width = entry.tensor, entry.shape[-1]
        rows = tensor.read(first * width, last * width).reshape(-1, width)
        if norm := self._readers.get(entry.name.removesuffix(".weight")):
            sizes, place = np.sqrt(weighted_squares(rows, tensor.dtype, self._energies(norm))), slice(first, last)
            count = tensor.shape[0]
        else:
            sizes, place, count = _column_peaks(rows, tensor.dtype), slice(None), width
        with self._lock:
            known = self._sizes.setdefault(entry.name, np.zeros(count))
            known[place] = np.fmax(known[place], sizes)
        return rows

    def _energies(self, norm: str) -> Floats:
        """Weights under which a row's length bounds its product with the norm's output, by Cauchy-Schwarz."""
        parts = [values for part in ("weight", "bias") if (values := self._norms.get(f"{norm}.{part}")) is not None]
        width = parts[0].shape[-1]
        with np.errstate(all="ignore"):
            squares = sum(np.square(values).reshape(-1, width).max(axis=0) for values in parts)
            return np.asarray(squares * np.float32(len(parts) * width))

    def _products(self, layer: str, factors: Mapping[str, float]) -> Doubles:
        """A bound on each row's product with the output of the layer's norm."""
        weight = f"{layer}.weight"
        return self._sizes[weight] * factors.get(weight, 1) * factors.get(f"{self._readers[layer]}.weight", 1)

    def _outputs(self, layer: str, factors: Mapping[str, float]) -> Doubles:
        products, biases = self._products(layer, factors), self._sizes.get(f"{layer}.bias", np.zeros(1))
        return products + (biases if biases.shape == products.shape else biases.max()) * factors.get(f"{layer}.bias", 1)

    def _peak(self, layer: str, factors: Mapping[str, float]) -> _Peak:
        if layer in self._readers:
            return _Peak(largest := float(self._products(layer, factors).max()), largest)
        outputs = [self._outputs(each, factors) for each in self._layers[layer]]
        # Neither an activation function nor attention's averaging enlarges a value. V comes last in a fused matrix.
        columns = self._sizes[f"{layer}.weight"] * factors.get(f"{layer}.weight", 1)
        inputs = np.prod(outputs, axis=0)[-len(columns) :]
        terms, largest = columns * inputs, float(inputs.max())  # The inputs are rounded to F16 too.
        return _Peak(max(float(terms.sum()), largest), max(float(np.sqrt(np.square(terms).sum())), largest))


def _norm_of(layer: str) -> str:
    block, _, kind = layer.rpartition(".")
    return f"{block}.{_NORMS[kind]}"


def _chain(name: str, tensors: Mapping[str, Tensor]) -> Sequence[str]:
    """The layers between a norm and this matrix's output. Empty unless they are those of an ordinary block."""
    if not (match := _MATRIX.fullmatch(name)) or len(tensors[name].shape) != 2:
        return ()
    block, kind = match.groups()
    layers = [f"{block}.{each}" for each in _FEEDERS.get(kind, (kind,)) if f"{block}.{each}.weight" in tensors]
    for layer in layers:
        shape, norm = tensors[f"{layer}.weight"].shape, _norm_of(layer)
        widths = {tensors[each].shape[-1:] for each in (f"{norm}.weight", f"{norm}.bias") if each in tensors}
        outputs = shape[0] // 3 if layer.endswith("qkv") else shape[0]
        feeds = kind not in _FEEDERS or outputs == tensors[name].shape[1]
        if f"{norm}.weight" not in tensors or widths != {shape[1:]} or not feeds:
            return ()
    return layers


def _column_peaks(rows: Array, dtype: str) -> Doubles:
    """Floats order as their bits do: as signed integers the largest is positive, and as unsigned ones negative."""
    ends = (rows.view(f"<{kind}{rows.itemsize}").max(axis=0).view(rows.dtype) for kind in "iu")
    return np.maximum(*(np.abs(widen(end, dtype)) for end in ends), dtype=np.float64)
