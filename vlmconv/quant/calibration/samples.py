"""Turns a folder of media into an endless series of calibration samples, each one pass through the encoder."""

from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vlmconv.runtime.media import Image, Media, Sound, Video
from vlmconv.runtime.runner import Runtime

#: In encoders that take an image whole, time grows with the square of its area.
_LONGEST_SIDE = 1280
_LONGEST_AUDIO = 60  # seconds


class Sample(NamedTuple):
    """One of the chunks (tiles, or stretches of audio) into which the runtime cuts an input."""

    media: Media
    chunk: int


def samples(files: Sequence[Path], modality: str, runtime: Runtime) -> Iterator[Sample]:
    """Goes round the files: first as they are, then cut at random, as a few inputs must stand for many."""
    random = np.random.default_rng(0)
    shuffled = [files[index] for index in random.permutation(len(files))]
    for turn in count():
        for path in shuffled:
            media: Media = _image(path, random, turn) if modality == "vision" else _audio(path, random, turn, runtime)
            if isinstance(media, Image) and "video" in runtime.modalities:
                media = Video(media.pixels[None])
            chunks = sum(isinstance(part, int) for part in runtime.layout(media))
            # Most tiling encoders end with an overview of the whole image.
            yield Sample(media, chunks - 1 if turn == 0 and modality == "vision" else int(random.integers(chunks)))


def _image(path: Path, random: np.random.Generator, turn: int) -> Image:
    import PIL.Image

    picture = PIL.Image.fromarray(Image.read(path).pixels)
    if turn > 1:
        width, height = (max(round(side * random.uniform(0.6, 1)), 1) for side in picture.size)
        left, top = int(random.integers(picture.width - width + 1)), int(random.integers(picture.height - height + 1))
        picture = picture.crop((left, top, left + width, top + height))
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), PIL.Image.Resampling.LANCZOS)
    return Image(np.asarray(picture))


def _audio(path: Path, random: np.random.Generator, turn: int, runtime: Runtime) -> Sound:
    audio = Sound.read(path, runtime.sample_rate)
    total = len(audio.samples)
    length = min(total if turn == 0 else round(total * random.uniform(0.6, 1)), _LONGEST_AUDIO * audio.rate)
    start = int(random.integers(total - length + 1))
    return Sound(audio.samples[start : start + length], audio.rate)
