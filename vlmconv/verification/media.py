"""The inputs of an encoder: read from the user's files, or generated."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from vlmconv.errors import UsageError
from vlmconv.tensor import Floats

Pixels = NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class Image:
    modality: ClassVar[str] = "vision"
    pixels: Pixels  # height, width, RGB

    @property
    def size(self) -> tuple[int, int]:
        """Width and height."""
        return self.pixels.shape[1], self.pixels.shape[0]

    def __str__(self) -> str:
        return "{}x{} image".format(*self.size)

    @classmethod
    def generate(cls, width: int, height: int, seed: int = 0) -> Image:
        """Waves, discs and grain: no two patches are alike, and no flip or swap of channels goes unnoticed."""
        random = np.random.default_rng(seed)
        y, x = (axis[..., None].astype(np.float32) / max(width, height) for axis in np.ogrid[:height, :width])
        across, down, phase = random.uniform(2, 11, (3, 3)).astype(np.float32)
        canvas = 128 + 90 * np.sin(across * x + phase) * np.cos(down * y - phase)
        for left, top, radius in random.uniform((0, 0, 0.04), (x.max(), y.max(), 0.16), (10, 3)):
            canvas[((x - left) ** 2 + (y - top) ** 2)[..., 0] < radius**2] = random.uniform(20, 235, 3)
        canvas += random.integers(-20, 21, canvas.shape, np.int8)
        return cls(canvas.clip(0, 255).astype(np.uint8))

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Image:
        import PIL.Image
        import PIL.ImageOps

        try:
            with PIL.Image.open(path) as picture:
                return cls(np.asarray(PIL.ImageOps.exif_transpose(picture).convert("RGB")))
        except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
            raise UsageError(f"cannot read {os.fspath(path)} as an image: {error}") from error


@dataclass(frozen=True, eq=False)
class Audio:
    modality: ClassVar[str] = "audio"
    samples: Floats  # mono
    rate: int = 16000

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def __str__(self) -> str:
        return f"{self.seconds:g} s of sound"

    @classmethod
    def generate(cls, seconds: float, rate: int = 16000, seed: int = 0) -> Audio:
        """Gliding, pulsing tones over noise, so that every frame and every mel band holds something."""
        random = np.random.default_rng(seed)
        time = np.arange(round(seconds * rate)) / rate
        samples = random.normal(0, 0.02, len(time))
        for pitch in (140, 450, 1300, 3600):
            glide, pulse = random.uniform(0.7, 5, 2)
            phase = 2 * np.pi * pitch * (time + 0.3 * np.sin(glide * time) / glide)
            samples += 0.1 * (1 + np.sin(pulse * time)) * np.sin(phase)
        return cls(samples.astype(np.float32), rate)

    @classmethod
    def read(cls, path: str | os.PathLike[str], rate: int = 16000) -> Audio:
        import av

        try:
            # Given a name, FFmpeg would also follow URLs; given a stream, it reads only that.
            with open(path, "rb") as stream, av.open(stream, "r") as container:
                if not container.streams.audio:
                    raise ValueError("it has no audio stream")
                resampler = av.AudioResampler(format="fltp", rate=rate)
                frames = [out for frame in container.decode(audio=0) for out in resampler.resample(frame)]
                frames += resampler.resample(None)
            if sum(frame.samples for frame in frames) < 2:
                raise ValueError("it is empty")
        except (OSError, ValueError, av.FFmpegError) as error:
            raise UsageError(f"cannot read {os.fspath(path)} as a sound: {error}") from error
        return cls(np.concatenate([frame.to_ndarray().mean(axis=0) for frame in frames]), rate)


@dataclass(frozen=True, eq=False)
class Video:
    modality: ClassVar[str] = "video"
    frames: Pixels  # frame, height, width, RGB

    @property
    def size(self) -> tuple[int, int]:
        """Width and height."""
        return self.frames.shape[2], self.frames.shape[1]

    def __str__(self) -> str:
        return "{} frames of {}x{}".format(len(self.frames), *self.size)

    @classmethod
    def generate(cls, width: int, height: int, frames: int, seed: int = 0) -> Video:
        return cls(np.stack([Image.generate(width, height, seed + index).pixels for index in range(frames)]))


Media = Image | Audio | Video
