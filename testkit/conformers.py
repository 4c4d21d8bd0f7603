"""NeMo's FastConformer, for the tests of the families that hold it."""

from testkit.harness.listings import linear, norm, repeated, under

#: The runtime takes no other width.
CONFORMER = {
    "feat_in": 128, "n_layers": 2, "d_model": 512, "subsampling_conv_channels": 8, "ff_expansion_factor": 2,
    "n_heads": 4, "conv_kernel_size": 9,
}  # fmt: skip

_STEM = under(
    "pre_encode",
    *(linear(f"conv.{layer}", 8, 1, 3, 3) for layer in (0, 2, 5)),
    *(linear(f"conv.{layer}", 8, 8, 1, 1) for layer in (3, 6)),
    linear("out", 512, 8 * 16),
)
_BLOCKS = repeated(
    "layers",
    2,
    *(norm(f"norm_{name}", 512) for name in ("feed_forward1", "self_att", "conv", "feed_forward2", "out")),
    *(under(f"feed_forward{n}", linear("linear1", 1024, 512), linear("linear2", 512, 1024)) for n in (1, 2)),
    *(linear(f"self_attn.linear_{name}", 512, 512, bias=name != "pos") for name in ("q", "k", "v", "out", "pos")),
    {"self_attn.pos_bias_u": (4, 128), "self_attn.pos_bias_v": (4, 128)},
    linear("conv.pointwise_conv1", 1024, 512, 1),
    linear("conv.depthwise_conv", 512, 1, 9),
    under("conv.batch_norm", dict.fromkeys(("weight", "bias", "running_mean", "running_var"), (512,))),
    {"conv.batch_norm.num_batches_tracked": ()},
    linear("conv.pointwise_conv2", 512, 512, 1),
)
CONFORMER_TENSORS = _STEM | _BLOCKS
