"""The video paths of Video-LLaVA and LLaVA-NeXT-Video."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
from torch import nn

from vlmconv.core.registry import register
from vlmconv.families.llava import LLAVA_NEXT_VIDEO, VIDEO_LLAVA
from vlmconv.runtime.media import Video
from vlmconv.verification.references.base import Inputs, Reference, Trial, plain_settings

_FRAME_SETTINGS = (
    "do_resize", "size", "resample", "do_center_crop", "crop_size",
    "do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std",
)  # fmt: skip


class Frames(Reference):
    """transformers' video processors need torchvision. CLIP's image processor has their steps and defaults."""

    modality = "video"
    processor_class = "CLIPImageProcessorPil"

    def processor_settings(self) -> dict[str, Any]:
        settings = plain_settings(self.checkpoint.processor("video").data)
        return {key: settings[key] for key in _FRAME_SETTINGS if settings.get(key) is not None}

    def default_input(self) -> Video:
        side = self.config.vision_config.image_size
        return Video.generate(side, side, frames=2)

    def preprocess(self, media: Video) -> Inputs:
        frames = self.processor(images=[PIL.Image.fromarray(frame) for frame in media.frames], return_tensors="pt")
        return {"pixel_values_videos": frames["pixel_values"][None]}

    def forward(self, inputs: Inputs) -> Any:
        return self.model.get_video_features(**inputs, output_hidden_states=True)

    def blocks(self) -> Sequence[nn.Module]:
        layers = list(super().blocks())
        return layers[: max(np.ravel(self.config.vision_feature_layer) % (len(layers) + 1))]

    def boxes(self, trial: Trial) -> None:
        return None


@register(VIDEO_LLAVA)
class VideoLlavaVideo(Frames):
    model_class = "VideoLlavaModel"
    parts = ("video_tower", "multi_modal_projector")


@register(LLAVA_NEXT_VIDEO)
class LlavaNextVideoVideo(Frames):
    model_class = "LlavaNextVideoModel"
    parts = ("vision_tower", "vision_resampler", "multi_modal_projector")
