from testkit.harness import Case, Tiny, image, prefixed, renamed

LFM2 = Tiny({
    "config.json": {
        "architectures": ["Lfm2VlForConditionalGeneration"], "model_type": "lfm2_vl", "projector_hidden_size": 128,
        "text_config": {"model_type": "lfm2", "hidden_size": 160},
        "vision_config": {
            "model_type": "siglip2_vision_model", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3,
            "num_attention_heads": 4, "patch_size": 16, "num_patches": 324, "layer_norm_eps": 1e-2,
        },
    },
    "preprocessor_config.json": {
        "image_mean": [0.4, 0.5, 0.6], "image_std": [0.21, 0.26, 0.31], "encoder_patch_size": 16, "resample": 2,
        "tile_size": 224, "min_tiles": 3, "max_tiles": 7, "max_pixels_tolerance": 1.5,
    },
})  # fmt: skip
#: The first release states a block more than it runs and stores.
FIRST = LFM2.but({"model_type": "lfm2-vl", "vision_feature_layer": -2, "vision_config.num_hidden_layers": 4}).files

liquids = renamed({r"^vision_tower\.": "vision_tower.vision_model.", "^": "model."})


def processed(tiny=LFM2, **settings):
    return tiny.but(settings, "preprocessor_config.json")


BARE = LFM2.but(
    {"projector_bias": False, "projector_use_layernorm": False, "downsample_factor": 3, "vision_config.patch_size": 4}
)

CASES = [
    Case(
        "lfm2-vl",
        LFM2.laid_out(liquids),
        inputs=[image(301, 499), image(21, 33), image(1101, 461)],
        layouts={"saved": LFM2.laid_out(prefixed("model.")), "first release": LFM2.laid_out(liquids, files=FIRST)},
        sides=(30, 1800),
    ),
    Case("bare-projector", processed(BARE, downsample_factor=3, encoder_patch_size=4, max_tiles=1, min_tiles=1),
         inputs=[image(75, 53)], variant=True),
    Case("no-splitting", processed(do_image_splitting=False, resample=3), inputs=[image(1101, 461)], variant=True),
    Case("no-thumbnail", processed(use_thumbnail=False, resample=1), inputs=[image(1101, 461)],
         differs=[("thumbnail", image(1101, 461))], variant=True),
    Case("other-limits", processed(min_image_tokens=32, max_image_tokens=100), remains={},
         differs=[("token limits", image(416, 352))], variant=True),
]  # fmt: skip
