"""PaddleOCR-VL."""

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import GELUS, Activation, Vision, text_width
from vlmconv.conversion.names import Drop, Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.paddleocr import PADDLEOCR_VL
from vlmconv.families.shared.towers.pixel_limits import limit_keys, pixel_limits, require_cells, size_defaults
from vlmconv.families.shared.towers.qwen import require_rotary, require_table
from vlmconv.families.shared.towers.siglip import CLIP_PIXELS, SIGLIP_DEFAULTS, siglip_names

TOWER_DEFAULTS = SIGLIP_DEFAULTS | {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "image_size": 384,
    "patch_size": 14,
}

_PROJECTOR = {"pre_norm": "input_norm", "linear_1": "1", "linear_2": "2"}


@register(PADDLEOCR_VL)
class PaddleOcrVL(Converter[Vision]):
    projector = "paddleocr"
    layouts = "PaddlePaddle, transformers"
    resample = 3
    processor_defaults = CLIP_PIXELS | size_defaults(384 * 384, 1536 * 1536)
    tower_defaults = TOWER_DEFAULTS
    names = (
        siglip_names("visual")
        | Names("visual", "", {"embeddings.packing_position_embedding": Drop()})
        | Names("mlp_AR", "mm", _PROJECTOR)
        | Names("projector", "mm", _PROJECTOR)
    )

    def hparams(self, config: Config) -> Vision:
        tower = self.tower
        require_rotary(tower)
        tower.require("spatial_merge_size", 2)
        tower.require("hidden_act", *GELUS, why="llama.cpp gives the tower the projector's activation, which is GELU")
        require_cells(self.processor, tower.side("patch_size"))
        return Vision.from_config(
            tower,
            self.processor,
            activation=Activation.GELU,
            output_width=text_width(config, "text_config", ""),
            keys=limit_keys(pixel_limits(self.processor)),
        )

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        require_table(tensors, hparams)
