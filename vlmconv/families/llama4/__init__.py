"""Llama 4 Scout and Maverick."""

from vlmconv.core.declaration import Affects, Difference, Model

TOKEN_ORDER = Difference(
    "token order",
    "llama.cpp gives the text model each tile's tokens column by column; Llama 4 reads them row by row",
    "Convert without --runtime plain.",
    Affects.EVERY_INPUT,
    only_if="converted with --runtime plain",
    source="tools/mtmd/models/llama4.cpp:71 (mtmd_graph_llama4::build)",
)
TILE_CHOICE = Difference(
    "tile choice",
    "llama.cpp scales an image to fit its tiles and centres it; the model's processor enlarges it to one tile at most, "
    "and pads at the right and the bottom",
    preprocess=True,
    source="tools/mtmd/mtmd-image.cpp:650 (mtmd_image_preprocessor_llava_uhd::slice_image)",
)
OVERVIEW = Difference(
    "overview filter",
    "llama.cpp resizes the overview bicubically, the model's processor bilinearly",
    "An image of one tile gets no overview.",
    source="tools/mtmd/mtmd-image.cpp:640 (mtmd_image_preprocessor_llava_uhd::slice_image)",
)
SEPARATORS = Difference(
    "tile separators",
    "llama.cpp leaves out Llama 4's tile separators",
    affects=Affects.PROMPT,
    source="tools/mtmd/mtmd.cpp:1220 (init_vision)",
)

LLAMA4 = Model(
    "Llama 4",
    ["Llama4ForConditionalGeneration"],
    ["llama4"],
    ["meta-llama/Llama-4-Scout-17B-16E-Instruct"],
    differences=[TOKEN_ORDER, TILE_CHOICE, OVERVIEW, SEPARATORS],
)
