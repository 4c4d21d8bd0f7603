from testkit.harness import Case, Tiny, as_saved, image, renamed

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4}
PIXELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.21, 0.26, 0.31], "patch_size": 7}
TEXT = {"model_type": "kimi_k2", "hidden_size": 160}

KIMI = Tiny({
    "config.json": {
        "architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25", "text_config": TEXT,
        "vision_config": {
            **{f"vt_{key}": value for key, value in SIZES.items()}, "patch_size": 7, "merge_kernel_size": [2, 2],
            "init_pos_emb_height": 8, "init_pos_emb_width": 8, "init_pos_emb_time": 4, "merge_type": "sd2_tpool",
            "mm_projector_type": "patchmerger", "projector_hidden_act": "gelu", "projector_ln_eps": 1e-5,
        },
    },
    "preprocessor_config.json": {
        "media_proc_cfg": {
            **PIXELS, "in_patch_limit": 300, "patch_limit_on_one_side": 512, "fixed_output_tokens": None,
        },
    },
})  # fmt: skip
SAVED = {
    "config.json": {
        "architectures": ["Kimi_K25ForConditionalGeneration"], "model_type": "kimi_k25", "text_config": TEXT,
        "projection_hidden_size": 64,
        "vision_config": {
            **SIZES, "patch_size": 7, "pos_emb_height": 8, "pos_emb_width": 8,
            "rope_parameters": {"rope_type": "axial", "rope_theta": 10000.0},
        },
    },
    "preprocessor_config.json": {**PIXELS, "max_patches": 300, "size": {"max_height": 512, "max_width": 512}},
}  # fmt: skip

MOONSHOT = (as_saved, renamed({r"encoder\.patch_embed": "patch_embed", r"^model\.": ""}))
#: With Moonshot's keys alone, llama.cpp's converter takes transformers' default sizes.
BOTH_SPELLINGS = KIMI.but({f"vision_config.{key}": value for key, value in SIZES.items()})

CASES = [
    Case(
        "kimi-k2.5",
        BOTH_SPELLINGS.laid_out(*MOONSHOT),
        inputs=[image(56, 56), image(75, 125), image(333, 141)],
        layouts={
            "Moonshot's keys": KIMI.laid_out(*MOONSHOT),
            "saved": KIMI.laid_out(as_saved, files=SAVED),
            "in memory": KIMI.laid_out(files=SAVED),
        },
        swap=("v.blk.0.ln1.weight", "v.blk.0.ln2.weight"),
        shows={"markers": lambda bench: "<|media_content|>" not in bench.prompt(image(56, 56))},
    ),
    Case("side-limit", KIMI.but({"media_proc_cfg.patch_limit_on_one_side": 12}, "preprocessor_config.json"),
         differs=[("side limit", image(140, 28))], variant=True),
]  # fmt: skip
