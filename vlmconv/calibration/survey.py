"""Records what each matrix reads while the model runs, and sums it up."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

import numpy as np

from vlmconv.calibration.bench import Bench, embed
from vlmconv.calibration.excerpts import Excerpt
from vlmconv.mmproj.types import BF16
from vlmconv.quant.encoding import encode
from vlmconv.quant.feedback import Inputs
from vlmconv.running.encoding import Taps
from vlmconv.running.runner import Runtime
from vlmconv.tensor import Floats, widen

#: The survey ends after this many passes or, once it has made the least number, this many tokens.
_PASSES, _LEAST_PASSES, _TOKENS = 48, 6, 1 << 16
_SAMPLE_BYTES = 4e9
_RANK = 256
#: The next norm shrinks a token with massive values, and its errors with it; so it counts as this many median ones.
_LONGEST_TOKEN = 3


class MatrixInputs:
    """The rows that enter one or several matrices: the squares of all, and a sample on disk."""

    def __init__(self, path: Path, width: int, share: float) -> None:
        self._path = path
        self._share = share
        self._random = np.random.default_rng(0)
        self._squares = np.zeros(width)
        self.count = 0

    def add(self, rows: Floats) -> None:
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        if (limit := _LONGEST_TOKEN * np.median(lengths)) > 0:
            rows = rows * (limit / np.maximum(lengths, limit))
        self._squares += np.square(rows).sum(axis=0)
        self.count += len(rows)
        sample = self._random.permutation(len(rows))[: max(round(self._share * len(rows)), 64)]
        with open(self._path, "ab") as file:
            file.write(encode(rows[sample], "F32", BF16).data)

    def rms(self) -> Floats:
        """With a floor, since a unit that was silent here may not be on other inputs."""
        squares = self._squares / self.count
        return np.sqrt(squares + 0.05 * np.median(squares) + 1e-30).astype(np.float32)

    def sample(self) -> Floats:
        return widen(np.fromfile(self._path, np.uint16), "BF16").reshape(-1, len(self._squares))


def survey(
    bench: Bench, runtime: Runtime, excerpts: Iterator[Excerpt], widths: Mapping[str, int], label: str
) -> dict[str, MatrixInputs]:
    """A reading for each of the matrices in `widths` that the inputs pass through."""
    share = min(0.25, _SAMPLE_BYTES / (2 * _TOKENS * sum(widths.values())))
    readings: dict[str, MatrixInputs] = {}
    followers: set[str] = set()
    latest: list[tuple[MatrixInputs, Floats]] = []

    def receive(tap: str, values: Floats) -> None:
        name = tap.removeprefix("into:")
        if name in followers or widths.get(name) != values.shape[-1] or not np.isfinite(values).all():
            return
        if name not in readings:
            if same := next((reading for reading, seen in latest if np.array_equal(seen, values)), None):
                readings[name] = same
                followers.add(name)
                return
            readings[name] = MatrixInputs(bench.folder / f"{label}-{len(readings)}", widths[name], share)
            latest[:] = [*latest[-1:], (readings[name], values)]
        readings[name].add(values.reshape(-1, widths[name]))

    for done, excerpt in enumerate(islice(excerpts, _PASSES)):
        bench.report(f"{label} activations", done, _PASSES)
        embed(runtime, excerpt, Taps("into:.*", receive))
        if done + 1 >= _LEAST_PASSES and any(reading.count >= _TOKENS for reading in readings.values()):
            break
    return readings


def summarize(sample: Floats, rms: Floats) -> Inputs:
    """The leading factors of the columns' correlation, by subspace iteration."""
    rows = sample / (np.maximum(np.sqrt(np.square(sample).mean(axis=0)), rms) * np.float32(len(sample) ** 0.5))
    size = min(_RANK + 32, *rows.shape)
    basis = np.random.default_rng(0).standard_normal((rows.shape[1], size), np.float32)
    for _ in range(3):
        basis = np.linalg.qr(rows.T @ (rows @ basis))[0]
    projected = rows @ basis
    strengths, directions = np.linalg.eigh(projected.T @ projected)
    # What the weakest direction has, all have: it belongs to the diagonal, and much of it is sampling noise.
    strengths = np.maximum(strengths - strengths[max(size - _RANK - 1, 0)], 0)
    return Inputs(rms, (basis @ (directions * np.sqrt(strengths)))[:, -_RANK:].astype(np.float16))
