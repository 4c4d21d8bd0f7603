"""Applies a calibration to another form of the tower that it was measured on.

Workarounds add blocks in front, widen attention heads or the whole tower, and fuse Q, K and V. The model's own
matrices still read the same values, so their statistics hold under other names and in other columns.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from vlmconv.core.tensor import ShapeError, Tensor, concat, constant, full, widen
from vlmconv.mmproj.contents import Draft
from vlmconv.mmproj.types import BF16, Role, TensorType
from vlmconv.projectors.graphs import Graph, graphs_of, roles
from vlmconv.projectors.graphs.whisper import WINDOWS_IN_BIASES
from vlmconv.quant.calibration_file import Calibration, fingerprint
from vlmconv.quant.conditioning import Rewrites
from vlmconv.quant.encoding import encode
from vlmconv.quant.gptq import Inputs

T = TypeVar("T", bound=np.generic)

_IN_BLOCK = re.compile(r"([va])\.blk\.(\d+)(.*)")
#: For each kind of matrix, one that has as many columns as it has rows, or as each of its fused parts has.
_READERS = {
    **dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_qkv"), "attn_out"),
    **dict.fromkeys(("attn_out", "ffn_down"), "ffn_up"),
    **dict.fromkeys(("ffn_up", "ffn_gate"), "ffn_down"),
}


def transferred(calibration: Calibration, draft: Draft) -> Calibration | None:
    """The calibration with the draft's names and columns, or None if it was measured on other weights."""
    if calibration.suits(draft):
        return calibration
    try:
        transfer = _Transfer(calibration, draft)
        if not any(transfer.fingerprint(from_bf16) in calibration.fingerprints for from_bf16 in (True, False)):
            return None
    except (KeyError, ValueError, ShapeError):  # Names or shapes that no form of this tower has.
        return None
    moved = transfer.calibration()
    return moved if moved.fits(draft.tensors) else None


class _Transfer:
    """Its methods take the names that the calibration has."""

    def __init__(self, calibration: Calibration, draft: Draft) -> None:
        self._old, self._tensors = calibration, draft.tensors
        self._graphs = {graph.prefix: graph for graph in graphs_of(draft.metadata, draft.tensors)}
        matrices = [name for name, role in roles(draft.metadata, draft.tensors).items() if role is Role.MATRIX]
        self._shifts = {
            tower: _first_block(matrices, tower) - _first_block(calibration.inputs, tower) for tower in self._graphs
        }

    def fingerprint(self, from_bf16: bool) -> str:
        return fingerprint({name: self._as_measured(name, from_bf16) for name in self._old.inputs}, self._old.inputs)

    def calibration(self) -> Calibration:
        old = self._old
        moved: dict[Inputs, Inputs] = {}
        inputs: dict[str, Inputs] = {}
        errors: dict[str, dict[TensorType, float]] = {}
        for name, each in old.inputs.items():
            if each not in moved:
                moved[each] = Inputs(self._by_column(name, each.rms), self._by_column(name, each.factors))
            inputs[target := self._target(name)] = moved[each]
            errors[target] = {t: error + errors.get(target, {}).get(t, 0) for t, error in old.errors[name].items()}
        orders, folds = {}, {}
        for block, order in old.rewrites.orders.items():
            width = self._matrix(f"{block}.ffn_down.weight").shape[-1]
            orders[self._renumbered(block)] = np.append(order[order < width], np.arange(len(order), width, dtype="i4"))
        for norm, factors in old.rewrites.folds.items():
            width = self._matrix(f"{norm}.weight").size
            folds[self._renumbered(norm)] = np.append(factors, np.ones(width, np.float32))[:width]
        return replace(old, rewrites=Rewrites(orders, folds), inputs=inputs, errors=errors, saved=old)

    def _by_column(self, name: str, statistics: NDArray[T]) -> NDArray[T]:
        """Those of `ffn_down` are in the sorted order, among which the units of any padding lie."""
        width = self._matrix(name).shape[-1]
        if (order := self._old.rewrites.orders.get(name.removesuffix(".ffn_down.weight"))) is not None:
            statistics = statistics[order < width]
        return _resized(statistics, self._runs(name), width)

    def _as_measured(self, name: str, from_bf16: bool) -> Tensor:
        """A tensor with the shape and the first row that the matrix had."""
        matrix, graph, width = self._matrix(name), self._graph(name), len(self._old.inputs[name].rms)
        row = _resized(matrix.floats(0, matrix.shape[-1]), self._runs(name), width)
        if name.endswith(".attn_q.weight") and graph.modality == "audio" and WINDOWS_IN_BIASES in graph.workarounds:
            row = row / np.float32(math.sqrt(graph.attention_width / graph.width))
            row = widen(encode(row, "F32", BF16).view(np.uint16), "BF16") if from_bf16 else row
        block, _, kind = name.removesuffix(".weight").rpartition(".")
        reader = self._old.inputs.get(f"{block}.{_READERS.get(kind)}.weight")
        rows = len(reader.rms) * (3 if kind == "attn_qkv" else 1) if reader else matrix.size // matrix.shape[-1]
        return concat([constant(row[None], name), full((rows - 1, width), 0)])

    def _graph(self, name: str) -> Graph:
        return self._graphs.get(name[0]) or next(iter(self._graphs.values()))

    def _renumbered(self, name: str) -> str:
        if not (match := _IN_BLOCK.fullmatch(name)):
            return name
        tower, index, rest = match.groups()
        return f"{tower}.blk.{int(index) + self._shifts[tower]}{rest}"

    def _target(self, name: str) -> str:
        renumbered = self._renumbered(name)
        return renumbered if renumbered in self._tensors else re.sub(r"attn_[qkv]\.", "attn_qkv.", renumbered)

    def _matrix(self, name: str) -> Tensor:
        matrix = self._tensors[target := self._target(name)]
        is_fused = target != self._renumbered(name)
        return matrix.split(3)["qkv".index(name.removesuffix(".weight")[-1])] if is_fused else matrix

    def _runs(self, name: str) -> int:
        """How many runs of columns were widened, each at its end: the heads, or the tower once for each feature."""
        graph, width = self._graph(name), self._matrix(name).shape[-1]
        if width == len(self._old.inputs[name].rms) or name.endswith(".ffn_down.weight"):
            return 1
        is_by_head = name.endswith(".attn_out.weight") and graph.attention_width != graph.width
        return graph.heads if is_by_head else max(width // graph.width, 1)


def _first_block(names: Iterable[str], tower: str) -> int:
    matches = filter(None, map(_IN_BLOCK.fullmatch, names))
    return min((int(match[2]) for match in matches if match[1] == tower), default=0)


def _resized(values: NDArray[T], runs: int, length: int) -> NDArray[T]:
    """Each of the equal runs along the first axis is cut, or padded with zeros, so that together they have `length`."""
    by_run: NDArray[Any] = values.reshape(runs, -1, *values.shape[1:])[:, : length // runs]
    padding = [(0, 0), (0, length // runs - by_run.shape[1]), *[(0, 0)] * (values.ndim - 1)]
    return np.pad(by_run, padding).reshape(length, *values.shape[1:])
