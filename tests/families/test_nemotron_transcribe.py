import numpy as np

from testkit.families.nemotron_transcribe import CASES, NEMO, TRANSCRIBE
from testkit.harness import FamilyChecks, Refused, audio
from testkit.harness.published import weightless
from vlmconv.families.nemotron_transcribe.convert import SPEAKER_DEFAULTS, SPEECH_DEFAULTS, WINDOW_DEFAULTS

MEL_BINS = [f"audio_config.{name}.num_mel_bins" for name in ("asr_config", "diarization_config.audio_config")]


class TestNemotronTranscribe(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"audio_config.speaker_activity_threshold": 0.4}),
        Refused(CASES[0], {"audio_config.diarization_config.streaming_config.weak_boost_rate": 2}),
        Refused(TRANSCRIBE.but({"audio_config.diarization_config.chunk_length": None}), message="the default 340"),
        Refused(NEMO, {"pe_encoder_config.diar_fifo_len": 6}),
        Refused(NEMO, {"pe_encoder_config.diarization_model_cfg.encoder.rotary_fraction": 0.5}),
        Refused(weightless(TRANSCRIBE.but(dict.fromkeys(MEL_BINS, 24))), message="power of two"),
    ]
    defaults = [
        ("Nemotron3_5TranscribeAsrAudioConfig", SPEECH_DEFAULTS),
        ("Nemotron3DiarizationAudioConfig", SPEAKER_DEFAULTS),
        ("Nemotron3DiarizationConfig", WINDOW_DEFAULTS),
    ]

    def test_speakers_come_and_go_in_the_fixture(self, benches):
        """Else the speaker model could be wrong unnoticed."""
        reference = benches(CASES[0]).references["audio"]
        active = reference.speaker_probabilities(reference.preprocess(audio(20))) > 0.5
        assert len(np.unique(active, axis=0)) > 16
