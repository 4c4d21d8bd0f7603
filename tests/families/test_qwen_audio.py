import vlmconv
from testkit.families.qwen_audio import CASES
from testkit.harness import FamilyChecks, Published, Refused, edited
from testkit.sounds import assert_sound_counts
from vlmconv.families.qwen import convert_audio as qwen_audio
from vlmconv.families.ultravox import convert as ultravox
from vlmconv.families.voxtral import convert as voxtral

QWEN2_AUDIO_CASE, ASR_CASE = CASES


class TestQwenAudio(FamilyChecks):
    cases = CASES
    published = (Published("Qwen2-Audio-7B-Instruct"),)
    refusals = [
        Refused(QWEN2_AUDIO_CASE, {"audio_config.activation_function": "relu"}),
        Refused(QWEN2_AUDIO_CASE, {"audio_config.max_source_positions": 3000}),
        Refused(QWEN2_AUDIO_CASE, {"sampling_rate": 24000}),
        Refused(QWEN2_AUDIO_CASE, {"hop_length": 320}),
        Refused(QWEN2_AUDIO_CASE, {"n_fft": 512}),
        Refused(QWEN2_AUDIO_CASE, {"feature_size": 80}),
        Refused(ASR_CASE, {"thinker_config.audio_config.n_window_infer": 400}),
    ]
    defaults = [
        ("Qwen2AudioEncoderConfig", qwen_audio.Qwen2Audio.tower_defaults),
        ("Qwen2_5OmniAudioEncoderConfig", qwen_audio.Qwen25OmniAudio.tower_defaults),
        ("Qwen3OmniMoeAudioEncoderConfig", qwen_audio.Qwen3OmniAudio.tower_defaults),
        ("Qwen3ASREncoderConfig", qwen_audio.Qwen3ASR.tower_defaults),
        ("VoxtralEncoderConfig", voxtral.Voxtral.tower_defaults),
        ("WhisperConfig", ultravox.Ultravox.tower_defaults),
    ]

    def test_counts_of_very_short_sounds(self, benches):
        assert_sound_counts(benches(ASR_CASE), [0.005, 0.1, 0.51, 1.0])

    def test_inspect_finds_what_would_abort_the_runtime(self, benches, tmp_path):
        def spoil(_, tensors):
            tensors["a.blk.0.attn_k.bias"] = tensors["a.blk.0.attn_q.bias"]
            tensors["a.position_embd.weight"] = tensors["a.position_embd.weight"][:100]
            tensors["a.conv1d.1.bias"] = tensors["a.conv1d.1.bias"].ravel()

        faults = str(vlmconv.inspect(edited(benches(QWEN2_AUDIO_CASE).file(), tmp_path / "bad.gguf", spoil)).faults)
        assert all(part in faults for part in ("attn_k.bias", "has 100 rows", "a.conv1d.1.bias"))
