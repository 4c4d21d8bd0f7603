"""llama.cpp gives Sarashina's images the processor's size. Pillow has no filter that is nearer to the processor's."""

from collections.abc import Iterator

from vlmconv.core.declaration import Difference
from vlmconv.families.sarashina import FINAL_NORM, RESIZE_FILTER, SARASHINA2
from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Untouched
from vlmconv.projectors.graphs.geometry import Size


@geometry("qwen2vl_merger", family=SARASHINA2.name)
class Sarashina2(Untouched):
    def remains(self, size: Size) -> Iterator[Difference]:
        yield FINAL_NORM
        if self.trained_size(size) != size:
            yield RESIZE_FILTER
