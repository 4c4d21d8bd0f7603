from testkit.harness import Case, Tiny, as_saved, prefixed
from vlmconv.runtime.media import Video

PROCESSOR = "video_preprocessor_config.json"
ONLY = {"only": "video"}


def model(name, model_type):
    tower = {
        "model_type": "clip_vision_model",
        "hidden_size": 64,
        "num_attention_heads": 4,
        "intermediate_size": 96,
        "num_hidden_layers": 3,
        "image_size": 40,
        "patch_size": 8,
        "layer_norm_eps": 1e-2,
    }
    config = {
        "architectures": [f"{name}ForConditionalGeneration"],
        "model_type": model_type,
        "vision_config": tower,
        "text_config": {"model_type": "llama", "hidden_size": 160, "num_hidden_layers": 1, "num_attention_heads": 2},
    }
    frames = {
        "size": {"shortest_edge": 44},
        "crop_size": {"height": 40, "width": 40},
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.2, 0.25, 0.3],
    }
    # The settings for images must not leak into the video encoder.
    images = {**frames, "size": {"shortest_edge": 40}, "image_mean": [0.1, 0.2, 0.3]}
    return Tiny({"config.json": config, PROCESSOR: frames, "preprocessor_config.json": images})


VIDEO = model("VideoLlava", "video_llava")
NEXT = model("LlavaNextVideo", "llava_next_video")
SIGLIP = NEXT.but({"vision_config.model_type": "siglip_vision_model", "vision_feature_select_strategy": "full"}).but(
    {"size": {"height": 40, "width": 40}, "do_center_crop": False, "resample": 2}, PROCESSOR
)
LAYERS = {"vision_feature_layer": [-1, 0, 1], "multimodal_projector_bias": False, "projector_hidden_act": "silu"}
CLIPS = [Video.generate(75, 51, 3), Video.generate(23, 38, 1)]


def variant(name, tiny):
    return Case(name, tiny, inputs=CLIPS[:1], options=ONLY, variant=True)


CASES = [
    Case("video-llava", VIDEO.laid_out(as_saved), CLIPS, [], {"in memory": VIDEO.laid_out(prefixed("model."))}, ONLY),
    Case("next-video", NEXT.laid_out(as_saved), CLIPS, options=ONLY),
    variant("max-of-layers", NEXT.but({"spatial_pool_mode": "max", **LAYERS})),
    variant("convolution", NEXT.but({"spatial_pool_mode": "conv", "spatial_pool_stride": 3})),
    variant("siglip", SIGLIP),
]
