import pytest

import vlmconv
from tests.families.harness import Case, FamilyChecks, Tiny, audio
from tests.families.harness.checkpoints import write_files
from tests.families.harness.published import write_weightless
from tests.families.harness.recorded import RecordedChecks
from tests.families.test_minicpmv import V26
from vlmconv.projectors.graphs.minicpm_audio import POOL_STEP
from vlmconv.sources import open_checkpoint
from vlmconv.verification.references import find_references

# The model takes a quarter of the feed-forward width for the width of the encoder.
WHISPER = {
    "model_type": "whisper", "d_model": 32, "encoder_ffn_dim": 128, "encoder_layers": 2, "encoder_attention_heads": 2,
    "num_mel_bins": 80, "max_source_positions": 1500,
}  # fmt: skip
O26 = Tiny(V26.files).but({
    "architectures": ["MiniCPMO"], "model_type": "minicpmo", "hidden_size": 128, "audio_config": WHISPER,
    "audio_pool_step": 2, "audio_chunk_length": 1.0,
})  # fmt: skip
O45 = O26.but({"version": "4.5", "audio_pool_step": 5, "audio_chunk_length": 0.7})
AUDIO = {"only": "audio"}

CASES = [
    Case("minicpm-o-2.6", O26, inputs=[audio(2.513), audio(30.33)], options=AUDIO, seconds=(0.2, 40)),
    Case("minicpm-o-4.5", O45, inputs=[audio(1.87)], options=AUDIO, variant=True),
    Case("minicpm-o-no-windows", O45.but({"audio_chunk_length": -1}), inputs=[audio(1.87)], options=AUDIO,
         variant=True),
]  # fmt: skip


class TestMiniCPMAudio(RecordedChecks, FamilyChecks):
    cases = CASES
    modality = "audio"


@pytest.mark.parametrize(("version", "rows"), [(2.6, 750), ("4.5", 300)])
def test_the_published_sizes_plan_with_each_versions_pooling(tmp_path, version, rows):
    """The encoder is Whisper medium's, and the processor's file of 4.5 says nothing of the spectrogram."""
    medium = {"d_model": 1024, "encoder_ffn_dim": 4096, "encoder_layers": 24, "encoder_attention_heads": 16}
    changes = {"version": version, "hidden_size": 4096, "audio_config": WHISPER | medium, "audio_pool_step": None}
    write_weightless(write_files(tmp_path, O26.but(changes).files))
    plan = vlmconv.plan(tmp_path, **AUDIO)
    counted = find_references(open_checkpoint(tmp_path))["audio"].count(audio(30))
    (tmp_path / "model.safetensors").unlink()
    assert counted == rows == 1500 // plan.metadata[f"clip.audio.{POOL_STEP}"].value
