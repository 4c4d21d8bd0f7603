import pytest

import vlmconv
from testkit.families.minicpm_audio import AUDIO, CASES, O26, WHISPER
from testkit.harness import FamilyChecks, audio
from testkit.harness.checkpoints import write_files
from testkit.harness.published import write_weightless
from testkit.harness.recorded import RecordedChecks
from vlmconv.projectors.graphs.minicpm_audio import POOL_STEP
from vlmconv.sources import open_checkpoint
from vlmconv.verification.references import find_references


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
