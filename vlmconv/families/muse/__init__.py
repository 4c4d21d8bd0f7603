"""Muse Glimmer, and Muse Spark, which adds sound."""

from vlmconv.declaration import Difference, Model

POSITION_BORDER = Difference(
    "position border",
    "where the position table is stretched, llama.cpp repeats its border, and the model fades it toward zero",
    "Only an image with no side longer than the table (448 pixels in the published models) is free of it.",
)
EQUAL_GRIDS = Difference(
    "equal grids",
    "of two grids that keep an image's proportions equally well, as for a square, llama.cpp takes the larger, and the "
    "model's processor either",
    preprocess=True,
)
TOKEN_LIMIT = Difference(
    "token limit",
    "llama.cpp allows an image 4096 tokens, whatever the model's processor says",
    "Run llama.cpp with --image-max-tokens.",
    only_if="the processor has another limit",
)
_DIFFERENCES = (POSITION_BORDER, EQUAL_GRIDS, TOKEN_LIMIT)

GLIMMER = Model("Muse Glimmer", ["MuseGlimmerForConditionalGeneration"], ["muse_glimmer"], differences=_DIFFERENCES)
SPARK = Model("Muse Spark", ["MuseSparkForConditionalGeneration"], ["muse_spark"], differences=_DIFFERENCES)
