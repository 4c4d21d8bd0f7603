"""Step3-VL and Step 3.7, in StepFun's layout and in transformers'."""

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Vision, depth, text_width
from vlmconv.conversion.names import Bare, Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.shared.towers.attention import fuse_attention
from vlmconv.families.shared.towers.perception import BLOCK, built_in_pixels, halved_attention
from vlmconv.families.shared.towers.qwen import require_rotary, require_table
from vlmconv.families.shared.towers.siglip import CLIP_PIXELS
from vlmconv.families.step3 import STEP3
from vlmconv.projectors.graphs.step3vl import LONGEST_SIDE, WINDOW

TOWER_DEFAULTS = {
    "hidden_size": 1536,
    "num_hidden_layers": 47,
    "num_attention_heads": 16,
    "image_size": 728,
    "patch_size": 14,
    "hidden_act": "quick_gelu",
    "layer_norm_eps": 1e-5,
    "mlp_ratio": 8960 / 1536,
}
#: Switches of StepFun's code for which the runtime has one choice.
_FIXED = {"use_cls_token": False, "use_ln_pre": True, "use_ln_post": False, "use_abs_posemb": True, "use_rope2d": True}


@register(STEP3)
class Step3(Converter[Vision]):
    projector = "step3vl"
    layouts = "StepFun, transformers"
    resample = 2
    square_input = True
    tower_defaults = TOWER_DEFAULTS
    processor_defaults = CLIP_PIXELS | {"max_image_size": LONGEST_SIDE}
    names = (
        Names("vision_model.transformer.resblocks.{block}", "v.blk.{block}", {
            **BLOCK, "attn.in_proj_weight": Bare("attn_qkv.weight"), "attn.in_proj_bias": Bare("attn_qkv.bias"),
        })
        | Names("vision_model.layers.{block}", "v.blk.{block}", {**BLOCK, **halved_attention("self_attn")})
        | Names("vision_model", "", {
            "conv1": "v.patch_embd", "embeddings.patch_embedding": "v.patch_embd",
            "positional_embedding": Bare("v.position_embd.weight"), "embeddings.position_embedding": "v.position_embd",
            "ln_pre": "v.pre_ln", "pre_layernorm": "v.pre_ln",
            "vit_downsampler1": "mm.0", "downsampler1": "mm.0", "vit_downsampler2": "mm.1", "downsampler2": "mm.1",
        })
        | Names("", "", {"vit_large_projector": "mm.model.fc", "multi_modal_projector": "mm.model.fc"})
    )  # fmt: skip

    def hparams(self, config: Config) -> Vision:
        tower, processor = self.tower, self.processor
        require_rotary(tower)
        tower.require_each(_FIXED)
        config.require("projector_bias", False)
        config.require("understand_projector_stride", 2)
        processor.require("patch_size", WINDOW)
        width = tower.integer("width", "hidden_size")
        return Vision.from_config(
            tower,
            processor,
            width=width,
            heads=tower.integer("heads", "num_attention_heads"),
            blocks=depth(tower, "layers", "num_hidden_layers"),
            ffn=int(width * tower.number("mlp_ratio")),
            output_width=text_width(config),
            keys={"projector.scale_factor": 4, "preproc_image_size": processor.integer("max_image_size")},
            **built_in_pixels(processor),
        )

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        fuse_attention(tensors)
        require_table(tensors, hparams)
