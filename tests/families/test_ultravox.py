import vlmconv
from testkit.families.ultravox import CASES, ENCODER, PROJECTOR, ULTRAVOX
from testkit.harness import FamilyChecks, Refused, renamed, without
from testkit.sounds import EXTRACTOR


class TestUltravox(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"projector_ln_mid": False}),
        Refused(CASES[0], {"projector_act": "gelu"}),
        Refused(CASES[0], {"projector_type": "transformer"}),
        Refused(CASES[0], {"audio_latency_block_size": 100}),
        Refused(CASES[0], {"audio_config.model_type": "wav2vec2"}),
    ]

    def test_the_encoder_may_lie_in_a_whisper_checkpoint(self, benches, tmp_path):
        named = {"config.json": {**PROJECTOR, "audio_model_id": "openai/whisper-large-v3-turbo"}}
        source = ULTRAVOX.laid_out(without("^audio_tower"), files=named)(tmp_path / "ultravox")
        as_whisper = (without("^multi_modal"), renamed({"^audio_tower": "model.encoder"}))
        files = {"config.json": ENCODER, "preprocessor_config.json": EXTRACTOR}
        base = ULTRAVOX.laid_out(*as_whisper, files=files)(tmp_path / "whisper")
        file = tmp_path / "mmproj.gguf"
        vlmconv.convert(source, base=base, outfile=file, outtype="f16")
        assert file.read_bytes() == benches(CASES[0]).file("f16").read_bytes()
        assert vlmconv.verify(file, source, base=base).checks[0].passed
