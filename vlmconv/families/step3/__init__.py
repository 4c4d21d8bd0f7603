"""Step3-VL and Step 3.7."""

from dataclasses import replace

from vlmconv.core.declaration import Difference, Model
from vlmconv.families.shared.differences import SIZE_ROUNDING

_CURE = "An image within the overview's size and an aspect ratio of 1.5 avoids it."

COARSE_OVERVIEW = Difference(
    "coarse overview",
    "llama.cpp shrinks the overview without antialiasing",
    _CURE,
    source="tools/mtmd/mtmd-image.cpp:1937 (mtmd_image_preprocessor_step3vl::preprocess)",
)
POSITION_SMOOTHING = Difference(
    "position smoothing",
    "llama.cpp antialiases the position table for crops",
    _CURE,
    source="tools/mtmd/models/step3vl.cpp:19 (mtmd_graph_step3vl::build)",
)
_ROUNDING = replace(SIZE_ROUNDING, source="tools/mtmd/mtmd-image.cpp:1810 (calc_crop_extent)")

STEP3 = Model(
    "Step 3",
    ["StepVLForConditionalGeneration", "Step3p7ForConditionalGeneration"],
    ["step_robotics", "step3p7"],
    ["stepfun-ai/Step3-VL-10B", "stepfun-ai/Step-3.7-Flash"],
    differences=[COARSE_OVERVIEW, POSITION_SMOOTHING, _ROUNDING],
)
