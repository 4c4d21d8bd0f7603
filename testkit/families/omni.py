from dataclasses import replace

from testkit.families.qwen import THINKER3, THINKER25, in_thinker
from testkit.harness import Case, Tiny, audio, prefixed, renamed
from testkit.sounds import EXTRACTOR, QWEN3_ENCODER, WHISPER

BARE = renamed({r"^model\.": ""})


def hearing(thinker, encoder, **extractor):
    files = thinker.files
    config = files["config.json"] | {"audio_config": encoder | {"output_dim": 160, "encoder_layers": 2}}
    config["text_config"] = config["text_config"] | {"num_hidden_layers": 1}
    processor = files["preprocessor_config.json"] | EXTRACTOR | extractor
    return Tiny({**files, "config.json": config, "preprocessor_config.json": processor})


def joint(name, thinker, architecture, model_type, **fields):
    whole = in_thinker(thinker, architecture, model_type).laid_out(renamed({r"\.model\.": "."}))
    layouts = {"thinker only": thinker.laid_out(BARE, prefixed("model."))}
    return Case(name, whole, layouts=layouts, **fields)


OMNI25 = joint(
    "qwen2.5-omni",
    hearing(THINKER25, WHISPER | {"n_window": 100}, chunk_length=60),
    "Qwen2_5OmniModel",
    "qwen2_5_omni",
    inputs=[audio(33.33)],
    differs=[("silence padding", audio(4.3))],
)
PLAIN25 = replace(
    OMNI25,
    name="qwen2.5-omni-plain",
    inputs=(),
    differs=[("audio window", audio(30))],
    layouts={},
    options={"runtime": "plain", "accept": "audio-window"},
    variant=True,
)
OMNI3 = joint(
    "qwen3-omni",
    hearing(THINKER3, QWEN3_ENCODER),
    "Qwen3OmniMoeForConditionalGeneration",
    "qwen3_omni_moe",
    inputs=[audio(1.013)],
    differs=[("very short sound", audio(0.62))],
)
CASES = [OMNI25, OMNI3, PLAIN25]
