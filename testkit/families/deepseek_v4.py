from testkit.harness import Case, Tiny, image

V4 = Tiny({
    "config.json": {
        "architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4", "hidden_size": 160,
        "vision_dim": 64, "vision_inter_dim": 96, "vision_n_layers": 2, "vision_n_heads": 4, "vision_patch_size": 7,
        "vision_downsample_ratio": 3, "vision_min_pixels": 2000, "vision_max_n_token": 384, "vision_max_wh_ratio": 8,
        "vision_rope_theta": 10000.0,
    },
})  # fmt: skip
V41 = Tiny({
    "config.json": {
        "architectures": ["DeepseekV41ForCausalLM"],
        "model_type": "deepseek_v41",
        "text_config": {"hidden_size": 160},
        "vision_config": {
            "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
            "patch_size": 7, "downsample_ratio": 3, "min_pixels": 2000, "max_image_tokens": 1024, "rope_theta": 10000,
        },
    },
})  # fmt: skip

#: Whole cells; an odd number of lines with margins; enlarged; very wide; very high.
INPUTS = [image(84, 42), image(70, 61), image(30, 30), image(300, 21), image(14, 280)]
CASES = [
    Case("deepseek-v4", V4, inputs=INPUTS, differs=[("margins", image(70, 62))], sides=(15, 250)),
    Case("deepseek-v4.1", V41, inputs=[*INPUTS, image(70, 62)], sides=(15, 250)),
]
