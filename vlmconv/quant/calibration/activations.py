"""Activation statistics: the mean squares of each matrix's inputs (an imatrix), and a low-rank Hessian for GPTQ."""

import re
from collections.abc import Mapping
from math import ceil
from pathlib import Path

import numpy as np

from vlmconv.core.tensor import Floats, widen
from vlmconv.mmproj.types import BF16
from vlmconv.quant.calibration.samples import Sample
from vlmconv.quant.calibration.scratch_model import embed
from vlmconv.quant.encoding import encode
from vlmconv.quant.gptq import Inputs
from vlmconv.runtime.encoding import Taps
from vlmconv.runtime.runner import Runtime

#: There are as many passes as give this many tokens, within these bounds.
_TOKENS, _LEAST_PASSES, _PASSES = 24 * 1024, 8, 48
#: Of each matrix's inputs, and of all together.
_SAMPLE_TOKENS, _SAMPLE_BYTES = 12 * 1024, 4e9
_RANK = 256
#: The tokens that suffice for the first rounds of the subspace iteration.
_ROUGH_TOKENS = 3000
#: The next norm shrinks a token with massive values, and its errors with it; so it counts as this many median ones.
_LONGEST_TOKEN = 3


class InputStatistics:
    """The activations that enter one or several matrices: the squares of all, and about `size` tokens on disk."""

    def __init__(self, path: Path, width: int, size: float) -> None:
        self._path = path
        self._size = size
        self._random = np.random.default_rng(0)
        self._squares = np.zeros(width)
        self.count = 0

    def add(self, rows: Floats) -> None:
        lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        limit = _LONGEST_TOKEN * np.median(lengths)
        if (long := lengths > limit).any() and limit > 0:
            rows = rows.copy()
            rows[long] *= limit / lengths[long, None]
        self._squares += np.einsum("ij,ij->j", rows, rows)
        self.count += len(rows)
        sample = self._random.permutation(len(rows))[: max(round(self._size / _passes(len(rows))), 64)]
        with open(self._path, "ab") as file:
            file.write(encode(rows[sample], "F32", BF16).data)

    def rms(self) -> Floats:
        """With a floor, since a unit that was inactive here may not be on other inputs."""
        squares = self._squares / self.count
        return np.sqrt(squares + 0.05 * np.median(squares) + 1e-30).astype(np.float32)

    def sample(self) -> Floats:
        return widen(np.fromfile(self._path, np.uint16), "BF16").reshape(-1, len(self._squares))


class ActivationStatistics:
    """Collects statistics for each of the matrices in `widths` that the samples pass through."""

    def __init__(self, folder: Path, widths: Mapping[str, int]) -> None:
        self.by_matrix: dict[str, InputStatistics] = {}
        self.done = 0
        self._folder, self._widths = folder, widths
        #: Matrices that have the same input as an earlier one.
        self._sharing: set[str] = set()
        self._latest: list[tuple[InputStatistics, Floats]] = []

    @property
    def tokens(self) -> float:
        """In an average pass so far."""
        return max((statistics.count / self.done for statistics in self.by_matrix.values()), default=1)

    @property
    def passes(self) -> int:
        """How many are needed, as far as those done tell."""
        return _passes(self.tokens)

    def add(self, runtime: Runtime, sample: Sample) -> None:
        wanted = "|".join(re.escape(name) for name in self._widths if name not in self._sharing)
        embed(runtime, sample, Taps(f"into:({wanted})", self._receive))
        self.done += 1

    def _receive(self, tap: str, values: Floats) -> None:
        name = tap.removeprefix("into:")
        width = self._widths[name]
        if name in self._sharing or width != values.shape[-1] or not np.isfinite(values).all():
            return
        if name not in self.by_matrix:
            if same := next((statistics for statistics, seen in self._latest if np.array_equal(seen, values)), None):
                self.by_matrix[name] = same
                self._sharing.add(name)
                return
            size = min(_SAMPLE_TOKENS, _SAMPLE_BYTES / (2 * sum(self._widths.values())))
            self.by_matrix[name] = InputStatistics(self._folder / f"inputs-{len(self.by_matrix)}", width, size)
            self._latest = [*self._latest[-1:], (self.by_matrix[name], values)]
        self.by_matrix[name].add(values.reshape(-1, width))


def _passes(tokens: float) -> int:
    return min(max(ceil(_TOKENS / max(tokens, 1)), _LEAST_PASSES), _PASSES)


def summarize(sample: Floats, rms: Floats) -> Inputs:
    """The leading factors of the columns' correlation, by subspace iteration."""
    scales = np.maximum(np.sqrt(np.einsum("ij,ij->j", sample, sample)), rms * np.float32(len(sample) ** 0.5))[:, None]
    size = min(_RANK + 32, *sample.shape)
    basis = np.random.default_rng(0).standard_normal((sample.shape[1], size), np.float32)
    stride = max(len(sample) // _ROUGH_TOKENS, 1)
    for rows in (sample[::stride], sample[stride // 2 :: stride], sample):
        basis = np.linalg.qr(rows.T @ (rows @ (basis / scales)) / scales)[0]
    projected = sample @ (basis / scales)
    strengths, directions = np.linalg.eigh(projected.T @ projected)
    # What the weakest direction has, all have: it belongs to the diagonal, and much of it is sampling noise.
    strengths = np.maximum(strengths - strengths[max(size - _RANK - 1, 0)], 0)
    return Inputs(rms, (basis @ (directions * np.sqrt(strengths)))[:, -_RANK:].astype(np.float16))
