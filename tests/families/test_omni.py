"""The Omni models, whose files hold a vision and an audio encoder."""

from dataclasses import replace

import numpy as np
import pytest

import vlmconv
from testkit.families.omni import CASES, OMNI3, OMNI25, PLAIN25, hearing
from testkit.families.qwen import LIMITS, PIXELS, THINKER25
from testkit.harness import Case, FamilyChecks, Published, Refused, audio, edited
from testkit.released import assert_read_alike, released_file
from testkit.sounds import WHISPER, assert_sound_counts, error_with_flash_attention
from vlmconv.mmproj.metadata import string
from vlmconv.mmproj.reader import read_mmproj

WINDOW = "thinker_config.audio_config.n_window"


class TestOmni(FamilyChecks):
    cases = CASES
    published = (
        Published("Qwen2.5-Omni-7B"),
        *(Published(f"Qwen2.5-Omni-{name}", borrow="Qwen2.5-Omni-7B") for name in ("3B", "7B-AWQ", "7B-GPTQ-Int4")),
        Published(
            "Ke-Omni-R-3B-thinker-only", borrow="Qwen2.5-Omni-3B", files={"preprocessor_config.json": PIXELS | LIMITS}
        ),
    )
    refusals = [
        Refused(OMNI3, {WINDOW: 100}),
        Refused(OMNI25, {WINDOW: 64}, "--accept audio-window.*--only vision"),
        Refused(OMNI25.write, message="--accept audio-window", options={"runtime": "legacy"}),
    ]

    @pytest.mark.parametrize("outtype", ["bf16", "q8_0"])
    @pytest.mark.parametrize("omni", [OMNI25, OMNI3], ids=["2.5", "3"])
    def test_both_encoders_verify_from_one_file(self, benches, omni, outtype):
        bench = benches(omni)
        checks = vlmconv.verify(bench.file(outtype), bench.source).checks
        assert [(check.modality, check.passed) for check in checks] == [("vision", True), ("audio", True)]

    @pytest.mark.parametrize("omni", [OMNI25, OMNI3], ids=["2.5", "3"])
    def test_only_takes_one_encoder(self, benches, omni, tmp_path):
        bench = benches(omni)
        both, seen = read_mmproj(bench.file("f16")), []
        for modality in ("vision", "audio"):
            file = tmp_path / f"{modality}.gguf"
            vlmconv.convert(bench.source, outfile=file, outtype="f16", only=modality)
            single = read_mmproj(file)
            assert single.metadata["clip.projector_type"] == both.metadata[f"clip.{modality}.projector_type"]
            assert [(check.modality, check.passed) for check in bench.checks(file)] == [(modality, True)]
            for name, tensor in single.tensors.items():
                own, padding = np.split(both.tensors[name].numpy(), [tensor.shape[0]])
                assert np.array_equal(own, tensor.numpy())
                assert not padding.any()
            seen += single.tensors
        assert sorted(seen) == sorted(both.tensors)

    def test_sound_counts(self, bench, case):
        assert_sound_counts(bench, [0.05, 2.019, 30.001, 65] if case is not OMNI3 else [0.3, 7.999, 8.01])

    @pytest.mark.parametrize("window", [100, 15, 1500])
    def test_whole_windows_are_the_unaltered_models(self, benches, window):
        """Also in audio that is no whole chunk, since silence padding stays in windows of its own."""
        model = hearing(THINKER25, WHISPER | {"n_window": window})
        other = Case(
            "other", replace(model, values={r"q_proj\.bias": lambda bias: 10 * bias}), options={"only": "audio"}
        )
        media, tokens = (audio(30), 750) if window == 1500 else (audio(6.43), 150)
        assert error_with_flash_attention(benches(other), media, tokens=tokens) < 2e-3

    def test_a_released_file_is_still_read(self, benches, tmp_path):
        old = released_file(benches(PLAIN25), "b71eb308d1537ae4e5f68c378094fd4d", tmp_path)
        assert_read_alike(old, benches(OMNI25).file("f16"), tmp_path, audio=41.3)
        vision, sound = benches(PLAIN25).checks(old)
        assert vision.passed and sound.correctness.right and sound.delivery.causes == ("audio window",)

    def test_llama_cpps_joint_type_is_described(self, benches, tmp_path):
        def as_upstream(metadata, _):
            metadata["clip.projector_type"] = string("qwen2.5o")
            for key in ("clip.vision.projector_type", "clip.audio.projector_type", "vlmconv.processor.chunk_length"):
                del metadata[key]

        bench = benches(PLAIN25)
        file = edited(bench.file("f16"), tmp_path / "joint.gguf", as_upstream)
        assert not vlmconv.inspect(file).faults
        assert [check.passed for check in bench.checks(file)] == [True, True]
        cost = vlmconv.tokens(file, audio=100)
        assert (cost.tokens, cost.training_tokens) == (3000, 2500)

    def test_without_deepstack_nothing_is_padded(self, benches, tmp_path):
        file, settings = tmp_path / "narrow.gguf", {"thinker_config.vision_config.deepstack_visual_indexes": []}
        vlmconv.convert(benches(OMNI3).source, outfile=file, set=settings)
        assert [encoder.row_width for encoder in vlmconv.inspect(file).encoders] == [160, 160]
