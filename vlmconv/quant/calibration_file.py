"""One model's activation statistics and sensitivities, and their file. Applying them runs no model."""

from __future__ import annotations

import hashlib
import json
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlmconv.core.errors import FormatError
from vlmconv.core.files import file_digest
from vlmconv.mmproj.contents import Draft
from vlmconv.mmproj.types import TensorType
from vlmconv.quant import array_file
from vlmconv.quant.blocks import LAYOUTS
from vlmconv.quant.conditioning import LARGEST_FOLD, Rewrites, Tensors
from vlmconv.quant.gptq import Inputs
from vlmconv.quant.shrinking import shrunk, unshrunk

_INDEX = "vlmconv.calibration"


@dataclass(frozen=True)
class Calibration:
    #: Of the measured matrices, before the rewrites: as they are and, if that differs, in a shrunk tower.
    fingerprints: tuple[str, ...]
    rewrites: Rewrites
    #: The statistics of each matrix's inputs, after the rewrites. Matrices with one input share one object.
    inputs: Mapping[str, Inputs]
    #: Per matrix and block type, the share of the embeddings' squared relative error.
    errors: Mapping[str, Mapping[TensorType, float]]
    #: Format 1 has no checksum. A loaded file keeps its format, since locks and mmproj files hold its digest.
    format: int = 2
    #: The calibration as it was saved, if this one was transferred to another form of the tower.
    saved: Calibration | None = None

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256((self.saved or self).to_bytes()).hexdigest()

    def suits(self, draft: Draft) -> bool:
        """Whether this was measured on these weights."""
        return self.fits(draft.tensors) and any(each in self.fingerprints for each in fingerprints(draft, self.inputs))

    def fits(self, tensors: Tensors) -> bool:
        widths = {name: len(inputs.rms) for name, inputs in self.inputs.items()}
        widths |= {f"{block}.ffn_down.weight": len(order) for block, order in self.rewrites.orders.items()}
        widths |= {f"{norm}.weight": len(factors) for norm, factors in self.rewrites.folds.items()}
        return all(name in tensors and tensors[name].shape[-1:] == (width,) for name, width in widths.items())

    def to_bytes(self) -> bytes:
        """A safetensors file, with all that is not an array as JSON in its metadata."""
        owners = {inputs: name for name, inputs in sorted(self.inputs.items())}
        arrays: dict[str, NDArray[Any]] = {f"order/{block}": order for block, order in self.rewrites.orders.items()}
        arrays |= {f"fold/{norm}": factors for norm, factors in self.rewrites.folds.items()}
        for inputs, name in owners.items():
            arrays |= {f"rms/{name}": inputs.rms, f"factors/{name}": inputs.factors}
        index: dict[str, Any] = {
            "format": self.format,
            "inputs": {name: owners[inputs] for name, inputs in self.inputs.items()},
            "errors": {name: {str(t): error for t, error in each.items()} for name, each in self.errors.items()},
        }

        def packed(**more: object) -> bytes:
            return array_file.pack(arrays, {_INDEX: json.dumps(index | more, sort_keys=True)})

        if self.format == 1:
            return packed(fingerprint=self.fingerprints[0])
        index["fingerprints"] = self.fingerprints
        return packed(checksum=hashlib.sha256(packed()).hexdigest())

    @staticmethod
    def load(path: Path) -> Calibration:
        advice = "Give --calibrate a folder of images or audio, or a file that --save-calibration wrote"
        if not os.path.isfile(path):
            raise FormatError(f"{path} is neither a folder nor a file. {advice}")
        try:
            arrays, metadata = array_file.unpack(path)
            index = json.loads(metadata[_INDEX])
            calibration = _parse(index, arrays)
            with np.errstate(all="ignore"):
                # Writing it again computes the checksum anew.
                is_whole = _is_plausible(calibration) and (
                    index["format"] == 1 or calibration.digest == file_digest(path)
                )
        except (OSError, RecursionError, ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
            raise FormatError(f"{path} is damaged, or is no calibration that this version reads. {advice}") from error
        if not is_whole:
            raise FormatError(f"{path} is damaged. Copy it again, or give --calibrate a folder to measure anew")
        return calibration


def fingerprints(draft: Draft, names: Collection[str]) -> Iterator[str]:
    """A shrunk F16 file has lost the last bits of its smallest weights, so it matches only in that form."""
    yield fingerprint((plain := unshrunk(draft)).tensors, names)
    if (other := shrunk(plain)) is not plain:
        yield fingerprint(other.tensors, names)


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
    if index["format"] not in (1, 2):
        raise ValueError("another format")
    prints = [index["fingerprint"]] if index["format"] == 1 else index["fingerprints"]
    rewrites = Rewrites(section("order"), section("fold"))
    return Calibration(tuple(map(str, prints)), rewrites, inputs, errors, index["format"])


def _is_plausible(calibration: Calibration) -> bool:
    """Whether measuring can give these values. In a file without a checksum, this finds the damage that matters."""
    orders, folds = calibration.rewrites.orders.values(), calibration.rewrites.folds.values()
    return (
        all(map(_are_plausible, set(calibration.inputs.values())))
        and all(o.dtype == np.int32 and np.array_equal(np.sort(o), np.arange(o.size)) for o in orders)
        and all(each.ndim == 1 and ((each >= 1 / LARGEST_FOLD) & (each <= LARGEST_FOLD)).all() for each in folds)
        and all(0 <= error < math.inf for each in calibration.errors.values() for error in each.values())
    )


def _are_plausible(inputs: Inputs) -> bool:
    if inputs.factors.ndim != 2 or inputs.rms.shape != inputs.factors.shape[:1] or not inputs.rms.size:
        return False
    # Every RMS has a floor near the median, which is itself near zero only where most inputs are inactive.
    median = float(np.median(inputs.rms))
    most = 1e6 * median if median > 1e-12 else 1e6
    correlations = np.square(inputs.factors, dtype=np.float32).sum(axis=1)  # Of each input with itself: about 1.
    return bool(((inputs.rms > 1e-5 * median) & (inputs.rms < most) & (correlations < 4)).all())
