"""Media files that lose nothing, so that a test can compare with the arrays."""

import wave

import av
import numpy as np
import PIL.Image


def write_image(path, pixels):
    PIL.Image.fromarray(pixels).save(path)
    return path


def write_video(path, frames, rotation=0):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("png", rate=5)
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], "rgb24"
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return path


def write_sound(path, samples, rate=16000):
    """Returns the samples as 16 bits hold them."""
    stored = np.round(samples * 32767).astype("<i2")
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(stored.tobytes())
    return stored / np.float32(32768)
