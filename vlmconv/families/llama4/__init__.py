"""Llama 4 Scout and Maverick."""

from vlmconv.declaration import Affects, Difference, Model

TOKEN_ORDER = Difference(
    "token order",
    "llama.cpp gives the text model each tile's tokens column by column; Llama 4 was trained on rows",
    affects=Affects.EVERY_INPUT,
)
TILE_CHOICE = Difference(
    "tile choice",
    "llama.cpp cuts at most 3 x 3 tiles and centres the image on them; the model's processor picks among more, and "
    "pads at the right and the bottom",
    "The tiles can be mended where the model takes at most three each way.",
    preprocess=True,
)
OVERVIEW = Difference(
    "overview filter",
    "llama.cpp resizes the overview with another filter than the model's processor",
    "An image of one tile gets no overview.",
)
SEPARATORS = Difference("tile separators", "llama.cpp leaves out Llama 4's tile separators", affects=Affects.PROMPT)

LLAMA4 = Model(
    "Llama 4",
    ["Llama4ForConditionalGeneration"],
    ["llama4"],
    ["meta-llama/Llama-4-Scout-17B-16E-Instruct"],
    differences=[TOKEN_ORDER, TILE_CHOICE, OVERVIEW, SEPARATORS],
)
