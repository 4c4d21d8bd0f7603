"""What each matrix in each type costs the embeddings.

That is the error of the matrix's own output, measured per matrix and type, times its *reach*: how much of such an
error arrives at the embeddings. Reach is measured by rounding a group of matrices and running the model. Each matrix is
in two groups, one for its kind and one for its depth, so that the number of runs does not grow with the tower.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from vlmconv.calibration.bench import Bench, distance
from vlmconv.calibration.excerpts import Excerpt
from vlmconv.mmproj.decoding import decode
from vlmconv.mmproj.types import Q4_K, TensorType
from vlmconv.quant.blocks import LAYOUTS
from vlmconv.quant.feedback import Inputs, Rounded, Rounder
from vlmconv.quant.priors import place
from vlmconv.tensor import Bytes, Floats, Tensor

_DEPTHS = 8
_SAMPLED_ROWS = 64
_TRIAL = Q4_K


@dataclass(frozen=True)
class RoundedMatrix:
    """One matrix, rounded on its own. Errors are squared, and relative to the size of its weights and inputs."""

    shape: tuple[int, ...]
    #: The whole matrix in the trial type, padded to fill its blocks.
    data: Bytes
    weight_errors: Mapping[TensorType, float]
    #: From the CPU back end's rounding of the inputs to 8 bits, by block size.
    input_errors: Mapping[int, float]

    def values(self) -> Floats:
        return decode(self.data, _TRIAL).reshape(-1, _filled(self.shape[-1]))[:, : self.shape[-1]]


def try_types(matrix: Tensor, inputs: Inputs, sample: Floats) -> RoundedMatrix:
    width = _filled(matrix.shape[-1])
    padded = matrix.reshape(-1, matrix.shape[-1]).pad_last(width)
    weights, inputs = padded.numpy(), inputs.padded(width)
    rows = weights[:: max(len(weights) // _SAMPLED_ROWS, 1)]
    energy = float(np.square(weights).mean() * np.square(inputs.rms).sum()) or 1
    rounder, (diagonal, low) = Rounder(inputs), inputs.moments()

    def weight_error(type_: TensorType) -> float:
        errors = decode(rounder.encode(rows, type_), type_).reshape(rows.shape) - rows
        return float((np.square(errors) @ diagonal + np.square(errors @ low).sum(axis=1)).mean() / energy)

    sizes = np.abs(np.pad(sample[:: max(len(sample) // 1024, 1)], ((0, 0), (0, width - sample.shape[1]))))

    def input_error(block: int) -> float:
        steps = sizes.reshape(len(sizes), -1, block).max(axis=2) / 127
        variance = np.square(steps).mean(axis=0).repeat(block) / 12
        return float(np.square(weights).mean(axis=0) @ variance / energy)

    data = Rounded(padded, inputs, _TRIAL).encode(0, len(weights))
    return RoundedMatrix(
        matrix.shape, data, {t: weight_error(t) for t in LAYOUTS}, {b: input_error(b) for b in (32, 256)}
    )


def measure_effects(
    bench: Bench, trials: Mapping[str, RoundedMatrix], excerpts: Sequence[Excerpt], label: str
) -> dict[str, dict[TensorType, float]]:
    """Per matrix and type, its share of the embeddings' squared relative error."""
    groups, exact, measured = _groups(list(trials)), bench.run(excerpts), []
    for done, group in enumerate(groups):
        bench.report(f"{label} effects", done, len(groups), "group")
        with bench.changed(group, lambda name: trials[name].values()):
            measured.append(distance(bench.run(excerpts), exact) ** 2)
    reach = fit_reach({name: trial.weight_errors[_TRIAL] for name, trial in trials.items()}, groups, measured)
    return {
        name: {t: reach[name] * (error + trial.input_errors[t.block]) for t, error in trial.weight_errors.items()}
        for name, trial in trials.items()
    }


def fit_reach(own: Mapping[str, float], groups: Sequence[Sequence[str]], measured: Sequence[float]) -> dict[str, float]:
    """A factor per matrix such that each group's `own` errors add up to what was measured, by proportional fitting."""
    reach = dict.fromkeys(own, 1.0)
    for _ in range(30):
        for group, error in zip(groups, measured, strict=True):
            if predicted := sum(reach[name] * own[name] for name in group):
                for name in group:
                    reach[name] *= max(error, 1e-12) / predicted
    return reach


def _groups(names: Sequence[str]) -> list[tuple[str, ...]]:
    groups = defaultdict(list)
    for name in names:
        if found := place(name, names):
            tower, kind, index, depth = found
            groups[f"{tower} at {index * _DEPTHS // depth}"].append(name)
            groups[f"{tower} {kind}"].append(name)
        else:
            groups[name].append(name)
    return list(dict.fromkeys(map(tuple, groups.values())))


def _filled(width: int) -> int:
    return width + -width % _TRIAL.block
