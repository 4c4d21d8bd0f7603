"""The video paths of Video-LLaVA and LLaVA-NeXT-Video."""

import torch
from torch import Tensor, nn

from vlmconv.core.registry import register
from vlmconv.families.llava import LLAVA_NEXT_VIDEO, VIDEO_LLAVA
from vlmconv.projectors.graphs.llava_video import POOL_MODE, PROJECTOR_ACTIVATION, LlavaNextVideo, VideoLlava
from vlmconv.runtime.media import Pixels, Video
from vlmconv.runtime.pytorch.network import Network
from vlmconv.runtime.pytorch.parts import PlainTower, normalized, resized


@register(VIDEO_LLAVA, LLAVA_NEXT_VIDEO)
class VideoNetwork(Network[VideoLlava]):
    projectors = ("video_llava", "llava_next_video")
    modality = "video"

    def build(self) -> None:
        from transformers.activations import ACT2FN

        graph = self.graph
        self.tower = PlainTower(self, self.tensor("v.position_embd.weight", 2))
        self.pool = self._pool(graph) if isinstance(graph, LlavaNextVideo) else None
        activation = ACT2FN[graph.choice(PROJECTOR_ACTIVATION)]
        self.project = nn.Sequential(self.linear("mm.0"), activation, self.linear("mm.2"))

    def _pool(self, graph: LlavaNextVideo) -> nn.Module:
        size, mode = graph.pool_size, graph.choice(POOL_MODE)
        if mode == "conv":
            return self.fill(nn.Conv2d(1, 1, size, size, device="meta"), "mm.pool")
        return nn.MaxPool2d(size) if mode == "max" else nn.AvgPool2d(size)

    def embed(self, media: Video) -> Tensor:
        """Frames do not see one another, so taking one at a time keeps memory flat."""
        return torch.cat([self._frame(pixels) for pixels in media.frames])

    def _frame(self, pixels: Pixels) -> Tensor:
        graph = self.graph
        states = list(self.tower.states(self.enter(normalized(self._square(pixels), graph)[None])))
        features = torch.cat([states[layer][0] for layer in graph.feature_layers], dim=-1)
        if self.pool is not None:
            grid = features[graph.class_rows :].T.reshape(-1, graph.side, graph.side)
            features = self.pool(grid).flatten(1).T
        embeddings: Tensor = self.project(features)
        return embeddings

    def _square(self, pixels: Pixels) -> Pixels:
        side, shorter = self.graph.image_size, self.graph.shorter_side
        old = pixels.shape[:2]
        height, width = (shorter * length // min(old) if shorter else side for length in old)
        top, left = (height - side) // 2, (width - side) // 2
        return resized(pixels, (width, height), self.graph.resample)[top : top + side, left : left + side]
