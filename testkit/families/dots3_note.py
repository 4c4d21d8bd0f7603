from testkit.dynamic import PIXELS
from testkit.harness import Case, Tiny, as_saved, audio, image

DOTS = Tiny(
    {
        "config.json": {
            "architectures": ["Dots3NoteForCausalLM"], "model_type": "dots3_note",
            "text_config": {"hidden_size": 160, "num_hidden_layers": 1},
            "vision_config": {
                "embed_dim": 64, "intermediate_size": 96, "moe_intermediate_size": 32, "num_hidden_layers": 3,
                "num_attention_heads": 4, "rms_norm_eps": 1e-2, "pyramid_num_routed": [-1, 2, 5], "capacity_factor": 3,
                "adapter_in_dim": 64, "adapter_out_dim": 160,
            },
            "audio_config": {
                "whisper_config": {
                    "d_model": 96, "encoder_attention_heads": 3, "encoder_ffn_dim": 128, "encoder_layers": 2,
                    "num_mel_bins": 40,
                },
                "downsample_hidden_size": 8, "whisper_adapter_in_dim": 96, "whisper_adapter_out_dim": 160,
            },
        },
        "preprocessor_config.json": {"vision_config": PIXELS | {"min_pixels": 3136, "max_pixels": 60_000}},
    },
    # An expert's matrices keep the signal's scale too.
    values={r"experts\.": lambda stack: stack * stack.shape[1] ** 0.5},
)  # fmt: skip

CASES = [
    Case(
        "dots3-note",
        DOTS.laid_out(as_saved),
        inputs=[image(84, 140), audio(0.53), audio(61)],
        differs=[("letterboxing", image(125, 200)), ("last token", audio(0.805))],
        layouts={"memory": DOTS},
    )
]
