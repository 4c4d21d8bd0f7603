"""llama.cpp cuts Cohere's tiles as the processor does."""

from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Untouched


@geometry("cohere2v")
class Cohere2Vision(Untouched):
    pass
