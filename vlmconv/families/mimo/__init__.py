"""MiMo-V2.5, which takes images and audio. Its kin for text alone have the same name."""

from vlmconv.core.declaration import Affects, Difference, Model

EARLY_SKIP = Difference(
    "early skip",
    "llama.cpp takes the audio tokenizer's skip connection before the third block's FFN, and vLLM after it",
    affects=Affects.EVERY_INPUT,
    encoder="audio",
    severe="many codes change, and the embeddings' relative error is about 0.8",
    source="tools/mtmd/mtmd-graph.cpp:277 (build_vit)",
)
LAST_CODES = Difference(
    "end of a sound",
    "llama.cpp drops up to 20 ms at the end, and pads the last codes with zeros; the model repeats the last one",
    encoder="audio",
    source="tools/mtmd/models/mimo-audio.cpp:141 (mtmd_graph_mimo_audio::build)",
)
LONG_AUDIO = Difference(
    "long sound",
    "llama.cpp tokenizes audio at once; the model restarts every 60 s",
    "Split it into clips of 60 s.",
    Affects.RARE_INPUTS,
    encoder="audio",
    source="tools/mtmd/mtmd-audio.cpp:855 (mtmd_audio_preprocessor_mimo_audio::process)",
)

MIMO = Model(
    "MiMo-V2",
    ["MiMoV2ForCausalLM"],
    ["mimo_v2"],
    ["XiaomiMiMo/MiMo-V2.5"],
    differences=[EARLY_SKIP, LAST_CODES, LONG_AUDIO],
)
