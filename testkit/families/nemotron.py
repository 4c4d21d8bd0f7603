from dataclasses import replace

from testkit.dynamic import named
from testkit.harness import Case, Tiny, as_saved, audio, image, renamed, without

PIXELS = {"norm_mean": [0.4, 0.5, 0.6], "norm_std": [0.21, 0.26, 0.31]}
OMNI = Tiny(
    {
        "config.json": {
            "architectures": ["NemotronH_Omni_Reasoning_V3"], "model_type": "nemotron_h_omni",
            "llm_config": {"hidden_size": 160, "num_nextn_predict_layers": 1}, "projector_hidden_size": 128,
            "vision_config": {
                "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "mlp_ratio": 1.5,
                "patch_size": 8, "max_img_size": 112, "layer_norm_eps": 1e-2,
            },
            "sound_config": {
                "model_type": "parakeet", "hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 3,
                "intermediate_size": 64, "conv_kernel_size": 5, "subsampling_conv_channels": 8, "num_mel_bins": 32,
                "projection_hidden_size": 192,
            },
        },
        "preprocessor_config.json": PIXELS | {"min_num_patches": 36, "max_num_patches": 400},
    },
    # Small enough for the epsilons of the batch norms and of the projector to matter.
    values={
        "depthwise_conv": lambda kernel: kernel * 0.01, "running_mean": lambda mean: mean * 0.003,
        "running_var": lambda variance: variance * 3e-5, r"layers\.1\.norm_out": lambda values: values * 0.005,
    },
)  # fmt: skip
OLDER_NAMES = renamed({
    r"attention\.q_proj": "attention.attention.query", r"attention\.k_proj": "attention.attention.key",
    r"attention\.v_proj": "attention.attention.value", r"attention\.o_proj": "attention.output.dense",
    r"^multi_modal_projector\.layer_norm": "vision_projector.mlp1.norm",
    r"^multi_modal_projector\.linear_": "vision_projector.mlp1.linear", "^(?=vision_final)": "vision_projector.",
})  # fmt: skip

_NANO = named(OMNI, "NemotronH_Nano_VL_V2", "NemotronH_Nano_VL_V2")
_NANO = _NANO.but({"force_image_size": 48, "llm_config.num_nextn_predict_layers": None})
#: As published: without layer scales, and with more registers than the config tells.
NANO = replace(
    _NANO,
    files={**_NANO.files, "preprocessor_config.json": PIXELS | {"max_num_tiles": 6}},
    extra={"vision_model.embeddings.cls_register_token": (16, 64)},
).laid_out(as_saved, without("layer_scale|video_embedder"))

CASES = [
    Case(
        "omni",
        OMNI.laid_out(as_saved),
        inputs=[image(144, 144), audio(0.64)],
        differs=[("position stretch", image(96, 64)), ("resizing", image(70, 70)), ("last frame", audio(1.3))],
        shows={"sound markers": lambda bench: bench.prompt(audio(1)) == "#"},
        layouts={"memory": OMNI, "older": OMNI.laid_out(OLDER_NAMES)},
        seconds=(0.2, 10),
        remains={"position stretch": 1.0, "rounded pixels": 0.05},
    ),
    Case(
        "nano-vl",
        NANO,
        inputs=[image(30, 30)],
        differs=[("no tiles", image(100, 100)), ("letterboxing", image(48, 44))],
        shows={"markers": lambda bench: bench.prompt(image(48, 48)) == "#"},
        seconds=(0.2, 10),
        remains={"token count": 2e-3},
    ),
    Case("sound-alone", OMNI, options={"only": "audio"}, variant=True),
]
