"""DeepSeek-OCR and Unlimited-OCR: SAM, then CLIP without its patch embedding."""

from vlmconv.conversion.hparams import Vision, depth
from vlmconv.conversion.names import Bare, Drop, Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.deepseek_ocr import DEEPSEEK_OCR, TILE_POSITIONS, UNLIMITED_OCR
from vlmconv.families.deepseek_ocr.convert_sam import SAM_NAMES, OnSam
from vlmconv.families.deepseek_ocr.convert_tiles import LOOKUP, fits, look_up_positions
from vlmconv.families.shared.towers.attention import fuse_attention
from vlmconv.families.shared.towers.siglip import BLOCK, SIGLIP_PIXELS, clip_names
from vlmconv.mmproj.metadata import Value
from vlmconv.projectors.graphs import deepseekocr

ENCODER_DEFAULTS = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}

_ORIGINAL = "vision_config.width.clip-l-14-224"


def _clip_names(root: str) -> Names:
    return clip_names(root) | Names(root, table={"embeddings.patch_embedding.weight": Drop()})


@register(DEEPSEEK_OCR)
class DeepSeekOCR(OnSam):
    projector = "deepseekocr"
    processor_defaults = SIGLIP_PIXELS | {"max_patches": 9}
    names = (
        SAM_NAMES
        | _clip_names("vision_model")
        | Names("vision_model.transformer.layers.{block}", "v.blk.{block}", {**BLOCK, "self_attn.qkv_proj": "attn_qkv"})
        | _clip_names("vision_tower.vision_encoder")
        | Names(table={"image_newline": Bare("v.image_newline")})
    )

    def hparams(self, config: Config) -> Vision:
        clip = config.section("vision_config.encoder_config", _ORIGINAL).with_defaults(ENCODER_DEFAULTS)
        clip.require("hidden_act", "quick_gelu")
        clip.require("layer_norm_eps", 1e-5)
        width = clip.integer("hidden_size", "width")
        return self.vision_on_sam(
            config,
            deepseekocr.DeepSeekOCR.tile,
            {},
            width=width,
            heads=clip.integer("num_attention_heads", "heads"),
            blocks=depth(clip, "num_hidden_layers", "layers"),
            ffn=4 * width if clip.has("width") else clip.integer("intermediate_size"),
            # SAM's: the runtime has both epsilons built in, and its older builds give this one to both encoders.
            eps=1e-6,
        )

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        fuse_attention(tensors)  # transformers holds Q, K and V apart.

    def rewrite(self, tensors: dict[str, Tensor], metadata: dict[str, Value], hparams: Vision) -> None:
        if not LOOKUP.suits(self.job.runtime) or not fits(hparams):
            self.warn_of(TILE_POSITIONS)
            return
        self.solve_sam_table(tensors, deepseekocr.DeepSeekOCR.tile)
        look_up_positions(tensors, metadata, hparams)
        self.apply(LOOKUP)


@register(UNLIMITED_OCR)
class UnlimitedOCR(DeepSeekOCR):
    layouts = "Baidu, transformers"
    processor_defaults = SIGLIP_PIXELS | {"max_patches": 32}
