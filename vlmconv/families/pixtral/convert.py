"""Pixtral and Mistral 3, in transformers' layout and in Mistral's own, and LightOnOCR, which has their tower."""

from collections.abc import Mapping
from typing import Any, ClassVar

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import GELUS, Vision, blocks_up_to, depth, pixel_statistics, text_width
from vlmconv.conversion.names import Names, Rotary, Table
from vlmconv.core.config import Config
from vlmconv.core.errors import SourceError
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.core.text import quoted
from vlmconv.families.pixtral import LIGHTON_OCR, PIXTRAL
from vlmconv.families.shared.towers.siglip import CLIP_PIXELS
from vlmconv.mmproj.metadata import u32
from vlmconv.projectors.graphs.pixtral import BREAK_ROW, ROPE_BASE

#: The tower's code fixes it.
EPS = 1e-5
TOWER_DEFAULTS = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 1024,
    "patch_size": 16,
    "hidden_act": "gelu",
}
LLAVA_DEFAULTS = {
    "vision_feature_layer": -2,
    "vision_feature_select_strategy": "default",
    "multimodal_projector_bias": True,
}
MISTRAL3_DEFAULTS = {"vision_feature_layer": -1, "multimodal_projector_bias": False, "spatial_merge_size": 2}

_BLOCK: Table = {
    **{f"attention.{part}_proj": Rotary(f"attn_{part}", "pair frequency", "frequency pair") for part in "qk"},
    "attention.v_proj": "attn_v", "attention.o_proj": "attn_out",
    "feed_forward.gate_proj": "ffn_gate", "feed_forward.up_proj": "ffn_up", "feed_forward.down_proj": "ffn_down",
}  # fmt: skip
_MISTRAL_BLOCK = {
    "attention.wq": "attn_q", "attention.wk": "attn_k", "attention.wv": "attn_v", "attention.wo": "attn_out",
    "feed_forward.w1": "ffn_gate", "feed_forward.w3": "ffn_up", "feed_forward.w2": "ffn_down",
}  # fmt: skip
_PROJECTOR = {"norm": "input_norm", "patch_merger.merging_layer": "patch_merger", "linear_1": "1", "linear_2": "2"}


def _tower_names(root: str, block: Table) -> Names:
    return Names(root, "v", {"patch_conv": "patch_embd", "ln_pre": "pre_ln"}) | Names(
        f"{root}.transformer.layers.{{block}}", "v.blk.{block}", {"attention_norm": "ln1", "ffn_norm": "ln2", **block}
    )


NAMES = _tower_names("vision_tower", _BLOCK) | Names("multi_modal_projector", "mm", _PROJECTOR)
LIGHTON_NAMES = _tower_names("vision_encoder", _BLOCK) | Names("vision_projection", "mm", _PROJECTOR)
MISTRAL_NAMES = _tower_names("vision_encoder", _MISTRAL_BLOCK) | Names("", "mm", {
    "pre_mm_projector_norm": "input_norm", "patch_merger.merging_layer": "patch_merger",
    "vision_language_adapter.w_in": "1", "vision_language_adapter.w_out": "2",
})  # fmt: skip


@register(PIXTRAL)
class Pixtral(Converter[Vision]):
    projector = "pixtral"
    resample = 3
    processor_defaults = CLIP_PIXELS | {"size.longest_edge": 1024}
    tower_defaults: ClassVar[Mapping[str, Any]] = TOWER_DEFAULTS
    names = NAMES

    @classmethod
    def accepts(cls, config: Config) -> bool:
        implied = None if _is_llava(config) or not config.has("vision_config") else "pixtral"
        return (config.get("vision_config.model_type") or implied) == "pixtral"

    @property
    def merges(self) -> bool:
        return not _is_llava(self.config)

    @property
    def model(self) -> Config:
        return self.config.with_defaults(MISTRAL3_DEFAULTS if self.merges else LLAVA_DEFAULTS)

    @property
    def projector_bias(self) -> bool:
        return self.model.flag("multimodal_projector_bias")

    def hparams(self, config: Config) -> Vision:
        config = self.model
        config.require("projector_hidden_act", *GELUS)
        if self.merges:
            self._check_merger_eps(config.section("text_config"))
        else:
            config.require("vision_feature_select_strategy", "full", why="llama.cpp keeps all of Pixtral's patches")
        layers, stored = config.integers("vision_feature_layer"), depth(self.tower, "num_hidden_layers")
        if len(layers) != 1:
            config.refuse("vision_feature_layer", "llama.cpp reads one layer of a Pixtral tower")
        return self._vision(
            config.integer("spatial_merge_size") if self.merges else 1,
            blocks=blocks_up_to(config, "vision_feature_layer", max(layers, default=-1), stored),
            stored_blocks=stored,
            output_width=text_width(config),
        )

    def _vision(self, merge: int, **given: object) -> Vision:
        tower, processor = self.tower, self.processor
        tower.require("rope_theta", ROPE_BASE)
        tower.require("rope_parameters.rope_theta", ROPE_BASE)
        tower.require("rope_parameters.rope_type", "default", "axial")
        if processor.document.found or not self._has_mistral_settings():
            (mean, std), longest = pixel_statistics(processor), processor.integer("size.longest_edge")
        else:
            self.findings.note("there is no processor file; took the image mean and std that Mistral's code fixes")
            mean, std = processor.channels("image_mean"), processor.channels("image_std")
            longest = tower.side("max_image_size", "image_size")
        keys = {"preproc_image_size": u32(longest), **({"spatial_merge_size": u32(merge)} if self.merges else {})}
        return Vision.from_config(tower, processor, eps=EPS, mean=mean, std=std, keys=keys, **given)

    def _has_mistral_settings(self) -> bool:
        """Mistral publishes some models with transformers' weights but only its own preprocessing."""
        return "vision_encoder" in self.job.checkpoint.document("params.json").data

    def _check_merger_eps(self, text: Config) -> None:
        """The merger's norm has the text model's epsilon. Beside a whole tower's output, one this small is lost."""
        if text.has("rms_norm_eps") and text.number("rms_norm_eps") > 2 * EPS:
            text.refuse("rms_norm_eps", f"llama.cpp gives the norm before the merger the tower's epsilon, {EPS}")

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        row = self._break_id()
        tensors[BREAK_ROW] = self.take("embed_tokens.weight", "tok_embeddings.weight").slice(row, row + 1).reshape(-1)

    def _break_id(self) -> int:
        key = "image_break_token_id"
        if self.tower.has(key) and (stated := self.tower.index(key)) >= 0:  # Some releases hold a placeholder of -1.
            return stated
        token = self.processor.text("image_break_token") if self.processor.has("image_break_token") else "[IMG_BREAK]"
        found = self.job.checkpoint.token_id(token)
        if found is None:
            raise SourceError(
                f"no tokenizer file gives the id of {quoted(token)}, whose embedding ends each line of an image. "
                f"Name the original model with --base, or supply it with --set {self.tower.prefix}{key}=ID"
            )
        return found

    def expected(self, config: Config) -> Mapping[str, bool]:
        biases = dict.fromkeys(("mm.1.bias", "mm.2.bias"), self.projector_bias)
        return {**biases, "mm.patch_merger.weight": self.merges}


def _is_llava(config: Config) -> bool:
    return config.get("model_type") == "llava" or "Llava" in str(config.get("architectures"))


@register(PIXTRAL)
class MistralPixtral(Pixtral):
    """`params.json` and `consolidated.safetensors`, whose Q and K already have the runtime's order."""

    layouts = "Mistral"
    tower_sections = ("vision_encoder",)
    tower_defaults = {"hidden_act": "silu", "adapter_bias": True}
    names = MISTRAL_NAMES

    @classmethod
    def accepts(cls, config: Config) -> bool:
        return config.has("dim") and config.has("vision_encoder")

    @property
    def merges(self) -> bool:
        return bool(self.tower.get("mm_projector_id") == "patch_merge")

    @property
    def projector_bias(self) -> bool:
        return self.tower.flag("adapter_bias")

    def hparams(self, config: Config) -> Vision:
        tower = self.tower
        tower.require("mm_projector_id", "", "patch_merge")
        tower.with_defaults({"add_pre_mm_projector_layer_norm": False}).require(
            "add_pre_mm_projector_layer_norm", self.merges, why="llama.cpp has that norm exactly if patches are merged"
        )
        merge = tower.integer("spatial_merge_size", default=1) if self.merges else 1
        return self._vision(merge, output_width=config.integer("dim"))

    def _has_mistral_settings(self) -> bool:
        return True


@register(LIGHTON_OCR)
class LightOnOcr(Pixtral):
    projector = "lightonocr"
    names = LIGHTON_NAMES | NAMES

    def hparams(self, config: Config) -> Vision:
        config.require("vision_feature_layer", -1, why="LightOnOCR's code reads the last block whatever it says")
        return super().hparams(config)

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        """There are no [IMG_BREAK] embeddings."""
