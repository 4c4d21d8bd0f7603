import vlmconv
from tests.families.harness import Case, FamilyChecks, Published, Refused, Tiny, audio, edited, prefixed, renamed
from tests.families.sounds import EXTRACTOR, QWEN3_ENCODER, WHISPER, assert_sound_counts, text_config
from vlmconv.families.qwen import convert_audio as qwen_audio
from vlmconv.families.ultravox import convert as ultravox
from vlmconv.families.voxtral import convert as voxtral

QWEN2_AUDIO = Tiny({
    "config.json": {
        "architectures": ["Qwen2AudioForConditionalGeneration"], "model_type": "qwen2_audio",
        "audio_config": {"model_type": "qwen2_audio_encoder", **WHISPER}, "text_config": text_config("qwen2"),
    },
    "preprocessor_config.json": EXTRACTOR,
})  # fmt: skip

SECTIONS = {"audio_config": QWEN3_ENCODER | {"output_dim": 128}, "text_config": text_config("qwen3")}
NAMED = {"architectures": ["Qwen3ASRForConditionalGeneration"], "model_type": "qwen3_asr"}
ASR = Tiny({"config.json": NAMED | {"thinker_config": SECTIONS}, "preprocessor_config.json": EXTRACTOR})
ASR_SAVED = {"config.json": NAMED | SECTIONS, "processor_config.json": {"feature_extractor": EXTRACTOR}}
ASR_MAKERS = renamed({r"multi_modal_projector\.linear_": "audio_tower.proj", "^": "thinker."})

CASES = [
    Case(
        "qwen2-audio",
        QWEN2_AUDIO,
        inputs=[audio(31.7)],
        differs=[("silence padding", audio(4.3))],
        layouts={"transformers 5": QWEN2_AUDIO.laid_out(prefixed("model."))},
        seconds=(0.5, 50),
    ),
    Case(
        "qwen3-asr",
        ASR.laid_out(ASR_MAKERS),
        inputs=[audio(0.613), audio(8), audio(17.237)],
        differs=[("very short sound", audio(0.3))],
        layouts={"transformers 5": ASR.laid_out(prefixed("model."), files=ASR_SAVED)},
        seconds=(0.1, 40),
    ),
]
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
