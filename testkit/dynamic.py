"""What the tests of dynamic-size families share."""

import numpy as np

import vlmconv
from testkit.harness import video
from vlmconv.runtime.libmtmd import Mtmd

PIXELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.21, 0.26, 0.31], "resample": 3}


def with_tower(tiny, **changes):
    return tiny.but({f"vision_config.{key}": value for key, value in changes.items()})


def named(tiny, architecture, model_type):
    return tiny.but({"architectures": [architecture], "model_type": model_type})


def assert_video_counts(file, trained, presized=False):
    """`trained(width, height, frames)` counts as in training. If `presized`, libmtmd gets frames already sized."""
    random = np.random.default_rng(0)
    with Mtmd(file) as runtime:
        for width, height, frames in random.integers((15, 15, 2), (300, 300, 8), (8, 3)).tolist():
            (cost,) = vlmconv.tokens(file, video=(width, height, frames)).inputs
            clip = video(*cost.resized if presized else (width, height), frames)
            assert cost.tokens == runtime.count(clip)
            assert cost.training_tokens == trained(width, height, frames)


def whole_video_count(step, least, most):
    """transformers' video processors need torchvision, but this Pillow processor has the same rule."""
    from transformers.models.glm4v.image_processing_pil_glm4v import smart_resize

    def count(width, height, frames):
        height, width = smart_resize(frames, height, width, 2, step, least, most)
        return -(-frames // 2) * height * width // step**2

    return count
