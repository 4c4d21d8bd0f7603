"""The embedding of images for understanding. Its twin for generating them, in `fm_modules`, is left out."""

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Vision
from vlmconv.conversion.names import Drop, Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.families.sensenova import SENSENOVA
from vlmconv.families.shared.towers.pixel_limits import limit_keys
from vlmconv.families.shared.towers.qwen import NOMINAL_SIZE


@register(SENSENOVA)
class SenseNova(Converter[Vision]):
    projector = "sensenova_u1"
    layouts = "SenseTime"
    tower_defaults = {
        "hidden_size": 1024,
        "llm_hidden_size": 2048,
        "patch_size": 16,
        "min_pixels": 65_536,
        "max_pixels": 4_194_304,
    }
    names = Names("vision_model.embeddings", "", {"patch_embedding": "v.patch_embd", "dense_embedding": "mm.0"})
    names |= Names(table={"fm_modules": Drop()})

    def hparams(self, config: Config) -> Vision:
        tower = self.tower
        # The makers' config class wraps two of its settings in lists, and saves them so.
        tower.require("downsample_ratio", 0.5, [0.5])
        tower.require("rope_theta_vision", 10_000)
        limits = tower.integer("min_pixels"), tower.integer("max_pixels")
        if limits[0] > limits[1]:
            tower.refuse("min_pixels", f"max_pixels is {limits[1]}")
        return Vision.from_config(
            tower,
            self.processor,
            heads=1,
            blocks=0,
            ffn=0,
            eps=1e-6,
            activation=None,
            image_size=NOMINAL_SIZE,
            mean=(0.485, 0.456, 0.406),
            std=(0.229, 0.224, 0.225),
            output_width=next(iter(tower.integers("llm_hidden_size")), None),
            keys={"spatial_merge_size": 2, **limit_keys(limits)},
        )
