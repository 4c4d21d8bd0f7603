"""MiMo's processor is Qwen2-VL's, which stretches an image to whole cells within limits of area."""

from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Resized


@geometry("mimovl")
class Mimo(Resized):
    pass
