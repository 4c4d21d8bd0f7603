"""Dots3-Note's tower, in its makers' layout and in transformers'."""

from collections.abc import Mapping

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Activation, Vision, text_width
from vlmconv.conversion.names import Bare, Names, Table
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor, concat
from vlmconv.families.dots3_note import DOTS3_NOTE
from vlmconv.families.shared.towers.pixel_limits import limit_keys, pixel_limits, require_cells, size_defaults
from vlmconv.families.shared.towers.qwen import GATED_FFN, NOMINAL_SIZE, require_rotary
from vlmconv.families.shared.towers.siglip import CLIP_PIXELS

TOWER_DEFAULTS = {
    "hidden_size": 1536,
    "intermediate_size": 4224,
    "num_hidden_layers": 42,
    "num_attention_heads": 24,
    "patch_size": 14,
    "rms_norm_eps": 1e-5,
    "num_experts_per_tok": 2,
}
#: Settings for which the runtime has one choice.
_FIXED = {
    "hidden_act": "silu",
    "spatial_merge_size": 2,
    "router_scoring_func": "sigmoid",
    "router_scale": 1,
    "router_scaling_factor": 1,
    "adapter_type": "patch_merger",
    "pre_pixel_shuffle": True,
    "is_causal": False,
    "mlp_bias": False,
}
_PARTS = {"fc1": "gate", "fc2": "down", "fc3": "up"}

_BLOCK: Table = {
    "norm_1": "ln1", "norm1": "ln1", "norm_2": "ln2", "norm2": "ln2",
    "attn.qkv": "attn_qkv", "attn.proj": "attn_out", "attn.q_norm": "attn_q_norm", "attn.k_norm": "attn_k_norm",
    **GATED_FFN, **{f"mlp.{layer}": f"ffn_{part}" for layer, part in _PARTS.items()},
    **dict.fromkeys(("mlp.gate_weight", "mlp.gate.weight"), Bare("ffn_gate_inp.weight")),
    **dict.fromkeys(("mlp.router_bias", "mlp.e_score_correction_bias"), Bare("exp_probs_b.weight")),
    **{f"mlp.experts.{{expert}}.{layer}": f"ffn_{part}_exps.{{expert}}" for layer, part in _PARTS.items()},
    "mlp.experts.gate_up_proj": Bare("ffn_gate_up_exps"), "mlp.experts.down_proj": Bare("ffn_down_exps.weight"),
}  # fmt: skip


def _tower_names(root: str) -> Names:
    merger = {"ln_q": "input_norm", "mlp.0": "0", "mlp.2": "2"}
    return (
        Names(f"{root}.blocks.{{block}}", "v.blk.{block}", _BLOCK)
        | Names(f"{root}.patch_embed", "v", {"proj": "patch_embd", "norm": "pre_ln"})
        | Names(root, "mm", {"post_trunk_norm": "post_norm", "norm": "post_norm"})
        | Names(f"{root}.adapter", "mm", merger)
        | Names(f"{root}.merger", "mm", merger)
    )


@register(DOTS3_NOTE)
class Dots3Vision(Converter[Vision]):
    projector = "dots3note_v"
    layouts = "original, transformers"
    resample = 3
    tower_defaults = TOWER_DEFAULTS
    processor_defaults = CLIP_PIXELS | size_defaults(56 * 56, 28 * 28 * 1280)
    names = _tower_names("vision_encoder") | _tower_names("vision_tower")
    required_section = "vision_config"

    def hparams(self, config: Config) -> Vision:
        tower = self.tower
        processor = self.processor.section("vision_config", "").with_defaults(self.processor_defaults)
        require_rotary(tower)
        tower.require_each(_FIXED)
        processor.require("do_resize", True)
        require_cells(processor, tower.side("patch_size"))
        return Vision.from_config(
            tower,
            processor,
            width=tower.integer("embed_dim", "hidden_size"),
            heads=tower.integer("num_heads", "num_attention_heads"),
            eps=tower.number("rms_norm_eps"),
            activation=Activation.SILU,
            image_size=NOMINAL_SIZE,
            output_width=text_width(config, "text_config", ""),
            keys={"spatial_merge_size": 2, "expert_used_count": self._chosen(), **limit_keys(pixel_limits(processor))},
        )

    def _chosen(self) -> int:
        """How many experts a patch gets. A block with fewer uses all of its own."""
        chosen, layers = (
            self.tower.integer("num_experts_per_tok", "capacity_factor"),
            self.tower.get("per_layer_config"),
        )
        for name in layers if isinstance(layers, Mapping) else ():
            layer = self.tower.section(f"per_layer_config.{name}")
            count = layer.integer("num_local_experts") if layer.has("num_local_experts") else chosen
            layer.require("num_experts_per_tok", min(chosen, count), why="llama.cpp has one number for all blocks")
        return chosen

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        """The runtime takes a block's experts as one stack for each of their three layers."""
        for block in [name.removesuffix(".ffn_gate_inp.weight") for name in tensors if ".ffn_gate_inp." in name]:
            count = tensors[f"{block}.exp_probs_b.weight"].size
            if fused := tensors.pop(f"{block}.ffn_gate_up_exps", None):
                halves = fused.reshape(-1, hparams.width).split(2 * count)
                stacks = {"gate": halves[::2], "up": halves[1::2]}
            else:
                names = {
                    part: [f"{block}.ffn_{part}_exps.{n}.weight" for n in range(count)] for part in _PARTS.values()
                }
                stacks = {part: [tensors[name] for name in each] for part, each in names.items()}
                for name in (name for each in names.values() for name in each):
                    del tensors[name]
            for part, experts in stacks.items():
                stack = concat(experts, f"{experts[0].origin} and the other experts")
                tensors[f"{block}.ffn_{part}_exps.weight"] = stack.reshape(count, *experts[0].shape)

    def expected(self, config: Config) -> Mapping[str, bool]:
        biased = self.tower.flag("use_bias", "attention_bias") if self.tower.has("use_bias", "attention_bias") else None
        return {} if biased is None else {f"v.blk.{{block}}.attn_{layer}.bias": biased for layer in ("qkv", "out")}
