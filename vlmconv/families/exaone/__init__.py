"""EXAONE 4.5."""

from vlmconv.core.declaration import Model
from vlmconv.families.shared.differences import FRAME_PAIRS, THIN_IMAGE

EXAONE45 = Model(
    "EXAONE 4.5",
    ["Exaone4_5_ForConditionalGeneration"],
    ["exaone4_5"],
    ["LGAI-EXAONE/EXAONE-4.5-33B"],
    differences=[THIN_IMAGE, FRAME_PAIRS],
    published_processor={"size.longest_edge": 3_211_264},
)
