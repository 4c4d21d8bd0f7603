"""`vlmconv.encode` and `vlmconv.load_encoder`: embeddings from an mmproj file alone."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from vlmconv.core.errors import RunError, UsageError
from vlmconv.core.tensor import Floats
from vlmconv.core.text import shell_line
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.pipeline.options import Location
from vlmconv.pipeline.outputs import guard_inputs
from vlmconv.runtime.media import Image, Media, Sound, Video
from vlmconv.runtime.runner import open_runner
from vlmconv.writing.atomic import Output

if TYPE_CHECKING:
    import PIL.Image
    import torch

ImageInput: TypeAlias = "Location | PIL.Image.Image | ArrayLike"
VideoInput: TypeAlias = "Location | Sequence[ImageInput] | ArrayLike"
AudioInput: TypeAlias = "Location | ArrayLike"
Device: TypeAlias = "str | torch.device"


@dataclass(frozen=True, eq=False)
class EncodeResult:
    file: Path
    #: What computed the embeddings: libmtmd or PyTorch.
    runtime: str
    input: str
    tokens: int
    width: int
    #: The input's place in a prompt, in order: marker text, and the length of each run of embeddings.
    layout: tuple[str | int, ...]
    #: The embeddings: float32, of shape (tokens, width).
    rows: Floats = field(repr=False)
    #: Where the embeddings were saved.
    output: Path | None = None


class Encoder:
    """A loaded file, from `load_encoder`. Threads may share it, and take turns. Close it, or use it in a `with`."""

    def __init__(
        self,
        file: Location,
        *,
        device: "Device | None" = None,
        threads: int | None = None,
        llama_cpp: Location | None = None,
    ) -> None:
        _check_count("threads", threads)
        header = read_mmproj(file)
        # Without flash attention, libmtmd would need gigabytes for a large image that is taken whole.
        self._runner = open_runner(header, threads=threads, flash_attention=True, device=device, llama_cpp=llama_cpp)
        self.file = header.path
        self.runtime = self._runner.name
        #: The encoders in the file: "vision", "audio" or "video".
        self.modalities = self._runner.modalities
        #: The rate that an array of samples must have; None without an audio encoder.
        self.sample_rate = self._runner.sample_rate if "audio" in self.modalities else None

    def encode(
        self,
        *,
        image: "ImageInput | None" = None,
        video: "VideoInput | None" = None,
        audio: "AudioInput | None" = None,
        frames: int | None = None,
    ) -> EncodeResult:
        """The embeddings of one input.

        An image is a path, a Pillow image or a uint8 array (height, width, RGB). Audio is a path or mono float
        samples at `sample_rate`. A video is a file, a folder of frames, or a series of images; `frames` of them are
        taken at even distances, by default 8 from a path and all from a series.
        """
        _check_inputs(image, video, audio, frames)
        media: Media
        if audio is None:
            media = Image.of(image) if video is None else Video.of(video, frames)
        elif self.sample_rate:
            media = Sound.of(audio, self.sample_rate)
        else:
            raise UsageError(f"{self.file} has no audio encoder")
        encoding = self._runner.encode(media)
        if not np.isfinite(encoding.rows).all():
            verify = shell_line(["vlmconv", "verify", self.file, "--source", "CHECKPOINT"])
            raise RunError(f"{self.file} gives embeddings that are not finite. To find the layer, run `{verify}`")
        tokens, width = encoding.rows.shape
        return EncodeResult(self.file, self.runtime, str(media), tokens, width, encoding.layout, encoding.rows)

    def close(self) -> None:
        """Free the weights."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load_encoder(
    file: Location, *, device: "Device | None" = None, threads: int | None = None, llama_cpp: Location | None = None
) -> Encoder:
    """Load an mmproj once, for many inputs.

    If llama.cpp has a graph for it, it runs in libmtmd, with `threads`: that of llama-cpp-python, or of the build in
    the folder `llama_cpp`. Otherwise it runs in PyTorch. `device` is a name that the program knows, such as "Vulkan0"
    or "cuda"; the default is the CPU.
    """
    return Encoder(file, device=device, threads=threads, llama_cpp=llama_cpp)


def encode(
    file: Location,
    *,
    image: "ImageInput | None" = None,
    video: "VideoInput | None" = None,
    audio: "AudioInput | None" = None,
    frames: int | None = None,
    output: Location | None = None,
    force: bool = False,
    device: "Device | None" = None,
    threads: int | None = None,
    llama_cpp: Location | None = None,
) -> EncodeResult:
    """Load `file` and encode one input, as `Encoder.encode` does. `output` names a .npy file for the embeddings."""
    _check_inputs(image, video, audio, frames)
    saved = None if output is None else Output(Path(os.path.expanduser(output)), force)
    if saved:
        given = (each for each in (file, image, video, audio) if isinstance(each, str | os.PathLike))
        guard_inputs([saved.path], [Path(os.path.expanduser(each)) for each in given])
        saved.check()
    with load_encoder(file, device=device, threads=threads, llama_cpp=llama_cpp) as encoder:
        result = encoder.encode(image=image, video=video, audio=audio, frames=frames)
    if saved:
        with saved.writing() as temporary, open(temporary, "wb") as stream:
            np.save(stream, result.rows)
    return replace(result, output=saved.path if saved else None)


def _check_inputs(image: object, video: object, audio: object, frames: int | None) -> None:
    if sum(value is not None for value in (image, video, audio)) != 1:
        raise UsageError("name exactly one input: --image, --video or --audio")
    if frames is not None and video is None:
        raise UsageError("--frames applies only to --video")
    _check_count("frames", frames)


def _check_count(name: str, count: object) -> None:
    if count is not None and not (isinstance(count, int) and count > 0):
        raise UsageError(f"--{name} must be a whole number of at least 1")
