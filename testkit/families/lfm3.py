import vlmconv
from testkit.dynamic import PIXELS
from testkit.harness import Case, Tiny, as_saved, audio, image, prefixed, renamed

BLOCKS = {
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "layer_types": ["conv", "full_attention"], "norm_eps": 1e-2,
}  # fmt: skip
SEEING = {
    "text_config": {"hidden_size": 160},
    "projector_hidden_size": 128,
    "vision_config": BLOCKS | {"patch_size": 8},
}
PROCESSOR = PIXELS | {"patch_size": 8, "size": {"shortest_edge": 1024, "longest_edge": 40_960}}
BACKBONE = BLOCKS | {"block_auto_adjust_ff_dim": False, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}

VL = Tiny({
    "config.json": {"architectures": ["Lfm3VlForConditionalGeneration"], "model_type": "lfm3_vl", **SEEING},
    "preprocessor_config.json": PROCESSOR,
    "video_preprocessor_config.json": {"size": {"shortest_edge": 4096, "longest_edge": 25_165_824}},
})  # fmt: skip
AUDIO = Tiny({
    "config.json": {
        "architectures": ["Lfm3AudioForConditionalGeneration"],
        "model_type": "lfm3_audio",
        "lfm": {"hidden_size": 160},
        "encoder": {"dim_in": 128, "dim_conv": 8, "sliding_window": 5, "lfm": BACKBONE},
    },
})  # fmt: skip
OMNI = Tiny({
    "config.json": {
        "architectures": ["Lfm3OmniForConditionalGeneration"],
        "model_type": "lfm3_omni",
        **SEEING,
        "audio_encoder_config": {"num_mel_bins": 128, "conv_channels": 8, "sliding_window": 5, "text_config": BACKBONE},
    },
    "processor_config.json": {"image_processor": PROCESSOR, "feature_extractor": {"feature_size": 128, "n_fft": 400}},
}).laid_out(prefixed("model."))  # fmt: skip
RELEASED = renamed({
    r"^audio_encoder\.lfm": "encoder.lfm.lfm", "^audio_encoder": "encoder",
    r"^audio_projector\.layer_norm": "mlp.model.0", r"^audio_projector\.linear_1": "mlp.model.1",
    r"^audio_projector\.linear_2": "mlp.model.3",
})  # fmt: skip


def is_capped(bench):
    (cost,) = vlmconv.tokens(bench.file(), image=(1120, 1120)).inputs
    return (cost.tokens, cost.training_tokens) == (4096, 4900)


SWAP = ("v.blk.0.ffn_up.weight", "v.blk.0.ffn_gate.weight")
AUDIO_SWAP = ("a.blk.1.attn_k.weight", "a.blk.1.attn_v.weight")
SEES = Case(
    "lfm3-vl", VL, inputs=[image(48, 208), image(150, 101)], layouts={"saved": VL.laid_out(as_saved)}, swap=SWAP
)
HEARS = Case(
    "lfm3-audio",
    AUDIO,
    inputs=[audio(0.02), audio(2.037)],
    layouts={"released": AUDIO.laid_out(RELEASED)},
    swap=AUDIO_SWAP,
)
CASES = [
    SEES,
    Case(
        "lfm3-vl-large",
        VL.but({"projector_bias": False}).but({"size.longest_edge": 2**21}, "preprocessor_config.json"),
        shows={"token limit": is_capped},
        variant=True,
    ),
    Case("lfm3-omni", OMNI, swap=AUDIO_SWAP),
    HEARS,
]
