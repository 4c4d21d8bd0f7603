"""NeMo's FastConformer, as Liquid AI's models hold it."""

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Audio, depth, text_width
from vlmconv.conversion.names import Bare, Changed, Names, Table
from vlmconv.core.config import Config
from vlmconv.core.tensor import Tensor
from vlmconv.families.shared.towers.batch_norm import batch_norm_names, fold_batch_norm
from vlmconv.projectors.graphs.lfm2a import SHRINK, TAPS, WIDTH

_EPS = 1e-5
_FIXED = {
    "d_model": (WIDTH,),
    "feat_out": (-1, WIDTH),
    "subsampling": ("dw_striding",),
    "subsampling_factor": (SHRINK,),
    "causal_downsampling": (False,),
    "self_attention_model": ("rel_pos",),
    "att_context_size": ([-1, -1], [[-1, -1]]),
    "xscaling": (False,),
    "conv_kernel_size": (TAPS,),
    "conv_norm_type": ("batch_norm",),
    "conv_context_size": ([TAPS // 2] * 2,),
    "reduction_factor": (1,),
}


def as_matrix(tensor: Tensor, _: Audio) -> Tensor:
    """A kernel with one tap, or with one input for each channel."""
    return tensor.reshape(tensor.shape[0], -1) if len(tensor.shape) == 3 else tensor


def per_plane(tensor: Tensor, _: object) -> Tensor:
    """The bias of a 2-D convolution, shaped to be added to its planes. The kernel stays as it is."""
    return tensor.reshape(-1, 1, 1) if len(tensor.shape) == 1 else tensor


#: The parts of a block that transformers names as NeMo does.
SHARED_BLOCK: Table = {
    "norm_feed_forward1": "ffn_norm",
    "feed_forward1.linear1": "ffn_up",
    "feed_forward1.linear2": "ffn_down",
    "norm_self_att": "ln1",
    "norm_conv": "norm_conv",
    "conv.pointwise_conv1": Changed("conv_pw1", as_matrix),
    "conv.depthwise_conv": Changed("conv_dw", as_matrix),
    "conv.pointwise_conv2": Changed("conv_pw2", as_matrix),
    "norm_feed_forward2": "ffn_norm_1",
    "feed_forward2.linear1": "ffn_up_1",
    "feed_forward2.linear2": "ffn_down_1",
    "norm_out": "ln2",
}
_BLOCK: Table = {
    **SHARED_BLOCK,
    **{f"self_attn.linear_{part}": f"attn_{part}" for part in ("q", "k", "v", "out")},
    "self_attn.linear_pos": "linear_pos",
    **{f"self_attn.pos_bias_{side}": Bare(f"pos_bias_{side}") for side in "uv"},
    **batch_norm_names("conv.batch_norm", "conv_norm"),
}


def conformer_names(root: str) -> Names:
    stem: Table = {"conv.{layer}": Changed("conv1d.{layer}", per_plane), "out": "pre_encode.out"}
    return Names(f"{root}.pre_encode", "a", stem) | Names(f"{root}.layers.{{block}}", "a.blk.{block}", _BLOCK)


class FastConformer(Converter[Audio]):
    encoder = "audio"
    layouts = "Liquid AI"

    def hparams(self, config: Config) -> Audio:
        tower = self.tower
        for key, allowed in _FIXED.items():
            tower.require(key, *allowed)
        return Audio(
            width=WIDTH,
            heads=tower.integer("n_heads"),
            blocks=depth(tower, "n_layers"),
            ffn=WIDTH * tower.integer("ff_expansion_factor", maximum=1024),
            eps=_EPS,
            mel_bins=tower.integer("feat_in"),
            output_width=text_width(config, "text_config", "lfm"),
        )

    def finish(self, tensors: dict[str, Tensor], hparams: Audio) -> None:
        for block in range(hparams.blocks):
            fold_batch_norm(tensors, f"a.blk.{block}.conv_norm", WIDTH, _EPS)
