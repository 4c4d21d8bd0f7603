"""LFM2-VL and LFM2.5-VL."""

from collections.abc import Mapping
from math import isqrt

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import GELUS, Vision, blocks_up_to, depth, text_width
from vlmconv.conversion.names import Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor, full
from vlmconv.families.lfm2_vl import LFM2_VL, TOKEN_LIMITS
from vlmconv.families.shared.differences import THUMBNAIL
from vlmconv.families.shared.towers.patches import patch_kernel
from vlmconv.families.shared.towers.siglip import SIGLIP_DEFAULTS, SIGLIP_PIXELS, siglip_names
from vlmconv.mmproj.metadata import Value, boolean, f32, string, u32
from vlmconv.projectors.graphs.dynamic import TRAINED_IMAGE_KEYS
from vlmconv.projectors.graphs.geometry import MAX_TILES
from vlmconv.projectors.graphs.lfm2 import CELLS, FILTERS
from vlmconv.projectors.graphs.lfm2 import THUMBNAIL as THUMBNAIL_KEY

MODEL_DEFAULTS = {"downsample_factor": 2, "projector_bias": True, "projector_use_layernorm": True}
PROCESSOR_DEFAULTS = {
    "resample": 2,
    "do_image_splitting": True,
    "min_tiles": 2,
    "max_tiles": 10,
    "tile_size": 512,
    "max_pixels_tolerance": 2.0,
    "use_thumbnail": True,
    "min_image_tokens": 64,
    "max_image_tokens": 256,
}


@register(LFM2_VL)
class Lfm2VL(Converter[Vision]):
    projector = "lfm2"
    layouts = "Liquid AI, transformers"
    processor_defaults = SIGLIP_PIXELS | PROCESSOR_DEFAULTS
    tower_defaults = SIGLIP_DEFAULTS | {"num_patches": 256}
    names = siglip_names("vision_tower") | Names(
        "multi_modal_projector", "mm", {"layer_norm": "input_norm", "linear_1": "1", "linear_2": "2"}
    )

    @property
    def model(self) -> Config:
        return self.config.with_defaults(MODEL_DEFAULTS)

    def hparams(self, config: Config) -> Vision:
        config.require("projector_hidden_act", *GELUS)
        tower = self.tower
        patch, merge = tower.side("patch_size"), self.model.integer("downsample_factor", minimum=2)
        for key, value in (("encoder_patch_size", patch), ("downsample_factor", merge)):
            self.processor.require(key, value, why=f"the model's config has {value}")
        return Vision.from_config(
            tower,
            self.processor,
            blocks=self._blocks(config, depth(tower, "num_hidden_layers")),
            image_size=isqrt(tower.integer("num_patches")) * patch,
            output_width=text_width(config),
            keys={"projector.scale_factor": u32(merge), **self._sizing(patch * merge), **self._tiling()},
        )

    def _blocks(self, config: Config, stated: int) -> int:
        """Liquid AI's own code cuts the tower at `vision_feature_layer` and saves it so; transformers does not."""
        if not config.has("vision_feature_layer") or config.index("vision_feature_layer") == -1:
            return stated
        if f"vision_tower.encoder.layers.{stated - 1}.mlp.fc1.weight" in self.job.checkpoint.tensors:
            self.findings.warn(f"ignored vision_feature_layer, as transformers does: all {stated} blocks are stored")
            return stated
        layer = config.index("vision_feature_layer")
        return blocks_up_to(config, "vision_feature_layer", layer if layer < 0 else layer + 1, stated)

    def _sizing(self, step: int) -> dict[str, Value]:
        processor = self.processor
        processor.switch("do_resize", True)  # Its processor resizes either way, and the published ones say false.
        algorithm = FILTERS.get(processor.integer("resample", minimum=0))
        if algorithm is None:
            processor.require("resample", *FILTERS)
        keys = {"image_resize_algo": string(algorithm or "")}
        cells = [
            processor.integer(f"{end}_image_tokens", maximum=max(2**31 // step**2 - 1, 1)) for end in ("min", "max")
        ]
        if tuple(cells) != CELLS:
            keys |= {key: u32(count * step**2) for key, count in zip(TRAINED_IMAGE_KEYS, cells, strict=True)}
            cure = "Run it with --image-min-tokens {} --image-max-tokens {}".format(*cells)
            self.warn_of(TOKEN_LIMITS.detailed(cure=cure))
        return keys

    def _tiling(self) -> dict[str, Value]:
        processor = self.processor
        splits = processor.flag("do_image_splitting")
        least, most = (processor.integer(f"{end}_tiles", maximum=MAX_TILES) if splits else 1 for end in ("min", "max"))
        keys = {
            "preproc_min_tiles": u32(least),
            "preproc_max_tiles": u32(most),
            "preproc_tile_size": u32(processor.integer("tile_size")),
            "preproc_max_pixels_tolerance": f32(processor.number("max_pixels_tolerance")),
        }
        if most > 1 and not processor.flag("use_thumbnail"):
            keys[THUMBNAIL_KEY] = boolean(False)
            self.warn_of(THUMBNAIL)
        return keys

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        tensors["v.patch_embd.weight"] = patch_kernel(tensors["v.patch_embd.weight"], hparams)
        if not self.model.flag("projector_bias"):
            for layer in ("mm.1", "mm.2"):
                if f"{layer}.bias" in tensors:
                    self.model.refuse("projector_bias", "the checkpoint holds such biases")
                tensors[f"{layer}.bias"] = full(tensors[f"{layer}.weight"].shape[:1], 0)

    def expected(self, config: Config) -> Mapping[str, bool]:
        return {f"mm.input_norm.{part}": self.model.flag("projector_use_layernorm") for part in ("weight", "bias")}
