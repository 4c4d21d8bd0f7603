"""A tower like Qwen2.5-VL's, with grouped-query attention within bands."""

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Vision, depth
from vlmconv.conversion.names import Bare, Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.mimo import MIMO
from vlmconv.families.shared.towers.pixel_limits import limit_keys, pixel_limits, require_cells
from vlmconv.families.shared.towers.qwen import (
    GATED_FFN,
    NOMINAL_SIZE,
    cut_patch_kernel,
    output_width,
    qwen_names,
    require_qwen_tower,
)
from vlmconv.projectors.graphs.mimo import BAND, COLUMN_BAND, FULL


@register(MIMO)
class MimoVision(Converter[Vision]):
    projector = "mimovl"
    layouts = "Xiaomi"
    has_reference = False
    resample = 3
    tower_defaults = {"qk_channels": 64, "rms_norm_eps": 1e-6}
    names = (
        qwen_names("visual", fused=True)
        | Names("visual.blocks.{block}", "v.blk.{block}", {**GATED_FFN, "attn.sinks": Bare("attn_sinks")})
        | Names("visual.merger", "", {"ln_q": "v.post_ln", "mlp.0": "mm.0", "mlp.2": "mm.2"})
    )
    required_section = "vision_config"

    @property
    def shared_heads(self) -> int:
        return self.tower.integer("num_key_value_heads", "num_heads")

    def hparams(self, config: Config) -> Vision:
        tower = self.tower
        require_qwen_tower(tower)
        require_cells(self.processor, tower.side("patch_size"))
        tower.require("use_sink", True)
        blocks, full = depth(tower, "depth"), tower.integers("fullatt_block_indexes", default=())
        orders = tower.integers("vit_window_attn_types", default=(BAND,) * blocks)
        if len(orders) != blocks:
            tower.refuse("vit_window_attn_types", f"the tower has {blocks} blocks")
        modes = [FULL if at in full else COLUMN_BAND if order == 1 else BAND for at, order in enumerate(orders)]
        return Vision.from_config(
            tower,
            self.processor,
            eps=tower.number("rms_norm_eps"),
            image_size=NOMINAL_SIZE,
            output_width=output_width(config, tower),
            keys={
                "attention.head_count_kv": self.shared_heads,
                "spatial_merge_size": 2,
                "window_size": tower.integer("visual_token_window_size"),
                "wa_pattern_mode": modes,
                **limit_keys(pixel_limits(self.processor)),
            },
        )

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        cut_patch_kernel(tensors)
        rows = (hparams.heads + 2 * self.shared_heads) * self.tower.integer("qk_channels")
        if (fused := tensors["v.blk.0.attn_qkv.weight"]).shape[0] != rows:
            raise fused.misfit(f"the numbers of heads and qk_channels imply {rows} rows")
        self.findings.warn(
            "llama.cpp takes each attention sink as a key of its own, while the code beside the checkpoint and vLLM "
            "add it to the first key's score; which of them matches training is not known"
        )
