"""What Gemma 4's encoders share: linear layers with clamps, and the image processor."""

from collections.abc import Mapping

import numpy as np

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Vision
from vlmconv.conversion.names import Bare, Rule
from vlmconv.core.config import Config
from vlmconv.core.tensor import Tensor
from vlmconv.mmproj.metadata import Value, u32
from vlmconv.projectors.graphs.gemma4v import BOUNDS, SOFT_TOKENS

#: The runtime needs the key, and does not use it.
NOMINAL_SIZE = 224

_LARGEST = np.finfo(np.float32).max


def clamped_names(table: Mapping[str, str]) -> dict[str, Rule]:
    """Rules for the matrix and the four bounds of each of these layers."""
    parts = {"linear.weight": "weight", **{bound: bound for bound in BOUNDS}}
    return {
        f"{source}.{old}": Bare(f"{target}.{new}") for source, target in table.items() for old, new in parts.items()
    }


def expected_bounds(prefix: str, table: Mapping[str, str], tower: Config) -> dict[str, bool]:
    clamps = tower.flag("use_clipped_linears")
    return {f"{prefix}.blk.{{block}}.{target}.{bound}": clamps for target in table.values() for bound in BOUNDS}


def finish_bounds(tensors: dict[str, Tensor]) -> None:
    """GGUF has no scalars, and an infinite bound, which means no bound, would count as a damaged weight."""
    for name in [name for name in tensors if name.endswith(BOUNDS)]:
        tensors[name] = tensors[name].reshape(1).map_rows(lambda rows: rows.clip(-_LARGEST, _LARGEST), "as a bound")


class Gemma4Images(Converter[Vision]):
    resample = 3
    processor_defaults = {
        "do_normalize": False,
        "image_mean": (0.0, 0.0, 0.0),
        "image_std": (1.0, 1.0, 1.0),
        "max_soft_tokens": 280,
    }
    required_section = "vision_config"

    def image_keys(self, tower: Config) -> dict[str, Value]:
        for key in ("patch_size", "pooling_kernel_size"):
            self.processor.require(key, tower.integer(key), why=f"the model's config has {tower.integer(key)}")
        return {
            "projector.scale_factor": u32(tower.integer("pooling_kernel_size")),
            SOFT_TOKENS: u32(self.processor.integer("max_soft_tokens")),
        }
