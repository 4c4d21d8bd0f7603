"""DeepSeek-OCR and Unlimited-OCR: SAM, then CLIP without its patch embedding."""

from vlmconv.config import Config
from vlmconv.conversion.hparams import Vision, depth
from vlmconv.conversion.names import Bare, Drop, Names
from vlmconv.conversion.registry import register
from vlmconv.families.deepseek_ocr.convert_sam import ODD_MARGIN, SAM_NAMES, OnSam
from vlmconv.families.shared.towers.siglip import BLOCK, SIGLIP_PIXELS, clip_names
from vlmconv.mmproj.graphs import deepseekocr
from vlmconv.tensor import Tensor, concat

ENCODER_DEFAULTS = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}

_ORIGINAL = "vision_config.width.clip-l-14-224"


def _clip_names(root: str) -> Names:
    return clip_names(root) | Names(root, table={"embeddings.patch_embedding.weight": Drop()})


@register("DeepseekOCRForCausalLM", model_types=["DeepseekOCR"], examples=["deepseek-ai/DeepSeek-OCR"])
class DeepSeekOCR(OnSam):
    family = "DeepSeek-OCR"
    projector = "deepseekocr"
    reference = "transformers' Unlimited-OCR, which has the same encoder"
    differences = (
        "for the tiles of images over 640 pixels, llama.cpp resizes both position tables differently from the "
        "model, so only the overview's embeddings are exact",
        ODD_MARGIN,
    )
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
        """transformers holds Q, K and V apart."""
        for name in [name for name in tensors if ".attn_q." in name]:
            thirds = [name.replace(".attn_q.", f".attn_{part}.") for part in "qkv"]
            tensors[name.replace(".attn_q.", ".attn_qkv.")] = concat([tensors[third] for third in thirds])
            for third in thirds:
                del tensors[third]


@register(
    "UnlimitedOCRForCausalLM",
    "UnlimitedOcrForConditionalGeneration",
    model_types=["unlimited-ocr", "unlimited_ocr"],
    examples=["baidu/Unlimited-OCR"],
)
class UnlimitedOCR(DeepSeekOCR):
    family = "Unlimited-OCR"
    layouts = "Baidu, transformers"
    reference = "transformers"
    processor_defaults = SIGLIP_PIXELS | {"max_patches": 32}
