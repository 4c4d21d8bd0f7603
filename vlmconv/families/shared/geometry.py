"""The projector types whose processor is one of the common `pieces`, with the bicubic filter."""

from vlmconv.families.paligemma import PALIGEMMA
from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Resized, Stretched, Tiled, Untouched

_PROJECTORS = {
    Resized: (
        "dots3note_v", "dots_ocr", "exaone4_5", "lightonocr", "ling3vl", "magevl", "mimovl", "minimax_m3", "pixtral",
        "qwen2.5o", "qwen2.5vl_merger", "qwen2vl_merger", "qwen3vl_merger", "sensenova_u1",
    ),
    Stretched: ("cogvlm", "nemotron_v2_vl"),
    Tiled: ("internvl",),
    Untouched: ("cohere2v", "deepseek41v", "glm5v", "inkling2v", "kimik25", "kimik31"),
}  # fmt: skip

for piece, projectors in _PROJECTORS.items():
    geometry(*projectors)(piece)
geometry("janus_pro", family=PALIGEMMA.name)(Stretched)
