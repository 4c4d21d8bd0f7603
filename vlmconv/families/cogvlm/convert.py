"""EVA-CLIP and a gated MLP. The model's code fixes all that a processor would state."""

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Vision, text_width
from vlmconv.conversion.names import Bare, Changed, Names, Table
from vlmconv.conversion.rewrites.pinpoints import stretch_to_one_view
from vlmconv.conversion.workarounds import class_row_last
from vlmconv.core.config import Config
from vlmconv.core.errors import SourceError
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.cogvlm import COGVLM
from vlmconv.families.shared.differences import PLAIN_LETTERBOXING
from vlmconv.families.shared.towers.siglip import CLIP_PIXELS
from vlmconv.mmproj.metadata import Value

_STEM: Table = {
    "patch_embedding.proj": "patch_embd",
    "patch_embedding.cls_embedding": Bare("class_embd"),
    "patch_embedding.position_embedding": Changed("position_embd", lambda table, _: class_row_last(table)),
    "boi": Bare("boi"),
    "eoi": Bare("eoi"),
}
_BLOCK = {
    "attention.query_key_value": "attn_qkv",
    "attention.dense": "attn_out",
    "input_layernorm": "ln1",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    "post_attention_layernorm": "ln2",
}
_PROJECTOR = {
    "linear_proj": "model.fc",
    "norm1": "post_fc_norm",
    "dense_h_to_4h": "up",
    "gate_proj": "gate",
    "dense_4h_to_h": "down",
}


@register(COGVLM)
class CogVlm(Converter[Vision]):
    projector = "cogvlm"
    layouts = "THUDM's for transformers"
    names = (
        Names("vision", "v", _STEM)
        | Names("vision.transformer.layers.{block}", "v.blk.{block}", _BLOCK)
        | Names("vision.linear_proj", "mm", _PROJECTOR)
    )

    def hparams(self, config: Config) -> Vision:
        if self.holds("vision.conv."):
            raise SourceError("this is CogVLM2: llama.cpp has no graph for the convolution before its projector")
        self.tower.require("in_channels", 3)
        return Vision.from_config(
            self.tower,
            self.processor,
            mean=CLIP_PIXELS["image_mean"],
            std=CLIP_PIXELS["image_std"],
            output_width=text_width(config, ""),
        )

    def rewrite(self, tensors: dict[str, Tensor], metadata: dict[str, Value], hparams: Vision) -> None:
        if not stretch_to_one_view(self, metadata):
            self.warn_of(PLAIN_LETTERBOXING)
