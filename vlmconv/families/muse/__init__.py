"""Muse Glimmer, and Muse Spark, which adds audio."""

from vlmconv.core.declaration import Difference, Model

POSITION_BORDER = Difference(
    "position border",
    "llama.cpp repeats an enlarged position table's border; the model fades it toward zero",
    "An image within the table's size, usually 448 pixels, avoids it.",
    source="tools/mtmd/models/muse-glimmer.cpp:41 (mtmd_graph_muse_glimmer::build)",
)
EQUAL_GRIDS = Difference(
    "equal grids",
    "of two grids that fit equally well, llama.cpp takes the larger; the processor either",
    preprocess=True,
    source="tools/mtmd/mtmd-image.cpp:2115 (muse_glimmer_grid_size)",
)
TOKEN_LIMIT = Difference(
    "token limit",
    "llama.cpp allows an image 4096 tokens",
    "Set --image-max-tokens.",
    only_if="the processor has another limit",
    source="tools/mtmd/mtmd-model.cpp:845 (load_hparams)",
)
_DIFFERENCES = (POSITION_BORDER, EQUAL_GRIDS, TOKEN_LIMIT)

GLIMMER = Model("Muse Glimmer", ["MuseGlimmerForConditionalGeneration"], ["muse_glimmer"], differences=_DIFFERENCES)
SPARK = Model("Muse Spark", ["MuseSparkForConditionalGeneration"], ["muse_spark"], differences=_DIFFERENCES)
