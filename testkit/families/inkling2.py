from testkit.dynamic import PIXELS, named, with_tower
from testkit.harness import Case, Tiny, as_saved, image

INKLING = Tiny({
    "config.json": {
        "architectures": ["Inkling2ForConditionalGeneration"], "model_type": "inkling2",
        "text_config": {"hidden_size": 160},
        "vision_config": {
            "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "mlp_ratio": 1.5,
            "native_patch_size": 10, "adapter_merge_size": 2, "posemb_grid_size": 6, "projection_hidden_dim": 128,
            "layer_norm_eps": 1e-2,
        },
    },
    "preprocessor_config.json": PIXELS | {"size": {"height": 20, "width": 20}},
})  # fmt: skip
LOOP = named(with_tower(INKLING, projector_bias=True), "Inkling2LoopForConditionalGeneration", "inkling2_loop")
#: So narrow and shallow that 16,500 patches take little time.
THIN = with_tower(INKLING, hidden_size=8, num_attention_heads=1, num_hidden_layers=1)

CASES = [
    Case("inkling-2", INKLING.laid_out(as_saved), inputs=[image(60, 60), image(33, 131)], layouts={"memory": INKLING}),
    Case("loop", LOOP, variant=True),
    Case("large", THIN, differs=[("token limit", image(1281, 1280))], variant=True),
]
