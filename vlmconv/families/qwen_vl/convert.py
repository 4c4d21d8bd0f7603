"""Qwen-VL and Qwen-VL-Chat, which came before Qwen2-VL."""

from collections.abc import Iterable

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Vision, depth, text_width
from vlmconv.conversion.names import Bare, Names, Split, Transposed
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor, concat
from vlmconv.families.qwen_vl import QWEN_VL
from vlmconv.families.shared.towers.siglip import CLIP_PIXELS
from vlmconv.projectors.graphs.pytorch import ACTIVATION
from vlmconv.projectors.graphs.qwen_vl import QUERIES, RESAMPLER_HEADS

_RESAMPLER_HEAD_SIZE = 128

_NAMES = Names("visual", "", {
    "conv1": "v.patch_embd", "positional_embedding": Bare("v.position_embd.weight"), "ln_pre": "v.pre_ln",
    "ln_post": "resampler.ln_post", "proj": Bare(Transposed("resampler.proj.weight")),
}) | Names("visual.transformer.resblocks.{block}", "v.blk.{block}", {
    "ln_1": "ln1", "attn.in_proj": Split("attn_q", "attn_k", "attn_v"), "attn.out_proj": "attn_out",
    "ln_2": "ln2", "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down",
}) | Names("visual.attn_pool", "resampler", {
    "query": Bare("query"), "pos_embed": Bare("pos_embed"), "kv_proj": "kv", "ln_q": "ln_q", "ln_kv": "ln_kv",
    "attn.out_proj": "attn.out",
    **{f"attn.in_proj_{kind}": Bare(*(f"attn.{part}.{kind}" for part in "qkv")) for kind in ("weight", "bias")},
})  # fmt: skip


@register(QWEN_VL)
class QwenVL(Converter[Vision]):
    projector = "qwen_vl"
    layouts = "Qwen"
    names = _NAMES
    required_section = "visual"

    def hparams(self, config: Config) -> Vision:
        tower = config.section("visual")
        width, output = tower.integer("width"), tower.integer("output_dim", default=512, minimum=_RESAMPLER_HEAD_SIZE)
        if (text := text_width(config, "")) not in (None, output):
            tower.refuse("output_dim", f"the text model's width is {text}")
        return Vision(
            width=width,
            heads=tower.integer("heads"),
            blocks=depth(tower, "layers"),
            ffn=int(width * tower.number("mlp_ratio")),
            eps=1e-6,
            image_size=tower.side("image_size"),
            patch_size=tower.side("patch_size"),
            # The model's code holds these, and has no processor file.
            mean=CLIP_PIXELS["image_mean"],
            std=CLIP_PIXELS["image_std"],
            output_width=output,
            keys={
                ACTIVATION: "gelu",
                QUERIES: tower.integer("n_queries", default=256),
                RESAMPLER_HEADS: output // _RESAMPLER_HEAD_SIZE,
            },
        )

    def split_tensor(self, tensor: Tensor, targets: tuple[str, ...], hparams: Vision) -> Iterable[tuple[str, Tensor]]:
        """The tower keeps each head's Q, K and V together; the resampler has the usual thirds."""
        if len(targets) == 1 or not targets[0].startswith("v.blk."):
            return super().split_tensor(tensor, targets, hparams)
        pieces = tensor.split(3 * hparams.heads)
        return [(name, concat(pieces[part::3], f"{tensor.origin} {'QKV'[part]}")) for part, name in enumerate(targets)]
