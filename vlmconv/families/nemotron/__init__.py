"""Nemotron Nano VL, which cuts tiles, and Nemotron Omni, which takes an image whole. Either may take sound."""

from vlmconv.declaration import Affects, Difference, Model
from vlmconv.families.shared.differences import LETTERBOXING

NO_TILES = Difference(
    "no tiles",
    "llama.cpp gives the model one view of an image, where its processor cuts tiles and adds a thumbnail",
    "Crop the image yourself, and give llama.cpp each crop as an image.",
)
MARKERS = Difference(
    "markers", "llama.cpp leaves out <img> and </img>", "Write them around the image in the prompt.", Affects.PROMPT
)
POSITION_STRETCH = Difference(
    "position stretch",
    "llama.cpp stretches the position table over an image that is not square, where the model scales and crops it",
    "Pad the image to a square.",
)
RESIZING = Difference(
    "resizing",
    "llama.cpp chooses an image's size by another rule than the model's processor, and rounds the result to 8 bits",
    preprocess=True,
)

_IF_SOUND = "the model takes sound"
LAST_FRAME = Difference(
    "last frame",
    "llama.cpp reads the spectrogram's last frame, which the model masks",
    affects=Affects.EVERY_INPUT,
    only_if=_IF_SOUND,
    encoder="audio",
)
SOUND_MARKERS = Difference(
    "sound markers",
    "llama.cpp leaves out <so_start> and <so_end>",
    "Write them around the sound in the prompt.",
    Affects.PROMPT,
    only_if=_IF_SOUND,
    encoder="audio",
)

NANO_VL = Model(
    "Nemotron Nano VL",
    ["NemotronH_Nano_VL_V2", "RADIOModel"],
    ["NemotronH_Nano_VL_V2"],
    ["nvidia/NVIDIA-Nemotron-Nano-12B-v2-VL-BF16"],
    differences=[NO_TILES, LETTERBOXING, MARKERS, LAST_FRAME, SOUND_MARKERS],
)
OMNI = Model(
    "Nemotron Omni",
    ["NemotronH_Omni_Reasoning_V3", "NemotronH_Nano_Omni_Reasoning_V3", "NemotronH_Super_Omni_Reasoning_V3"],
    ["nemotron_h_omni", "NemotronH_Nano_Omni_Reasoning_V3"],
    differences=[POSITION_STRETCH, RESIZING, LAST_FRAME, SOUND_MARKERS],
)
