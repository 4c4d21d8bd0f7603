"""llama.cpp stretches Youtu-VL's images to whole cells by the processor's rule, but with a higher limit."""

from vlmconv.families.youtu import MOST_TOKENS
from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Untouched
from vlmconv.preprocessing.steps import Filter


@geometry("youtuvl")
class YoutuVL(Untouched):
    usual_filter = Filter.BILINEAR
    token_limits = (1, MOST_TOKENS)
