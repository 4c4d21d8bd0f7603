"""The models on MoonViT, in Moonshot's layout, and Kimi-K2.5 in transformers' too."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import GELUS, Vision, depth, text_width
from vlmconv.conversion.names import Bare, Drop, Names, Rotary, Split
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.kimi import GLM5V, KIMI_K3, KIMI_K25, KIMI_VL, SIDE_LIMIT
from vlmconv.families.shared.towers.attention import fuse_attention
from vlmconv.families.shared.towers.pixel_limits import limit_keys
from vlmconv.families.shared.towers.qwen import require_rotary
from vlmconv.families.shared.towers.siglip import CLIP_PIXELS, SIGLIP_PIXELS
from vlmconv.mmproj.metadata import Value, u32
from vlmconv.projectors.graphs.dynamic import TRAINED_IMAGE_KEYS
from vlmconv.projectors.graphs.kimik25 import SIDE_PATCHES, TRAINED_SIDE

TOWER_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "patch_size": 14,
    "pos_emb_height": 64,
    "pos_emb_width": 64,
    "hidden_act": "gelu_pytorch_tanh",
    "merge_kernel_size": (2, 2),
}
#: Settings of Moonshot's code for which the runtime has one choice.
_FIXED = {
    "mm_projector_type": "patchmerger",
    "merge_type": "sd2_tpool",
    "norm_type": "layernorm",
    "projector_ln_eps": 1e-5,
    "pos_emb_interpolation_mode": "bicubic",
}
#: PyTorch's RMSNorm takes the precision of float32 where it is given no epsilon.
_RMS_EPS = 2.0**-23

_LINEAR = {"linear_1": "1", "linear_2": "2"}
_ORDER = "axis frequency pair"
_MOONSHOT_QK = [Rotary(f"attn_{part}", "frequency axis pair", _ORDER) for part in "qk"]
_TRANSFORMERS_QK = {f"attn.{part}_proj": Rotary(f"attn_{part}", "pair frequency axis", _ORDER) for part in "qk"}

_SHARED = Names("vision_tower.patch_embed", "v", {"proj": "patch_embd"}) | Names(
    "mm_projector", "mm", {"pre_norm": "input_norm"}
)

MOONSHOT_NAMES = (
    Names("vision_tower", "v", {
        "patch_embed.pos_emb.weight": Bare("position_embd.weight"),
        "patch_embed.pos_emb.time_weight": Drop(),  # Added only to the frames of a video.
        "encoder.patch_embed.proj": "patch_embd",  # Where transformers 5 puts it when it saves in this layout.
        "encoder.final_layernorm": "post_ln",
    })
    | Names("vision_tower.encoder.blocks.{block}", "v.blk.{block}", {
        "wqkv": Split(*_MOONSHOT_QK, "attn_v"), "wo": "attn_out",
        "norm0": "ln1", "norm1": "ln2", "mlp.fc0": "ffn_up", "mlp.fc1": "ffn_down",
    })
    | Names("mm_projector.proj", "mm", {"0": "1", "2": "2"})
)  # fmt: skip

TRANSFORMERS_NAMES = (
    Names("vision_tower", "v", {
        "patch_embed.pos_emb.position_embeddings": Bare("position_embd.weight"), "final_layernorm": "post_ln",
    })
    | Names("vision_tower.layers.{block}", "v.blk.{block}", {
        **_TRANSFORMERS_QK, "attn.v_proj": "attn_v", "attn.proj": "attn_out",
        "norm1": "ln1", "norm2": "ln2", "mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down",
    })
    | Names("mm_projector", "mm", {"in_proj": "1", "out_proj": "2"})
)  # fmt: skip


@register(KIMI_K25)
class KimiK25(Converter[Vision]):
    projector = "kimik25"
    layouts = "Moonshot, transformers"
    resample = 3
    processor_defaults: ClassVar[Mapping[str, Any]] = SIGLIP_PIXELS | {
        "max_patches": 16384,
        "size.max_height": SIDE_PATCHES,
    }
    tower_defaults = TOWER_DEFAULTS
    fixed = _FIXED
    names = _SHARED | MOONSHOT_NAMES | TRANSFORMERS_NAMES

    def hparams(self, config: Config) -> Vision:
        tower = self.tower
        processor = self.processor.section("media_proc_cfg", "").with_defaults(self.processor_defaults)
        tower.require_each(self.fixed)
        tower.require("projector_hidden_act", *GELUS)
        config.require("projection_layer_norm_eps", 1e-5, why="llama.cpp takes the tower's 1e-05 for it")
        require_rotary(tower)
        patch, side = tower.side("patch_size"), tower.integer("init_pos_emb_height", "pos_emb_height")
        return Vision.from_config(
            tower,
            processor,
            width=tower.integer("vt_hidden_size", "hidden_size"),
            heads=tower.integer("vt_num_attention_heads", "num_attention_heads"),
            blocks=depth(tower, "vt_num_hidden_layers", "num_hidden_layers"),
            ffn=tower.integer("vt_intermediate_size", "intermediate_size"),
            eps=1e-5,
            image_size=side * patch,
            output_width=text_width(config),
            keys={"projector.scale_factor": u32(tower.side("merge_kernel_size")), **self._limits(processor, patch)},
        )

    def _limits(self, processor: Config, patch: int) -> dict[str, Value]:
        if processor.has("fixed_output_tokens"):
            processor.refuse("fixed_output_tokens", "llama.cpp takes the number of tokens from the image's size")
        most = processor.integer("in_patch_limit", "max_patches", maximum=(2**31 - 1) // patch**2)
        # Nothing is enlarged, but the runtime ignores an upper limit that comes without a lower one.
        keys = limit_keys((patch**2, most * patch**2))
        side = processor.integer("patch_limit_on_one_side", "size.max_height")
        if side != SIDE_PATCHES:
            keys[TRAINED_SIDE] = u32(side)
        if side != SIDE_PATCHES and SIDE_LIMIT in self.declaration.differences:
            self.warn_of(SIDE_LIMIT.detailed(explanation=f"{SIDE_LIMIT.explanation}; this model's processor, {side}"))
        return keys

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        fuse_attention(tensors)


@register(GLM5V)
class Glm5V(KimiK25):
    layouts = "Moonshot, vLLM"
    names = KimiK25.names | Names("mm_projector", "mm", _LINEAR)


@register(KIMI_K3)
class KimiK3(KimiK25):
    projector = "kimik31"
    layouts = "Moonshot"
    names = _SHARED | MOONSHOT_NAMES | Names("mm_projector", "mm", {"post_norm": "post_norm"})
    fixed = _FIXED | {
        "mm_projector_type": "patchmergerv2",
        "norm_type": "rmsnorm",
        "pos_emb_interpolation_mode": "bilinear",
        **dict.fromkeys(("patch_embed_proj_bias", "attn_bias", "linear_bias"), False),
    }

    def hparams(self, config: Config) -> Vision:
        self.tower.require("activation_func", *GELUS)
        vision = super().hparams(config)
        head, rest = divmod(self.tower.integer("qkv_hidden_size"), vision.heads)
        if rest:
            self.tower.refuse("qkv_hidden_size", f"it must be divided among {vision.heads} heads")
        return replace(vision, eps=_RMS_EPS, keys={**vision.keys, "attention.head_dim": head})


@register(KIMI_VL)
class KimiVL(KimiK25):
    projector = "kimivl"
    layouts = "Moonshot"
    processor_defaults = CLIP_PIXELS | {"in_token_limit": 4096, "pad_input": False}
    names = _SHARED | MOONSHOT_NAMES | Names("multi_modal_projector", "mm", {"pre_norm": "input_norm", **_LINEAR})

    def _limits(self, processor: Config, patch: int) -> dict[str, Value]:
        if not processor.flag("pad_input"):
            processor.refuse("pad_input", "llama.cpp never crops an image")
        most = processor.integer("in_token_limit", maximum=(2**31 - 1) // patch**2)
        return limit_keys((patch**2, most * patch**2), TRAINED_IMAGE_KEYS)

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        table, side = tensors["v.position_embd.weight"], hparams.image_size // hparams.patch_size
        if table.shape != (side, side, hparams.width):
            raise table.misfit(f"the config implies {side}x{side} positions of width {hparams.width}")
        tensors["v.position_embd.weight"] = table.reshape(side**2, -1)
