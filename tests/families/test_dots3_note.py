from testkit.families.dots3_note import CASES
from testkit.harness import FamilyChecks, Refused
from vlmconv.families.dots3_note.convert import TOWER_DEFAULTS
from vlmconv.families.dots3_note.convert_audio import AUDIO_DEFAULTS


class TestDots3Note(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"vision_config.router_scale": 2.5}),
        Refused(CASES[0], {"vision_config.per_layer_config.2.num_experts_per_tok": 1}),
        Refused(CASES[0], {"audio_config.chunk_seconds": 30}),
        Refused(CASES[0], {"audio_config.rope_parameters.partial_rotary_factor": 1}),
    ]
    defaults = [("Dots3NoteVisionConfig", TOWER_DEFAULTS), ("Dots3NoteAudioConfig", AUDIO_DEFAULTS)]

    def test_the_fixture_has_the_makers_names(self):
        names = CASES[0].write.tensors()
        assert "vision_encoder.blocks.2.mlp.experts.4.fc3.weight" in names
        assert "audio_encoder.dots_encoder.speech_encoder.conv2d1.weight" in names
