"""Batch norms, in whose place the runtime has a scale and a shift."""

from functools import partial

import numpy as np

from vlmconv.conversion.names import Bare, Drop, Table
from vlmconv.core.tensor import Floats, Tensor, compute


def batch_norm_names(source: str, target: str) -> Table:
    """Rules that carry the statistics along, for `fold_batch_norm`."""
    return {
        source: target,
        f"{source}.running_mean": Bare(f"{target}.mean"),
        f"{source}.running_var": Bare(f"{target}.variance"),
        f"{source}.num_batches_tracked": Drop(),
    }


def fold_batch_norm(tensors: dict[str, Tensor], target: str, channels: int, eps: float) -> None:
    """Call it in `finish`."""
    names = [f"{target}.{part}" for part in ("weight", "bias", "mean", "variance")]
    stored = [tensors[name] for name in names]
    if wrong := next((tensor for tensor in stored if tensor.shape != (channels,)), None):
        raise wrong.misfit(f"the convolution has {channels} channels")
    for index, name in enumerate(names[:2]):
        tensors[name] = compute(partial(_folded, index, eps), (channels,), stored[index].origin, *stored)
    del tensors[names[2]], tensors[names[3]]


def _folded(index: int, eps: float, weight: Floats, bias: Floats, mean: Floats, variance: Floats) -> Floats:
    scale: Floats = weight / np.sqrt(variance + np.float32(eps))
    return bias - mean * scale if index else scale
