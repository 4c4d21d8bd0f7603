"""GPTQ: each weight makes up for the rounding of those before it, as far as their inputs correlate.

A row with errors `e` adds `e H e'` to the squared error of its output, where the Hessian H is the second moment of its
inputs. With `H = R R'` and R upper triangular, that is a sum of one square per column, and each involves only that
column and earlier ones; so columns are rounded in turn, each to keep its own square small (Frantar et al. 2022).
H is held as a diagonal plus a few factors, which is small to save, generalizes from few inputs, and lets a short
state vector stand for all earlier errors.

Sums are in float64: what differs between BLAS libraries is then some twelve orders of magnitude below a rounding step.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlmconv.core.tensor import Array, Bytes, Floats, Tensor
from vlmconv.mmproj.types import TensorType
from vlmconv.quant import blocks
from vlmconv.quant.encoding import encode

Doubles = NDArray[np.float64]

#: Added to the diagonal, as a share of it, because unseen inputs correlate differently from those that were measured.
_DAMPING = 0.1
_PANEL = 64  # columns
_BATCH = 1 << 22  # values


@dataclass(frozen=True, eq=False)
class Inputs:
    """A matrix's activation statistics: each input's root mean square, and the leading factors of their correlation."""

    rms: Floats
    factors: NDArray[np.float16]

    def padded(self, width: int) -> Inputs:
        """With more columns that are always zero."""
        extra = width - len(self.rms)
        return Inputs(np.pad(self.rms, (0, extra)), np.pad(self.factors, ((0, extra), (0, 0)))) if extra else self

    def moments(self) -> tuple[Doubles, Doubles]:
        """`diagonal` and `low`, where H is `diag(diagonal) + low @ low.T`, damped."""
        rms, factors = self.rms.astype(np.float64), self.factors.astype(np.float64)
        rms = np.maximum(rms, 1e-4 * (rms.max() or 1))
        unexplained = np.maximum(1 - np.square(factors).sum(axis=1), 0)
        return (unexplained + _DAMPING) * rms * rms, factors * rms[:, None]


class _Panel(NamedTuple):
    columns: NDArray[np.intp]
    #: Maps the panel's errors into the state.
    low: Doubles
    #: Maps the state to a correction of each column.
    gain: Doubles
    #: Row j maps the errors of the panel's earlier columns to a correction of column j.
    within: Doubles


class Rounder:
    """Encodes rows of any matrix that reads `inputs`. Rows are independent, but large batches are much faster."""

    def __init__(self, inputs: Inputs) -> None:
        diagonal, low = inputs.moments()
        self._rank = low.shape[1]
        self._panels = list(_factorize(diagonal, low))[::-1]
        self._importance = (diagonal / diagonal.mean()).astype(np.float32)

    def encode(self, rows: Floats, type_: TensorType) -> Bytes:
        step = max(_BATCH // rows.shape[1], 1)
        return np.concatenate(
            [self.encode_in_each(rows[at : at + step], [type_])[0] for at in range(0, len(rows), step)]
        )

    def encode_in_each(self, rows: Floats, types: Sequence[TensorType]) -> list[Bytes]:
        """The plain encoder chooses the scales; the codes under them are chosen here, for all types in one sweep."""
        scaled = [encode(rows, "F32", type_, self._importance).reshape(-1, type_.block_bytes) for type_ in types]
        origins, steps = zip(*map(blocks.grid, scaled, types), strict=True)
        weights, origin, step = (_by_columns(each, rows.shape[1]) for each in ([rows] * len(types), origins, steps))
        ranges = [(blocks.LAYOUTS[type_].lowest, blocks.LAYOUTS[type_].highest) for type_ in types]
        lowest, highest = np.array(ranges, np.float64).T.repeat(len(rows), axis=1)
        codes = np.empty(weights.shape, np.int8)
        state = np.zeros((self._rank, len(types) * len(rows)))
        for panel in self._panels:
            at = panel.columns
            exact = weights[at].astype(np.float64) - origin[at]
            codes[at] = _round_panel(panel, exact, step[at].astype(np.float64), state, lowest, highest)
        return [
            blocks.with_codes(data, type_, own.reshape(-1, type_.block).view(np.uint8)).reshape(-1)
            for data, type_, own in zip(scaled, types, np.split(np.ascontiguousarray(codes.T), len(types)), strict=True)
        ]


def _by_columns(matrices: Sequence[Floats], width: int) -> Floats:
    """The rows of all matrices, shaped (columns, rows). A few at a time, so that they stay in the cache."""
    runs = [run for each in matrices for run in np.split(each.reshape(-1, width), range(32, each.size // width, 32))]
    return np.concatenate([run.T for run in runs], axis=1, out=np.empty((width, sum(map(len, runs))), np.float32))


def _factorize(diagonal: Doubles, low: Doubles) -> Iterator[_Panel]:
    """The panels of R, last first. Columns that matter most are rounded first, while most others can still make up."""
    order = np.argsort(-diagonal, kind="stable")
    remaining = np.eye(low.shape[1])
    for start in reversed(range(0, len(order), _PANEL)):
        columns = order[start : start + _PANEL]
        part = low[columns]
        reach = part @ remaining
        upper = np.linalg.cholesky((reach @ part.T + np.diag(diagonal[columns]))[::-1, ::-1])[::-1, ::-1]
        gain = np.linalg.solve(upper, reach)
        remaining -= gain.T @ gain
        pivots = upper.diagonal()
        yield _Panel(columns, part, gain / pivots[:, None], np.ascontiguousarray((upper / pivots).T))


def _round_panel(
    panel: _Panel, exact: Doubles, step: Doubles, state: Doubles, lowest: Doubles, highest: Doubles
) -> Doubles:
    """The codes of one panel, shaped (columns, rows). Adds the panel's errors to `state`."""
    inverse = np.divide(1, step, out=np.zeros_like(step), where=step != 0)
    codes, errors = exact + panel.gain @ state, np.empty_like(exact)
    for index, code in enumerate(codes):
        code += panel.within[index, :index] @ errors[:index]
        code *= inverse[index]
        np.minimum(np.maximum(np.rint(code), lowest), highest, out=code)
        np.subtract(exact[index], code * step[index], out=errors[index])
    state += panel.low.T @ errors
    return codes


class Rounded(Tensor):
    """A matrix that is quantized by GPTQ. It does not stream, so that the writer asks for all rows at once."""

    def __init__(self, matrix: Tensor, inputs: Inputs, type_: TensorType) -> None:
        super().__init__(matrix.shape, matrix.dtype, matrix.origin, [matrix], streams=False)
        self._reads = inputs.padded(matrix.shape[-1])
        self._type = type_

    def read(self, start: int, stop: int) -> Array:
        return self.inputs[0].read(start, stop)

    def encode(self, first: int, last: int) -> Bytes:
        """The bytes of rows `first` to `last`."""
        width = self.shape[-1]
        return self.encode_rows(self.floats(first * width, last * width).reshape(-1, width))

    def encode_rows(self, rows: Floats) -> Bytes:
        return Rounder(self._reads).encode(rows, self._type)
