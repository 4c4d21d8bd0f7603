import pytest
import transformers

import vlmconv
from tests.families.harness import Case, FamilyChecks, Published, Tiny, as_saved, audio, edited, prefixed, renamed
from tests.families.sounds import EXTRACTOR, WHISPER, assert_refused, text_config
from vlmconv.families import qwen_audio, ultravox, voxtral
from vlmconv.mmproj.metadata import string
from vlmconv.verification.libmtmd import Mtmd

QWEN2_AUDIO = Tiny({
    "config.json": {
        "architectures": ["Qwen2AudioForConditionalGeneration"], "model_type": "qwen2_audio",
        "audio_config": {"model_type": "qwen2_audio_encoder", **WHISPER}, "text_config": text_config("qwen2"),
    },
    "preprocessor_config.json": EXTRACTOR,
})  # fmt: skip

OMNI_AUDIO = {**WHISPER, "n_window": 100, "output_dim": 128}
AUT = {**WHISPER, "n_window": 50, "n_window_infer": 800, "downsample_hidden_size": 32, "output_dim": 128}
THINKER = renamed({r"^model\.": ""})


def files(architecture, model_type, encoder, whole=True, **extractor):
    sections = {"audio_config": encoder, "text_config": {"hidden_size": 128, "num_hidden_layers": 1}}
    return {
        "config.json": {
            "architectures": [architecture],
            "model_type": model_type,
            **({"thinker_config": sections} if whole else sections),
        },
        "preprocessor_config.json": EXTRACTOR | extractor,
    }


OMNI25 = Tiny(files("Qwen2_5OmniModel", "qwen2_5_omni", OMNI_AUDIO, chunk_length=60))
THINKER25 = files(
    "Qwen2_5OmniThinkerForConditionalGeneration", "qwen2_5_omni_thinker", OMNI_AUDIO, False, chunk_length=60
)
OMNI3 = Tiny(files("Qwen3OmniMoeForConditionalGeneration", "qwen3_omni_moe", AUT))
THINKER3 = files("Qwen3OmniMoeThinkerForConditionalGeneration", "qwen3_omni_moe_thinker", AUT, False)
ASR = Tiny(files("Qwen3ASRForConditionalGeneration", "qwen3_asr", AUT))
ASR_SAVED = files("Qwen3ASRForConditionalGeneration", "qwen3_asr", AUT, False)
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
        "qwen2.5-omni",
        OMNI25.laid_out(THINKER, prefixed("thinker.")),
        inputs=[audio(33.33)],
        differs=[("audio window", audio(4.3))],
        layouts={"thinker only": OMNI25.laid_out(files=THINKER25)},
        variant=True,
    ),
    Case(
        "qwen3-asr",
        ASR.laid_out(ASR_MAKERS),
        inputs=[audio(0.613), audio(8), audio(17.237)],
        differs=[("very short sound", audio(0.3))],
        layouts={"transformers 5": ASR.laid_out(prefixed("model."), files=ASR_SAVED)},
        seconds=(0.1, 40),
    ),
    Case(
        "qwen3-omni",
        OMNI3.laid_out(THINKER, prefixed("thinker.")),
        inputs=[audio(1.013)],
        differs=[("very short sound", audio(0.62))],
        layouts={"thinker only": OMNI3.laid_out(as_saved, files=THINKER3)},
        variant=True,
    ),
]
QWEN2_AUDIO_CASE, OMNI25_CASE, ASR_CASE, OMNI3_CASE = CASES


class TestQwenAudio(FamilyChecks):
    cases = CASES
    published = (Published("Qwen2-Audio-7B-Instruct"),)

    @pytest.mark.parametrize(
        ("chosen", "lengths"),
        [(OMNI25_CASE, [0.05, 2.019, 30.001, 65]), (OMNI3_CASE, [0.3, 7.999, 8.01]), (ASR_CASE, [0.1, 0.51, 1.0])],
        ids=["qwen2.5-omni", "qwen3-omni", "qwen3-asr"],
    )
    def test_token_counts_at_the_edges(self, benches, chosen, lengths):
        bench = benches(chosen)
        with Mtmd(bench.file("f16")) as runtime:
            for seconds, cost in zip(lengths, vlmconv.tokens(bench.file("f16"), audio=lengths).inputs, strict=True):
                sound = audio(seconds)
                assert cost.tokens == runtime.count(sound)
                assert cost.training_tokens == bench.references["audio"].count(sound)

    def test_verify_says_how_far_the_window_moves_the_model(self, benches):
        bench = benches(OMNI25_CASE)
        (check,) = bench.checks(bench.file("f32"))
        (window,) = check.known_differences
        assert "30 s" in check.reference
        assert float(window.explanation.rstrip(".").split()[-1]) > 0.1

    def test_the_older_joint_type_is_described(self, benches, tmp_path):
        bench = benches(OMNI25_CASE)

        def as_peer(metadata, _):
            metadata["clip.projector_type"] = string("qwen2.5o")
            del metadata["vlmconv.processor.chunk_length"]

        file = edited(bench.file("f16"), tmp_path / "joint.gguf", as_peer)
        assert not vlmconv.inspect(file).faults
        assert bench.checks(file)[0].passed
        cost = vlmconv.tokens(file, audio=100)
        assert (cost.tokens, cost.training_tokens) == (3000, 2500)

    def test_inspect_finds_what_would_abort_the_runtime(self, benches, tmp_path):
        def spoil(_, tensors):
            tensors["a.blk.0.attn_k.bias"] = tensors["a.blk.0.attn_q.bias"]
            tensors["a.position_embd.weight"] = tensors["a.position_embd.weight"][:100]
            tensors["a.conv1d.1.bias"] = tensors["a.conv1d.1.bias"].ravel()

        faults = str(vlmconv.inspect(edited(benches(QWEN2_AUDIO_CASE).file(), tmp_path / "bad.gguf", spoil)).faults)
        assert all(part in faults for part in ("attn_k.bias", "has 100 rows", "a.conv1d.1.bias"))

    @pytest.mark.parametrize(
        ("chosen", "key", "value"),
        [
            (QWEN2_AUDIO_CASE, "audio_config.activation_function", "relu"),
            (QWEN2_AUDIO_CASE, "audio_config.max_source_positions", 3000),
            (QWEN2_AUDIO_CASE, "sampling_rate", 24000),
            (QWEN2_AUDIO_CASE, "hop_length", 320),
            (QWEN2_AUDIO_CASE, "n_fft", 512),
            (QWEN2_AUDIO_CASE, "feature_size", 80),
            (OMNI3_CASE, "thinker_config.audio_config.n_window", 100),
            (ASR_CASE, "thinker_config.audio_config.n_window_infer", 400),
        ],
    )
    def test_refuses_what_the_runtime_fixes(self, benches, chosen, key, value):
        assert_refused(benches(chosen).source, {key: value}, f"{key} is ")


@pytest.mark.parametrize(
    ("converter", "config_class"),
    [
        (qwen_audio.Qwen2Audio, "Qwen2AudioEncoderConfig"),
        (qwen_audio.Qwen25OmniAudio, "Qwen2_5OmniAudioEncoderConfig"),
        (qwen_audio.Qwen3OmniAudio, "Qwen3OmniMoeAudioEncoderConfig"),
        (qwen_audio.Qwen3ASR, "Qwen3ASREncoderConfig"),
        (voxtral.Voxtral, "VoxtralEncoderConfig"),
        (ultravox.Ultravox, "WhisperConfig"),
    ],
)
def test_defaults_are_those_of_transformers(converter, config_class):
    config = getattr(transformers, config_class)()
    assert converter.tower_defaults == {key: getattr(config, key) for key in converter.tower_defaults}
