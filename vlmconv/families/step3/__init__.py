"""Step3-VL and Step 3.7."""

from vlmconv.declaration import Difference, Model
from vlmconv.families.shared.differences import SIZE_ROUNDING

_CURE = "Only an image that is no larger than the overview and at most 1.5 times as long as wide is free of it."

COARSE_OVERVIEW = Difference(
    "coarse overview",
    "llama.cpp shrinks an image to its overview without the smoothing of the model's processor",
    _CURE,
)
POSITION_SMOOTHING = Difference(
    "position smoothing", "llama.cpp smooths the position table for an image's windows, and the model does not", _CURE
)

STEP3 = Model(
    "Step 3",
    ["StepVLForConditionalGeneration", "Step3p7ForConditionalGeneration"],
    ["step_robotics", "step3p7"],
    ["stepfun-ai/Step3-VL-10B", "stepfun-ai/Step-3.7-Flash"],
    differences=[COARSE_OVERVIEW, POSITION_SMOOTHING, SIZE_ROUNDING],
)
