"""The measures of an input, from numbers, from text or from a file."""

import os
import re
import warnings

from vlmconv.core.errors import UsageError, VlmconvError
from vlmconv.core.text import quoted

MAX_SIDE = 65_535
MAX_FRAMES = 10_000
MAX_SECONDS = 86_400

_SIZE = r"\s*([0-9]{1,9})\s*[xX\u00d7]\s*([0-9]{1,9})\s*"


def image_size(image: str | os.PathLike[str] | tuple[int, ...]) -> tuple[int, ...]:
    """Width and height, from a pair, from "WxH" or from an image file."""
    if isinstance(image, tuple | list):
        size = tuple(image)
    elif isinstance(image, str) and (match := re.fullmatch(_SIZE, image)):
        size = tuple(map(int, match.groups()))
    else:
        size = _stored_size(os.path.expanduser(image))
    if len(size) != 2 or not all(1 <= side <= MAX_SIDE for side in size):
        raise UsageError(f"an image needs a width and a height of 1 to {MAX_SIDE} pixels, not {quoted(image)}")
    return size


def video_size(video: str | tuple[int, ...]) -> tuple[int, ...]:
    """Width, height and frames, from a triple or from "WxH:FRAMES"."""
    if isinstance(video, tuple | list):
        numbers = tuple(video)
    else:
        match = re.fullmatch(_SIZE + r":\s*([0-9]{1,9})\s*", str(video))
        numbers = tuple(map(int, match.groups())) if match else ()
    if len(numbers) != 3 or not 1 <= numbers[2] <= MAX_FRAMES:
        raise UsageError(f"give a video as WxH:FRAMES with 1 to {MAX_FRAMES} frames, not {quoted(video)}")
    return (*image_size(numbers[:2]), numbers[2])


def audio_seconds(audio: str | os.PathLike[str] | float, rate: int) -> float:
    """A duration, from a number, or from a file as llama.cpp decodes it at this sample rate."""
    try:
        seconds = float(audio if isinstance(audio, int | float) else os.fspath(audio))
    except ValueError:
        seconds = _decoded_samples(os.path.expanduser(str(audio)), rate) / rate
    if not 0 < seconds <= MAX_SECONDS:
        raise UsageError(f"audio must last more than 0 and at most {MAX_SECONDS} seconds, not {quoted(audio)}")
    return seconds


def _decoded_samples(path: str, rate: int) -> int:
    """miniaudio is llama.cpp's decoder. A header would not do: in a file that was piped, it states no length."""
    import miniaudio

    try:
        with open(path, "rb") as file:
            return sum(map(len, miniaudio.stream_memory(file.read(), miniaudio.SampleFormat.FLOAT32, 1, rate, 16384)))
    except (OSError, miniaudio.MiniaudioError) as error:
        cause = error.strerror if isinstance(error, OSError) else "llama.cpp cannot decode it either"
        raise UsageError(
            f"{quoted(path)} is neither a number of seconds nor a WAV, MP3 or FLAC file ({cause})"
        ) from None


def _stored_size(path: str) -> tuple[int, int]:
    if not os.path.isfile(path):
        raise UsageError(f"{quoted(path)} is neither a size such as 640x480 nor an image file")
    from PIL import Image

    from vlmconv.preprocessing.pictures import load_decoder

    try:
        with warnings.catch_warnings(action="ignore"), open(path, "rb") as file:
            load_decoder(file, path)
            return Image.open(file).size  # llama.cpp ignores a photograph's orientation tag, and so does this.
    except VlmconvError:
        raise
    except Exception:
        raise UsageError(f"cannot tell the size of the image {quoted(path)}; give it as WxH") from None
