"""The measures of an input, from numbers, from text or from the header of a file."""

import os
import re
import warnings
import wave

from vlmconv.errors import UsageError
from vlmconv.text import quoted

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


def sound_seconds(sound: str | os.PathLike[str] | float) -> float:
    """A duration, from a number or from a PCM WAV file."""
    try:
        seconds = float(sound if isinstance(sound, int | float) else os.fspath(sound))
    except ValueError:
        try:
            with wave.open(os.path.expanduser(str(sound))) as file:
                seconds = file.getnframes() / file.getframerate()
        except (OSError, EOFError, wave.Error, ZeroDivisionError) as error:
            raise UsageError(f"{quoted(sound)} is neither a number of seconds nor a PCM WAV file ({error})") from None
    if not 0 < seconds <= MAX_SECONDS:
        raise UsageError(f"a sound must last more than 0 and at most {MAX_SECONDS} seconds, not {quoted(sound)}")
    return seconds


def _stored_size(path: str) -> tuple[int, int]:
    if not os.path.isfile(path):
        raise UsageError(f"{quoted(path)} is neither a size such as 640x480 nor an image file")
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as picture:
            return picture.size  # llama.cpp ignores a photograph's orientation tag, and so does this.
    except (OSError, ValueError, Image.DecompressionBombError):
        raise UsageError(f"cannot tell the size of the image {quoted(path)}; give it as WxH") from None
