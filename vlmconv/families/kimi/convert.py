"""Kimi-K2.5, in Moonshot's layout and in transformers'."""

from vlmconv.config import Config
from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import GELUS, Vision, depth, text_width
from vlmconv.conversion.names import Bare, Drop, Names, Rotary, Split
from vlmconv.families.kimi import KIMI_K25, SIDE_LIMIT
from vlmconv.families.shared.towers.attention import fuse_attention
from vlmconv.families.shared.towers.qwen import require_rotary
from vlmconv.families.shared.towers.siglip import SIGLIP_PIXELS
from vlmconv.mmproj.graphs.kimik25 import SIDE_PATCHES, TRAINED_SIDE
from vlmconv.mmproj.metadata import Value, u32
from vlmconv.registry import register
from vlmconv.tensor import Tensor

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
}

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
    processor_defaults = SIGLIP_PIXELS | {"max_patches": 16384, "size.max_height": SIDE_PATCHES}
    tower_defaults = TOWER_DEFAULTS
    names = _SHARED | MOONSHOT_NAMES | TRANSFORMERS_NAMES

    def hparams(self, config: Config) -> Vision:
        tower = self.tower
        processor = self.processor.section("media_proc_cfg", "").with_defaults(self.processor_defaults)
        for key, value in _FIXED.items():
            tower.require(key, value)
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
        keys = {"image_min_pixels": u32(patch**2), "image_max_pixels": u32(most * patch**2)}
        side = processor.integer("patch_limit_on_one_side", "size.max_height")
        if side != SIDE_PATCHES:
            keys[TRAINED_SIDE] = u32(side)
            self.warn_of(SIDE_LIMIT.detailed(explanation=f"{SIDE_LIMIT.explanation}; this model's processor, {side}"))
        return keys

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        fuse_attention(tensors)
