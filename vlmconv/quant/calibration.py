"""What was measured on one model, and the file that keeps it. Using it needs neither the media nor the runtime."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlmconv.errors import FormatError
from vlmconv.mmproj.types import TensorType
from vlmconv.quant import array_file, conditioning
from vlmconv.quant.blocks import LAYOUTS
from vlmconv.quant.conditioning import Tensors
from vlmconv.quant.feedback import Inputs
from vlmconv.tensor import Floats, Tensor

_FORMAT = 1
_INDEX = "vlmconv.calibration"


@dataclass(frozen=True)
class Rewrites:
    """A new order for the FFN of some blocks, and factors to fold into some norms."""

    orders: Mapping[str, NDArray[np.int32]] = field(default_factory=dict)
    folds: Mapping[str, Floats] = field(default_factory=dict)

    def __or__(self, other: Rewrites) -> Rewrites:
        return Rewrites({**self.orders, **other.orders}, {**self.folds, **other.folds})

    def apply(self, tensors: Tensors) -> dict[str, Tensor]:
        result = dict(tensors)
        for norm, factors in self.folds.items():
            result |= conditioning.fold(result, norm, factors)
        for block, order in self.orders.items():
            result |= conditioning.reorder_ffn(result, block, order)
        return result


@dataclass(frozen=True)
class Calibration:
    #: Of the measured matrices, before the rewrites.
    fingerprint: str
    rewrites: Rewrites
    #: What each matrix reads, after the rewrites. Matrices that read the same share one object.
    inputs: Mapping[str, Inputs]
    #: Per matrix and block type, the share of the embeddings' squared relative error.
    errors: Mapping[str, Mapping[TensorType, float]]

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.to_bytes()).hexdigest()

    def suits(self, tensors: Tensors) -> bool:
        """Whether this was measured on these tensors."""
        widths = {name: len(inputs.rms) for name, inputs in self.inputs.items()}
        widths |= {f"{block}.ffn_down.weight": len(order) for block, order in self.rewrites.orders.items()}
        widths |= {f"{norm}.weight": len(factors) for norm, factors in self.rewrites.folds.items()}
        if not all(name in tensors and tensors[name].shape[-1:] == (width,) for name, width in widths.items()):
            return False
        return fingerprint(tensors, self.inputs) == self.fingerprint

    def to_bytes(self) -> bytes:
        """A safetensors file, with all that is not an array as JSON in its metadata."""
        owners = {inputs: name for name, inputs in sorted(self.inputs.items())}
        arrays: dict[str, NDArray[Any]] = {f"order/{block}": order for block, order in self.rewrites.orders.items()}
        arrays |= {f"fold/{norm}": factors for norm, factors in self.rewrites.folds.items()}
        for inputs, name in owners.items():
            arrays |= {f"rms/{name}": inputs.rms, f"factors/{name}": inputs.factors}
        index = {
            "format": _FORMAT,
            "fingerprint": self.fingerprint,
            "inputs": {name: owners[inputs] for name, inputs in self.inputs.items()},
            "errors": {name: {str(t): error for t, error in each.items()} for name, each in self.errors.items()},
        }
        return array_file.pack(arrays, {_INDEX: json.dumps(index, sort_keys=True)})

    @staticmethod
    def load(path: Path) -> Calibration:
        advice = "Give --calibrate a folder of images or sounds, or a file that --save-calibration wrote"
        if not os.path.isfile(path):
            raise FormatError(f"{path} is neither a folder nor a file. {advice}")
        try:
            arrays, metadata = array_file.unpack(path)
            return _parse(json.loads(metadata[_INDEX]), arrays)
        except (OSError, RecursionError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise FormatError(f"{path} is not a calibration that this version can read. {advice}") from error


def fingerprint(tensors: Tensors, names: Iterable[str]) -> str:
    """Tells models apart by the first row of each matrix. In F16, so that a checkpoint and its F16 file agree."""
    digest = hashlib.sha256()
    for name in sorted(names):
        tensor = tensors[name]
        with np.errstate(over="ignore"):
            row = tensor.floats(0, tensor.shape[-1]).astype("<f2")
        digest.update(f"{name} {tensor.size}".encode(errors="replace") + row.tobytes())
    return digest.hexdigest()


def _parse(index: Any, arrays: Mapping[str, NDArray[Any]]) -> Calibration:
    def section(title: str) -> dict[str, NDArray[Any]]:
        return {key.removeprefix(f"{title}/"): arrays[key] for key in sorted(arrays) if key.startswith(f"{title}/")}

    shared = {name: Inputs(rms, arrays[f"factors/{name}"]) for name, rms in section("rms").items()}
    inputs = {name: shared[owner] for name, owner in index["inputs"].items()}
    errors = {name: {type_: float(index["errors"][name][type_.name]) for type_ in LAYOUTS} for name in inputs}
    rewrites = Rewrites(section("order"), section("fold"))
    sound = (
        index["format"] == _FORMAT
        and all(np.isfinite(array).all() for array in arrays.values())
        and all(each.factors.ndim == 2 and each.rms.shape == each.factors.shape[:1] for each in shared.values())
        and all(o.dtype == np.int32 and np.array_equal(np.sort(o), np.arange(o.size)) for o in rewrites.orders.values())
        and all(factors.ndim == 1 and (factors > 0).all() for factors in rewrites.folds.values())
    )
    if not sound:
        raise ValueError("another format, or impossible values")
    return Calibration(str(index["fingerprint"]), rewrites, inputs, errors)
