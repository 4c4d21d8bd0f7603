import pytest

import vlmconv
from testkit.families.llava_video import CASES, CLIPS, ONLY
from testkit.harness import FamilyChecks, Published, Refused
from vlmconv.families.llava.convert_video import VIDEO_DEFAULTS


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
        Refused(CASES[1], "vision_feature_select_strategy=full", "one token for each patch"),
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
