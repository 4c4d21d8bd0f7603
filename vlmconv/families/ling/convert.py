"""Ling 3 VL: Qwen3.5's tower, whose merger is only a norm, and a projector of its own."""

from vlmconv.conversion.hparams import Vision, text_width
from vlmconv.conversion.names import Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.families.ling import LING3
from vlmconv.families.qwen.convert import QWEN35_DEFAULTS, Qwen3VL
from vlmconv.families.shared.towers.siglip import CLIP_PIXELS
from vlmconv.mmproj.metadata import Value, u32


@register(LING3)
class Ling3(Qwen3VL):
    projector = "ling3vl"
    layouts = "inclusionAI"
    names = Qwen3VL.names | Names(
        "", "mm", {"visual.merger.norm": "input_norm", "linear_proj.0": "0", "linear_proj.2": "2"}
    )
    tower_defaults = QWEN35_DEFAULTS | {"disable_merger_proj": False}
    processor_defaults = CLIP_PIXELS
    merger_list = None
    video = None

    def choose_names(self, config: Config) -> Names:
        return self.names

    def output_width(self, config: Config) -> int | None:
        return text_width(config)

    def keys(self, vision: Vision) -> dict[str, Value]:
        self.tower.require("disable_merger_proj", True)
        self.config.require("norm_query_embeds", False)
        return {"spatial_merge_size": u32(2)}
