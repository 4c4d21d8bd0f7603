"""MobileNetV5: four stages of convolutions and attention, a fusion of the last two at 16x16, and one matrix.

llama.cpp: `mtmd_graph_mobilenetv5` in models/mobilenetv5.cpp.
"""

from collections.abc import Iterator

from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Dimension, Graph, Layout, Slot, graph

ROWS = 256
#: The blocks of each stage. The runtime finds them by their tensors, and so would miss none that is absent.
DEPTHS = (3, 5, 37, 39)
#: For each later stage, the blocks that start with a depthwise convolution, and the first that attends.
_LAYOUTS = {1: (5, None), 2: (8, 9), 3: (1, 1)}


def _kernel(name: str, outputs: Dimension, inputs: Dimension, side: int | None = 1) -> Slot:
    return Slot(f"{name}.weight", (outputs, inputs, side, side), Role.CONVOLUTION)


def _normed(name: str, outputs: Dimension, inputs: Dimension, side: int | None = 1) -> Iterator[Slot]:
    yield _kernel(f"{name}.conv", outputs, inputs, side)
    yield Slot(f"{name}.bn.weight", (outputs,))


def _edge(block: str, width: str, inputs: str) -> Iterator[Slot]:
    inner = f"inner width of {block}"
    yield from (_kernel(f"{block}.conv_exp", inner, inputs, 3), Slot(f"{block}.bn1.weight", (inner,)))
    yield from (_kernel(f"{block}.conv_pwl", width, inner), Slot(f"{block}.bn2.weight", (width,)))


def _inverted(block: str, width: Dimension, inputs: Dimension) -> Iterator[Slot]:
    yield from _normed(f"{block}.pw_exp", f"inner width of {block}", inputs)
    yield from _normed(f"{block}.pw_proj", width, f"inner width of {block}")


def _attention(block: str, width: str, shrinks: bool) -> Iterator[Slot]:
    yield Slot(f"{block}.norm.weight", (width,))
    yield _kernel(f"{block}.attn.query.proj", f"queries of {block}", width)
    yield _kernel(f"{block}.attn.output.proj", width, f"queries of {block}")
    for part in (f"{block}.attn.key", f"{block}.attn.value"):
        yield _kernel(f"{part}.proj", f"head of {block}", width)
        if shrinks:
            yield from (_kernel(f"{part}.down_conv", width, 1, 3), Slot(f"{part}.norm.weight", (width,)))


@graph("gemma3nv")
class Gemma3n(Graph):
    title = "Gemma 3n"
    markers = ("<start_of_image>", "<end_of_image>")
    placeholders = ("<image_soft_token>",)

    def slots(self) -> Iterator[Slot]:
        inputs = "width of the stem"
        yield from _normed("v.conv_stem", inputs, 3, 3)
        yield Slot("v.conv_stem.conv.bias", (inputs, 1, 1))
        for stage, depth in enumerate(DEPTHS):
            for index in range(depth):
                yield from self._block(stage, index, f"width of stage {stage}", inputs)
                inputs = f"width of stage {stage}"
        fused = sum(self.shape(f"v.blk.{stage}.0.pw_proj.conv.weight", 4)[0] for stage in (2, 3))
        yield from _inverted("v.msfa.ffn", self.width, fused)
        yield from (Slot(f"{name}.weight", (self.width,)) for name in ("v.msfa.norm", "mm.soft_emb_norm"))
        yield from parts.linear("mm.input_projection", OUT, self.width, bias=False)

    @staticmethod
    def _block(stage: int, index: int, width: str, inputs: str) -> Iterator[Slot]:
        block = f"v.blk.{stage}.{index}"
        if not stage:
            yield from _edge(block, width, inputs)
            return
        yield Slot(f"{block}.layer_scale.gamma", (width, 1, 1))
        depthwise, attends = _LAYOUTS[stage]
        if attends and index >= attends and index % 2:
            yield from _attention(block, width, shrinks=stage == 2)
            return
        yield from _inverted(block, width, inputs)
        if index < depthwise:
            yield from _normed(f"{block}.dw_start", inputs, 1, None)
        if not index:
            yield from _normed(f"{block}.dw_mid", f"inner width of {block}", 1, 5)

    def faults(self) -> Iterator[str]:
        if self.image_size != ROWS * self.patch_size:
            yield f"llama.cpp counts image_size / patch_size tokens, so image_size must be {ROWS} times patch_size"
        if (outputs := self.shape("mm.input_projection.weight", 2)[0]) != self.width:
            yield f"llama.cpp takes the tower's width, {self.width}, for the embedding width, which is {outputs}"

    def image(self, width: int, height: int) -> Layout:
        return Layout((self.markers[0], ROWS, self.markers[1]), (self.image_size, self.image_size))

    def trained_image(self, width: int, height: int) -> int:
        return ROWS
