"""HunYuan-VL's processor stretches an image to whole cells, within limits of area."""

import math
from collections.abc import Iterator

from vlmconv.core.declaration import Difference
from vlmconv.families.hunyuanvl import POSITION_SAMPLING, TABLE_STRETCH
from vlmconv.preprocessing.geometry import geometry
from vlmconv.preprocessing.pieces import Resized
from vlmconv.projectors.graphs.geometry import Size


@geometry("hunyuanvl")
class HunyuanVL(Resized):
    def remains(self, size: Size) -> Iterator[Difference]:
        yield TABLE_STRETCH
        table_side = math.isqrt(self.runtime.shape("v.position_embd.weight", 2)[0])
        if table_side * self.runtime.patch_size in self.trained_size(size):
            yield POSITION_SAMPLING
