"""The inputs of an encoder: read from the user's files, or generated."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from vlmconv.core.errors import UsageError
from vlmconv.core.extras import require_extra
from vlmconv.core.tensor import Floats
from vlmconv.core.text import natural_key

Pixels = NDArray[np.uint8]

#: How many frames are taken from a stored video unless the caller says. Video-LLaVA was trained on this many.
FRAMES = 8
AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".aiff")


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
    def read(cls, path: str | os.PathLike[str], background: tuple[int, ...] | None = None) -> Image:
        """Upright. Without a `background` the alpha channel is dropped, as llama.cpp drops it."""
        from vlmconv.preprocessing.pictures import Stored, opened

        with opened(os.path.expanduser(path)) as picture:
            return cls(np.asarray(Stored.of(picture, background).reshaped()))

    @classmethod
    def of(cls, value: Any) -> Image:
        """From a path, a Pillow image or an array."""
        if isinstance(value, str | os.PathLike):
            return cls.read(value)
        expected = "an image must be a path, a Pillow image, or a uint8 array of shape (height, width, 3)"
        pixels = _array(value.convert("RGB") if hasattr(value, "convert") else value, expected)
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
            raise UsageError(f"{expected}, not {pixels.dtype} {pixels.shape}")
        return cls(np.ascontiguousarray(pixels))


@dataclass(frozen=True, eq=False)
class Sound:
    """An audio input: mono float32 samples and their rate."""

    modality: ClassVar[str] = "audio"
    samples: Floats  # mono
    rate: int = 16000

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def __str__(self) -> str:
        return f"{self.seconds:g} s of audio"

    @classmethod
    def generate(cls, seconds: float, rate: int = 16000, seed: int = 0) -> Sound:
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
    def read(cls, path: str | os.PathLike[str], rate: int = 16000) -> Sound:
        with _opened(os.path.expanduser(path), "audio") as decoded:
            import av

            resampler = av.AudioResampler(format="fltp", rate=rate)
            frames = [out for frame in decoded for out in resampler.resample(frame)] + resampler.resample(None)
            if sum(frame.samples for frame in frames) < 2:
                raise ValueError("it is empty")
        return cls(np.concatenate([frame.to_ndarray().mean(axis=0) for frame in frames]), rate)

    @classmethod
    def of(cls, value: Any, rate: int) -> Sound:
        """From a path, or from samples that already have this rate."""
        if isinstance(value, str | os.PathLike):
            return cls.read(value, rate)
        expected = f"audio must be a path, or one channel of finite float samples at {rate} Hz"
        samples = _array(value, expected)
        if samples.dtype.kind != "f" or samples.ndim != 1 or len(samples) < 2 or not np.isfinite(samples).all():
            raise UsageError(f"{expected}, not {samples.dtype} {samples.shape}")
        return cls(samples.astype(np.float32), rate)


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

    @classmethod
    def read(cls, path: str | os.PathLike[str], frames: int = FRAMES) -> Video:
        """Evenly spaced frames of a video file, or of a folder of images in the natural order of their names."""
        path = os.path.expanduser(path)
        if os.path.isdir(path):
            return cls.of(_frame_files(Path(path)), frames)
        # Few containers state their number of frames reliably, and keeping all of them could take gigabytes.
        with _opened(path, "video") as decoded:
            chosen = set(_spaced(sum(1 for _ in decoded), frames))
            if not chosen:
                raise ValueError("it has no frames")
        with _opened(path, "video") as decoded:
            return cls.of([_upright(frame) for index, frame in enumerate(decoded) if index in chosen])

    @classmethod
    def of(cls, value: Any, frames: int | None = None) -> Video:
        """From a path, or from a series of images, of which all are taken unless `frames` says otherwise."""
        if isinstance(value, str | os.PathLike):
            return cls.read(value, frames or FRAMES)
        if not (isinstance(value, Sequence) or getattr(value, "ndim", 0) == 4) or not len(value):
            raise UsageError(
                "a video must be a path, a list of images, or a uint8 array of shape (frames, height, width, 3)"
            )
        images = [Image.of(value[index]) for index in _spaced(len(value), frames or len(value))]
        if other := next((image for image in images if image.size != images[0].size), None):
            raise UsageError(f"the frames of a video must have one size, but there is a {images[0]} and a {other}")
        return cls(np.stack([image.pixels for image in images]))


Media = Image | Sound | Video


def _array(value: Any, expected: str) -> NDArray[Any]:
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{expected}: {error}") from error


@contextmanager
def _opened(path: str | os.PathLike[str], kind: str) -> Iterator[Iterator[Any]]:
    """The decoded frames of a file's first stream of this kind. A ValueError in the block becomes a read error."""
    require_extra("torch", f"reading {kind}", "av")
    import av

    # Given a name, FFmpeg would follow URLs; and a playlist opens other files unless every protocol is disabled.
    try:
        with open(path, "rb") as stream, av.open(stream, "r", options={"protocol_whitelist": ""}) as container:
            if not getattr(container.streams, kind):
                raise ValueError(f"it has no {kind} stream")
            yield container.decode(**{kind: 0})
    except (OSError, ValueError, av.FFmpegError) as error:
        raise UsageError(f"cannot read {os.fspath(path)} as {kind}: {error}") from error


def _spaced(total: int, wanted: int) -> list[int]:
    """The first of each of `wanted` equal stretches; all, if there are fewer."""
    count = min(total, wanted)
    return [index * total // count for index in range(count)]


def _upright(frame: Any) -> Pixels:
    """Phones store frames in the sensor's orientation, with the rotation as metadata."""
    return np.asarray(np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)), np.uint8)


def media_in(folder: Path, modality: str, recursive: bool = True) -> tuple[list[Path], list[Path]]:
    """A folder's images or audio files in the natural order of their names, and its other visible files."""
    from vlmconv.preprocessing.pictures import images_in

    try:
        images, others = images_in(folder, recursive)
    except OSError as error:
        raise UsageError(f"cannot read {folder}: {error.strerror}") from error
    if modality != "audio":
        return images, others
    files = sorted([*images, *others], key=lambda path: natural_key(str(path)))
    audio = [path for path in files if path.suffix.lower() in AUDIO_SUFFIXES]
    return audio, [path for path in files if path.suffix.lower() not in AUDIO_SUFFIXES]


def _frame_files(folder: Path) -> list[Path]:
    if not (files := media_in(folder, "vision", recursive=False)[0]):
        raise UsageError(f"{folder} holds no frames; they must be images, such as PNG or JPEG files")
    return files
