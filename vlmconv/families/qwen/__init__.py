"""Qwen2-VL and its successors, Qwen2-Audio, Qwen3-ASR, and the Omni models, which have an encoder of each kind."""

from vlmconv.core.declaration import Affects, Difference, Model
from vlmconv.families.shared.differences import SILENCE, THIN_IMAGE

AUDIO_WINDOW = Difference(
    "audio window",
    "llama.cpp attends over 30 s of audio at once; the model within windows of 2 s",
    affects=Affects.EVERY_INPUT,
    only_if="converted with --runtime plain or legacy, or n_window does not divide 1500",
    encoder="audio",
    severe="the embeddings' relative error is about 0.8",
    source="tools/mtmd/models/whisper-enc.cpp:39 (mtmd_graph_whisper_enc::build)",
)
SHORT_AUDIO = Difference(
    "very short sound",
    "llama.cpp pads audio of under a second differently",
    "Append silence.",
    Affects.RARE_INPUTS,
    encoder="audio",
    source="tools/mtmd/mtmd-audio.cpp:642 (mtmd_audio_preprocessor_qwen3a::process)",
)

_HALF = {"image_mean": (0.5, 0.5, 0.5), "image_std": (0.5, 0.5, 0.5)}
_QWEN2 = {"size.longest_edge": 12_845_056}
QWEN3_PROCESSOR = _HALF | {"size.shortest_edge": 65_536, "size.longest_edge": 16_777_216}
#: Pixel limits that a decision model's own code sets over its processor's, by the `format_id` in this file.
DECISION_FILE = "decision_config.json"
DECISION_LIMITS = {"d3-code-readout-v1": (65_536, 1_638_400)}

QWEN2_VL = Model(
    "Qwen2-VL",
    ["Qwen2VLForConditionalGeneration", "Qwen2VLModel"],
    ["qwen2_vl"],
    ["Qwen/Qwen2-VL-2B-Instruct"],
    differences=[THIN_IMAGE],
    published_processor=_QWEN2,
)
QWEN25_VL = Model(
    "Qwen2.5-VL",
    ["Qwen2_5_VLForConditionalGeneration"],
    ["qwen2_5_vl"],
    ["Qwen/Qwen2.5-VL-3B-Instruct", "Qwen/Qwen2.5-VL-7B-Instruct"],
    differences=[THIN_IMAGE],
    published_processor=_QWEN2,
)
QWEN3_VL = Model(
    "Qwen3-VL",
    ["Qwen3VLForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration"],
    ["qwen3_vl", "qwen3_vl_moe"],
    ["Qwen/Qwen3-VL-4B-Instruct", "Qwen/Qwen3-VL-30B-A3B-Instruct"],
    differences=[THIN_IMAGE],
    published_processor=QWEN3_PROCESSOR,
)
QWEN35 = Model(
    "Qwen3.5",
    [
        "Qwen3_5ForConditionalGeneration",
        "Qwen3_5MoeForConditionalGeneration",
        "Qwen4ExpForConditionalGeneration",
        "MiniCPMOCRForSequenceClassification",
        # llama.cpp's names for decision models, whose own configs say Qwen3.5.
        "ClefModel",
        "H2OLightningModel",
        "OpenJevModel",
        "PplxDeciderModel",
        "VllmD3Model",
    ],
    ["qwen3_5", "qwen3_5_moe", "qwen4_exp"],
    ["Qwen/Qwen3.5-0.8B", "Qwen/Qwen3.5-35B-A3B"],
    differences=[THIN_IMAGE],
    published_processor=QWEN3_PROCESSOR,
)
QWEN4 = Model(
    "Qwen4",
    ["Qwen4ForConditionalGeneration", "Qwen4MoeForConditionalGeneration"],
    ["qwen4", "qwen4_moe"],
    differences=[THIN_IMAGE],
    published_processor=QWEN3_PROCESSOR,
)
QWEN25_OMNI = Model(
    "Qwen2.5-Omni",
    ["Qwen2_5OmniModel", "Qwen2_5OmniForConditionalGeneration", "Qwen2_5OmniThinkerForConditionalGeneration"],
    ["qwen2_5_omni", "qwen2_5_omni_thinker"],
    ["Qwen/Qwen2.5-Omni-3B", "Qwen/Qwen2.5-Omni-7B"],
    differences=[THIN_IMAGE, AUDIO_WINDOW, SILENCE],
    published_processor=_QWEN2,
)
QWEN3_OMNI = Model(
    "Qwen3-Omni",
    ["Qwen3OmniMoeForConditionalGeneration", "Qwen3OmniMoeThinkerForConditionalGeneration"],
    ["qwen3_omni_moe", "qwen3_omni_moe_thinker"],
    ["Qwen/Qwen3-Omni-30B-A3B-Instruct"],
    differences=[THIN_IMAGE, SHORT_AUDIO],
    published_processor=_HALF | _QWEN2,
)
QWEN2_AUDIO = Model(
    "Qwen2-Audio",
    ["Qwen2AudioForConditionalGeneration"],
    ["qwen2_audio"],
    ["Qwen/Qwen2-Audio-7B-Instruct"],
    differences=[SILENCE],
)
QWEN3_ASR = Model(
    "Qwen3-ASR",
    ["Qwen3ASRForConditionalGeneration"],
    ["qwen3_asr"],
    ["Qwen/Qwen3-ASR-0.6B", "Qwen/Qwen3-ASR-1.7B"],
    differences=[SHORT_AUDIO],
)
