"""The video paths of Video-LLaVA and LLaVA-NeXT-Video: a tower for each frame, optional pooling, and an MLP.

llama.cpp has no graph for this; it runs in PyTorch.
"""

from collections.abc import Iterator

from vlmconv.core.errors import UsageError
from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs import parts
from vlmconv.projectors.graphs.base import OUT, Layout, Slot, graph
from vlmconv.projectors.graphs.pytorch import ACTIVATION, ACTIVATIONS, RESAMPLE, TorchGraph

PROJECTOR_ACTIVATION = "projector.activation"
#: The length that a frame's shorter side gets before its centre is cut out; 0 if frames are stretched.
SHORTER_SIDE = "shortest_edge"
POOL_MODE = "projector.pool_mode"
POOL_SIZE = "projector.pool_size"
POOL_MODES = ("average", "max", "conv")


@graph("video_llava")
class VideoLlava(TorchGraph):
    """Every output token of the tower is projected, the class token too."""

    title = "Video-LLaVA"
    takes_video = True
    choices = dict.fromkeys((ACTIVATION, PROJECTOR_ACTIVATION), ACTIVATIONS)
    required_keys = {
        **dict.fromkeys(choices, "STRING"),
        **dict.fromkeys((RESAMPLE, SHORTER_SIDE), "UINT32"),
        "feature_layer": "INT32[]",
    }

    @property
    def class_rows(self) -> int:
        return int("v.class_embd" in self.tensors)

    @property
    def tokens_per_frame(self) -> int:
        return self.side**2 + self.class_rows

    @property
    def shorter_side(self) -> int:
        return self.integer(SHORTER_SIDE, minimum=0, maximum=8192)

    def slots(self) -> Iterator[Slot]:
        yield from parts.patch_embedding(self, bias=None)
        yield Slot("v.class_embd", (self.width,), required=False)
        yield Slot("v.position_embd.weight", (self.side**2 + self.class_rows, self.width))
        yield from parts.norm("v.pre_ln", self.width, required=False)
        yield from parts.blocks(self)
        yield from parts.linear("mm.0", OUT, len(self.feature_layers) * self.width, bias=None)
        yield from parts.linear("mm.2", OUT, OUT, bias=None)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if 0 < self.shorter_side < self.image_size:
            yield f"frames with a shorter side of {self.shorter_side} do not fill the image_size, {self.image_size}"

    def image(self, width: int, height: int) -> Layout:
        raise UsageError("this file holds a video encoder; for images, convert the model without --only video")

    def video(self, width: int, height: int, frames: int) -> Layout:
        return Layout((self.tokens_per_frame,) * frames, (self.image_size,) * 2)


@graph("llava_next_video")
class LlavaNextVideo(VideoLlava):
    """The patches are pooled before they are projected."""

    title = "LLaVA-NeXT-Video"
    choices = {**VideoLlava.choices, POOL_MODE: POOL_MODES}
    required_keys = {**VideoLlava.required_keys, POOL_MODE: "STRING", POOL_SIZE: "UINT32"}

    @property
    def pool_size(self) -> int:
        return self.integer(POOL_SIZE, maximum=self.side)

    @property
    def tokens_per_frame(self) -> int:
        return (self.side // self.pool_size) ** 2

    def slots(self) -> Iterator[Slot]:
        yield from super().slots()
        kernel = (self.width, len(self.feature_layers) * self.width, self.pool_size, self.pool_size)
        if self.choice(POOL_MODE) == "conv":
            yield Slot("mm.pool.weight", kernel, Role.CONVOLUTION)
            yield Slot("mm.pool.bias", (self.width,))
