"""llama.cpp resizes and tiles LFM2-VL's images as the processor does, once it has the processor's limits."""

from functools import cached_property

from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Untouched
from vlmconv.preprocessing.steps import Filter

_KEY = "image_resize_algo"


@geometry("lfm2")
class Lfm2(Untouched):
    assumes = {}  # Published checkpoints say `do_resize: false`, and are resized all the same.

    @cached_property
    def filter(self) -> Filter:
        return Filter[self.trained.text(_KEY, "bilinear").upper()]

    @property
    def runtime_filter(self) -> Filter:
        return Filter[self.runtime.text(_KEY, "bilinear").upper()]
