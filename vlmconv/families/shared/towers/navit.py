"""The SigLIP tower of MiniCPM-V, which takes slices of any shape and looks their positions up in one table."""

from collections.abc import Mapping
from typing import Any

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Vision
from vlmconv.core.config import Config
from vlmconv.families.shared.differences import EXTRA_SLICE
from vlmconv.mmproj.metadata import Value, u32
from vlmconv.projectors.graphs.geometry import MAX_TILES
from vlmconv.projectors.graphs.slicing import POSITION_SIDE

SLICING_DEFAULTS = {"max_slice_nums": 9, "scale_resolution": 448}

_PROJECTOR_EPS = 1e-6


class SlicedSiglip(Converter[Vision]):
    resample = 3

    def sliced_vision(self, tower: Config, keys: Mapping[str, Value], **given: Any) -> Vision:
        """As `Vision.from_config`, but `image_size` is the side of a slice: the tower's only sizes its table."""
        processor = self.processor
        most = processor.integer("max_slice_nums", maximum=MAX_TILES) if processor.switch("slice_mode", True) else 1
        if most == 1:
            self.warn_of(EXTRA_SLICE)
        side = processor.integer("scale_resolution")
        vision = Vision.from_config(
            tower, processor, image_size=side, keys={**keys, "max_slice_nums": u32(most)}, **given
        )
        if tower.side("image_size") // vision.patch_size != POSITION_SIDE:
            tower.refuse("image_size", f"llama.cpp needs a position table of {POSITION_SIDE} patches a side")
        why = f"llama.cpp has one epsilon for the tower and the projector, whose own is {_PROJECTOR_EPS}"
        tower.require("layer_norm_eps", _PROJECTOR_EPS, why=why)
        return vision

    def expected(self, config: Config) -> Mapping[str, bool]:
        return {"v.post_ln.weight": True, "v.post_ln.bias": True}
