"""Nemotron Nano VL, which cuts tiles, and Nemotron Omni, which takes an image whole. Either may take audio."""

from vlmconv.core.declaration import Affects, Difference, Model
from vlmconv.families.shared.differences import LETTERBOXING

NO_TILES = Difference(
    "no tiles",
    "llama.cpp encodes one view; the processor cuts tiles and adds a thumbnail",
    "Pass each crop as an image.",
    source="tools/mtmd/mtmd.cpp:1322 (init_vision)",
)
MARKERS = Difference(
    "markers",
    "llama.cpp omits <img> and </img>",
    "Write them around the image.",
    Affects.PROMPT,
    source="tools/mtmd/mtmd.cpp:1320 (init_vision)",
)
POSITION_STRETCH = Difference(
    "position stretch",
    "llama.cpp stretches the position table; the model scales and crops it",
    "Pad the image to a square.",
    source="tools/mtmd/models/nemotron-omni.cpp:34 (mtmd_graph_nemotron_omni::build)",
)
RESIZING = Difference(
    "resizing",
    "llama.cpp chooses an image's size by another rule, and rounds the result to 8 bits",
    preprocess=True,
    source="tools/mtmd/mtmd.cpp:1328 (init_vision)",
)

_IF_AUDIO = "the model takes audio"
LAST_FRAME = Difference(
    "last frame",
    "llama.cpp reads the spectrogram's last frame, which the model masks",
    affects=Affects.EVERY_INPUT,
    only_if=_IF_AUDIO,
    encoder="audio",
    source="tools/mtmd/mtmd-audio.cpp:1827 (mtmd_audio_preprocessor_parakeet::process)",
)
AUDIO_MARKERS = Difference(
    "sound markers",
    "llama.cpp omits <so_start> and <so_end>",
    "Write them around the audio.",
    Affects.PROMPT,
    only_if=_IF_AUDIO,
    encoder="audio",
    source="tools/mtmd/mtmd.cpp:1510 (init_audio)",
)

NANO_VL = Model(
    "Nemotron Nano VL",
    ["NemotronH_Nano_VL_V2", "RADIOModel"],
    ["NemotronH_Nano_VL_V2"],
    ["nvidia/NVIDIA-Nemotron-Nano-12B-v2-VL-BF16"],
    differences=[NO_TILES, LETTERBOXING, MARKERS, LAST_FRAME, AUDIO_MARKERS],
)
OMNI = Model(
    "Nemotron Omni",
    ["NemotronH_Omni_Reasoning_V3", "NemotronH_Nano_Omni_Reasoning_V3", "NemotronH_Super_Omni_Reasoning_V3"],
    ["nemotron_h_omni", "NemotronH_Nano_Omni_Reasoning_V3"],
    differences=[POSITION_STRETCH, RESIZING, LAST_FRAME, AUDIO_MARKERS],
)
