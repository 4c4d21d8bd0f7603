import pytest

import vlmconv
from tests.families.harness import Case, FamilyChecks, Published, Refused, Tiny, as_saved, prefixed
from vlmconv.families.llava.convert_video import VIDEO_DEFAULTS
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


class TestLlavaVideo(FamilyChecks):
    cases = CASES
    published = [
        Published(name, options=ONLY)
        for name in ("Video-LLaVA-7B-hf", "LLaVA-NeXT-Video-7B-hf", "LLaVA-NeXT-Video-7B-32K-bnb-4bit")
    ]
    refusals = [
        Refused(CASES[1], "crop_size=32", "frames of 40x40"),
        Refused(CASES[1], "do_center_crop=false", "frames of 40x40"),
        Refused(CASES[1], "size.shortest_edge=32", "from 40"),
        Refused(CASES[1], "spatial_pool_mode=bilinear", "average or max or conv"),
        Refused(CASES[1], "spatial_pool_mode=conv", "vision_resampler.pool.weight is missing"),
        Refused(CASES[1], "spatial_pool_stride=6", "pool_size is 6"),
        Refused(CASES[1], "vision_feature_select_strategy=full", "one row for each patch"),
        Refused(CASES[1], "multimodal_projector_bias=false", "rules it out"),
    ]
    defaults = [("LlavaNextVideoConfig", VIDEO_DEFAULTS)]

    def test_token_counts(self, bench):
        with vlmconv.load_encoder(bench.file("f16")) as encoder:
            for clip in CLIPS:
                (cost,) = vlmconv.tokens(encoder.file, video=(*clip.size, len(clip.frames))).inputs
                assert cost.tokens == cost.training_tokens == bench.references["video"].count(clip)
                assert cost.tokens == encoder.encode(video=clip.frames).tokens
        from_source = vlmconv.tokens(encoder.file, video="50x40:3", source=bench.source)
        assert from_source.training_tokens == from_source.tokens

    def test_a_video_file_takes_no_image(self, benches):
        file = benches(CASES[0]).file()
        with pytest.raises(vlmconv.UsageError, match="without --only video"):
            vlmconv.tokens(file, image="40x40")
        with pytest.raises(vlmconv.UsageError, match="no vision encoder, only video"):
            vlmconv.encode(file, image=CLIPS[0].frames[0])
