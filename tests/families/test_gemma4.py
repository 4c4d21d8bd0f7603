import pytest

import vlmconv
from testkit.families.gemma4 import CASES, DEAF, GEMMA4
from testkit.harness import FamilyChecks, Refused, audio, without
from vlmconv.families.gemma4 import convert as gemma4
from vlmconv.families.gemma4 import convert_unified as gemma4_unified
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.runtime.libmtmd import Mtmd


class TestGemma4(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"vision_config.hidden_activation": "silu"}),
        Refused(CASES[0], {"vision_config.rope_parameters.rope_theta": 10_000}),
        Refused(CASES[0], {"pooling_kernel_size": 2}),
        Refused(CASES[0], {"audio_config.attention_context_right": 2}),
        Refused(CASES[0], {"audio_config.attention_logit_cap": 30}),
        Refused(CASES[0], {"audio_config.rms_norm_eps": 1e-5}),
        Refused(CASES[0], {"preemphasis": 0.97}),
        Refused(CASES[0], {"per_bin_mean": [0.5]}),
        Refused(CASES[4], {"vision_config.model_patch_size": 16}),
        Refused(CASES[4], {"audio_config.audio_embed_dim": 320}),
        Refused(GEMMA4.laid_out(without("input_max")), message="input_max is missing"),
    ]
    defaults = [
        ("Gemma4VisionConfig", gemma4.VISION_DEFAULTS),
        ("Gemma4AudioConfig", gemma4.AUDIO_DEFAULTS | gemma4.FIXED_AUDIO),
        ("Gemma4AudioFeatureExtractor", gemma4.FIXED_FEATURES | gemma4.Gemma4Audio.processor_defaults),
        ("Gemma4ImageProcessorPil", gemma4.Gemma4Vision.processor_defaults),
        ("Gemma4UnifiedVisionConfig", gemma4_unified.VISION_DEFAULTS),
    ]

    @pytest.mark.parametrize("seconds", [0.011, 0.04, 0.0401, 30, 30.005, 30.05, 60])
    def test_sound_tokens_at_the_edges(self, benches, seconds):
        file = benches(CASES[0]).file("f16")
        with Mtmd(file) as runtime:
            assert vlmconv.tokens(file, audio=seconds).inputs[0].tokens == runtime.count(audio(seconds))

    def test_a_null_audio_section_means_no_audio(self, benches, tmp_path):
        files = DEAF.files | {"config.json": DEAF.files["config.json"] | {"audio_config": None}}
        vlmconv.convert(DEAF.laid_out(files=files)(tmp_path), outfile=tmp_path / "null.gguf", outtype="f16")
        assert (tmp_path / "null.gguf").read_bytes() == benches(CASES[1]).file("f16").read_bytes()
        with pytest.raises(vlmconv.VlmconvError, match="has no audio encoder"):
            vlmconv.plan(tmp_path, only="audio")

    @pytest.mark.parametrize("only", ["vision", "audio"])
    def test_one_encoder_alone(self, benches, only, tmp_path):
        bench = benches(CASES[0])
        vlmconv.convert(bench.source, outfile=tmp_path / "one.gguf", outtype="f16", only=only)
        (check,) = bench.checks(tmp_path / "one.gguf")
        assert (check.modality, check.passed) == (only, True)

    @pytest.mark.parametrize("processor", [{}, {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}])
    def test_pixels_are_not_normalized_by_default(self, processor, tmp_path):
        source = DEAF.but({"image_processor": processor}, "processor_config.json")(tmp_path)
        vlmconv.convert(source, outfile=tmp_path / "plain.gguf")
        metadata = read_mmproj(tmp_path / "plain.gguf").metadata
        assert [metadata[f"clip.vision.image_{key}"].plain() for key in ("mean", "std")] == [[0, 0, 0], [1, 1, 1]]


def test_an_mlx_save_is_refused(tmp_path):
    def channels_last(tensors):
        return {name: tensor.mT if "depthwise" in name else tensor for name, tensor in tensors.items()}

    with pytest.raises(vlmconv.VlmconvError, match="MLX"):
        vlmconv.plan(GEMMA4.laid_out(channels_last)(tmp_path))
