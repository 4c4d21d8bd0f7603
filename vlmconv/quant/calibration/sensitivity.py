"""How much each matrix, in each type, adds to the error of the embeddings.

That is the error of the matrix's own output, measured per matrix and type, times its sensitivity: the share of such an
error that arrives at the embeddings. Sensitivity is measured by quantizing a group of matrices and running the model.
Each matrix is in two groups, one for its kind and one for its depth, so deeper towers take no more runs.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from vlmconv.core.tensor import Bytes, Floats, Tensor
from vlmconv.mmproj.decoding import decode
from vlmconv.mmproj.types import Q4_K, TensorType
from vlmconv.quant.blocks import LAYOUTS
from vlmconv.quant.calibration.samples import Sample
from vlmconv.quant.calibration.scratch_model import ScratchModel, distance
from vlmconv.quant.gptq import Inputs, Rounder
from vlmconv.quant.priors import place

_DEPTHS = 6
#: Errors in either sensitivity the output only through their product, and so alike.
_SAME_KIND = {"attn_k": "attn_q"}
_SAMPLED_ROWS = 64
_PROBE_TYPE = Q4_K


@dataclass(frozen=True)
class QuantizedMatrix:
    """One matrix, quantized on its own. Errors are squared, and relative to the size of its weights and inputs."""

    shape: tuple[int, ...]
    #: The whole matrix in the type that sensitivity is measured with, padded to fill its blocks.
    data: Bytes
    weight_errors: Mapping[TensorType, float]
    #: From the CPU back end's rounding of the inputs to 8 bits, by block size.
    input_errors: Mapping[int, float]

    def values(self) -> Floats:
        return decode(self.data, _PROBE_TYPE).reshape(-1, _filled(self.shape[-1]))[:, : self.shape[-1]]


def try_types(matrices: Mapping[str, Tensor], inputs: Inputs, sample: Floats) -> dict[str, QuantizedMatrix]:
    """For matrices that all read `inputs`, of which `sample` holds some."""
    width = _filled(sample.shape[1])
    inputs = inputs.padded(width)
    rounder, (diagonal, low) = Rounder(inputs), inputs.moments()
    sizes = np.abs(np.pad(sample[:: max(len(sample) // 1024, 1)], ((0, 0), (0, width - sample.shape[1]))))
    steps = {block: sizes.reshape(len(sizes), -1, block).max(axis=2) / 127 for block in (32, 256)}
    variances = {block: np.square(each).mean(axis=0).repeat(block) / 12 for block, each in steps.items()}

    def try_matrix(matrix: Tensor) -> QuantizedMatrix:
        weights = matrix.reshape(-1, matrix.shape[-1]).pad_last(width).numpy()
        rows, squares = weights[:: max(len(weights) // _SAMPLED_ROWS, 1)], np.square(weights).mean(axis=0)
        energy = float(squares.mean() * np.square(inputs.rms).sum()) or 1
        weight_errors = {}
        for type_, data in zip(LAYOUTS, rounder.encode_in_each(rows, list(LAYOUTS)), strict=True):
            errors = decode(data, type_).reshape(rows.shape) - rows
            outputs = np.square(errors) @ diagonal + np.square(errors @ low).sum(axis=1)
            weight_errors[type_] = float(outputs.mean() / energy)
        input_errors = {block: float(squares @ variance / energy) for block, variance in variances.items()}
        return QuantizedMatrix(matrix.shape, rounder.encode(weights, _PROBE_TYPE), weight_errors, input_errors)

    return {name: try_matrix(matrix) for name, matrix in matrices.items()}


def measure_sensitivity(
    model: ScratchModel,
    quantized: Mapping[str, QuantizedMatrix],
    samples: Sequence[Sample],
    exact: Sequence[Floats],
    report: Callable[[int, int], None],
) -> dict[str, dict[TensorType, float]]:
    """Per matrix and type, its share of the squared relative error against the `exact` embeddings of `samples`."""
    groups, measured = groups_of(list(quantized)), []
    for done, group in enumerate(groups):
        report(done, len(groups))
        with model.changed(group, lambda name: quantized[name].values()):
            measured.append(distance(model.run(samples), exact) ** 2)
    sensitivity = fit_sensitivity(
        {name: matrix.weight_errors[_PROBE_TYPE] for name, matrix in quantized.items()}, groups, measured
    )
    return {
        name: {
            t: sensitivity[name] * (error + matrix.input_errors[t.block]) for t, error in matrix.weight_errors.items()
        }
        for name, matrix in quantized.items()
    }


def fit_sensitivity(
    own: Mapping[str, float], groups: Sequence[Sequence[str]], measured: Sequence[float]
) -> dict[str, float]:
    """A factor per matrix such that each group's `own` errors add up to what was measured, by proportional fitting."""
    sensitivity = dict.fromkeys(own, 1.0)
    for _ in range(30):
        for group, error in zip(groups, measured, strict=True):
            if predicted := sum(sensitivity[name] * own[name] for name in group):
                for name in group:
                    sensitivity[name] *= max(error, 1e-12) / predicted
    return sensitivity


def groups_of(names: Sequence[str]) -> list[tuple[str, ...]]:
    groups = defaultdict(list)
    for name in names:
        if found := place(name, names):
            tower, kind, index, depth = found
            # The last block is a group of its own: no later one evens out its errors.
            level = _DEPTHS - 1 if index == depth - 1 else min(index * _DEPTHS // depth, _DEPTHS - 2)
            groups[f"{tower} at {level}"].append(name)
            groups[f"{tower} {_SAME_KIND.get(kind, kind)}"].append(name)
        else:
            groups[name].append(name)
    return list(dict.fromkeys(map(tuple, groups.values())))


def _filled(width: int) -> int:
    return width + -width % _PROBE_TYPE.block
