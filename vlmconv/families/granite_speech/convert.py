"""Granite Speech."""

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import GELUS, Audio, depth, text_width
from vlmconv.conversion.names import Bare, Changed, Drop, Names, Split
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.granite_speech import GRANITE_SPEECH
from vlmconv.families.shared.towers.batch_norm import batch_norm_names, fold_batch_norm
from vlmconv.families.shared.towers.conformer import as_matrix
from vlmconv.families.shared.towers.qformer import QFORMER_LAYER
from vlmconv.projectors.graphs import granite_speech as graph
from vlmconv.sources.lora import EXPORT_ADVICE

ENCODER_DEFAULTS = {
    "input_dim": 160, "num_layers": 10, "hidden_dim": 1024, "feedforward_mult": 4, "num_heads": 8,
    "context_size": 200, "max_pos_emb": 512, "conv_kernel_size": 15, "conv_expansion_factor": 2,
}  # fmt: skip
QFORMER_DEFAULTS = {"num_attention_heads": 12, "num_hidden_layers": 12, "cross_attention_frequency": 2}
MODEL_DEFAULTS = {"window_size": 15, "downsample_rate": 5, "has_lora_adapter": True}
_SPECTROGRAM = {"sampling_rate": 16_000, "sample_rate": 16_000, "n_fft": 512, "win_length": 400, "hop_length": 160}

_BLOCK = {
    "ff1.pre_norm": "ffn_norm", "ff1.up_proj": "ffn_up", "ff1.down_proj": "ffn_down",
    "attn.pre_norm": "ln1", "attn.to_q": "attn_q", "attn.to_kv": Split("attn_k", "attn_v"), "attn.to_out": "attn_out",
    "attn.rel_pos_emb.weight": Bare("attn_rel_pos_emb"),
    "conv.norm": "norm_conv",
    "conv.up_conv": Changed("conv_pw1", as_matrix),
    "conv.depth_conv.conv": Changed("conv_dw", as_matrix),
    **batch_norm_names("conv.batch_norm", "conv_norm"),
    "conv.down_conv": Changed("conv_pw2", as_matrix),
    "ff2.pre_norm": "ffn_norm_1", "ff2.up_proj": "ffn_up_1", "ff2.down_proj": "ffn_down_1",
    "post_norm": "ln2",
}  # fmt: skip


@register(GRANITE_SPEECH)
class GraniteSpeech(Converter[Audio]):
    encoder = "audio"
    projector = "granite_speech"
    tower_sections = ("encoder_config",)
    tower_defaults = ENCODER_DEFAULTS
    names = (
        Names("encoder", "a", {
            "input_linear": "input_projection", "out": "enc_ctc_out", "out_mid": "enc_ctc_out_mid",
            "attention_dists": Drop(),
        })
        | Names("encoder.layers.{block}", "a.blk.{block}", _BLOCK)
        | Names("projector", "a", {
            "query": Bare("proj_query"), "qformer.layernorm": "proj_norm", "linear": "proj_linear",
        })
        | Names("projector.qformer.encoder.layer.{layer}", "a.proj_blk.{layer}", QFORMER_LAYER)
    )  # fmt: skip

    def hparams(self, config: Config) -> Audio:
        tower, config = self.tower, config.with_defaults(MODEL_DEFAULTS)
        width, heads, blocks = tower.integer("hidden_dim"), tower.integer("num_heads"), depth(tower, "num_layers")
        tower.require("dim_head", width // heads, why="llama.cpp divides the width among the heads")
        inputs = tower.integer("input_dim")
        for section in ("", "melspec_kwargs."):
            for key, value in _SPECTROGRAM.items():
                self.processor.require(section + key, value)
            self.processor.require(f"{section}n_mels", inputs // 2, why=f"the encoder takes {inputs // 2} mel bins")
        qformer = config.section("projector_config").with_defaults(QFORMER_DEFAULTS)
        qformer.require("num_hidden_layers", graph.QFORMER_LAYERS)
        qformer.require("cross_attention_frequency", 1)
        qformer.require("layer_norm_eps", 1e-12)
        qformer.require("hidden_act", *GELUS)
        joined = sorted(set(tower.integers("cat_hidden_layers"))) if tower.get("cat_hidden_layers") else []
        if blocks // 2 in joined and blocks > 1:
            tower.refuse("cat_hidden_layers", f"llama.cpp takes layer {blocks // 2} before its CTC branch is added")
        if config.flag("has_lora_adapter") and not self.job.checkpoint.adapters:
            self.findings.warn(f"the text model understands audio only with the model's LoRA adapter. {EXPORT_ADVICE}")
        return Audio(
            width=width,
            heads=heads,
            blocks=blocks,
            ffn=width * tower.integer("feedforward_mult", maximum=1024),
            eps=1e-5,
            mel_bins=inputs,
            output_width=text_width(config),
            keys={
                graph.CONTEXT: tower.integer("context_size"),
                graph.TAPS: tower.integer("conv_kernel_size"),
                graph.DISTANCES: tower.integer("max_pos_emb"),
                graph.WINDOW: config.integer("window_size"),
                graph.RATE: config.integer("downsample_rate"),
                graph.QFORMER_HEADS: qformer.integer("num_attention_heads"),
                **({graph.JOINED: joined} if joined else {}),
            },
        )

    def finish(self, tensors: dict[str, Tensor], hparams: Audio) -> None:
        channels = hparams.width * self.tower.integer("conv_expansion_factor", maximum=1024)
        for block in range(hparams.blocks):
            fold_batch_norm(tensors, f"a.blk.{block}.conv_norm", channels, hparams.eps)
