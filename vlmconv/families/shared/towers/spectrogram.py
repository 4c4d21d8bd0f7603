"""NeMo's spectrogram, for the graphs that read its filters and its window from the file."""

import math

import numpy as np

from vlmconv.core.config import Config
from vlmconv.core.tensor import Tensor, constant
from vlmconv.projectors.graphs.nemotron import FOURIER_BINS
from vlmconv.projectors.graphs.whisper import HOP, WINDOW

_EXTRACTOR = {"sampling_rate": 16_000, "hop_length": HOP, "n_fft": 512, "win_length": WINDOW, "preemphasis": 0.97}


def require_extractor(processor: Config) -> None:
    processor.require_each(_EXTRACTOR)


def spectrogram_tables(mel_bins: int) -> dict[str, Tensor]:
    return {"a.mel_filters": _mel_filters(mel_bins), "a.window": constant(np.hanning(WINDOW), "Hann window")}


def _mel_filters(count: int) -> Tensor:
    """Triangles of equal area up to 8 kHz, on Slaney's scale: linear to 15 mels at 1 kHz, and logarithmic above."""
    step = math.log(6.4) / 27
    mels = np.linspace(0, 15 + math.log(8) / step, count + 2)
    corners = np.array([mel * 200 / 3 if mel < 15 else 1000 * math.exp((mel - 15) * step) for mel in mels])[:, None]
    low, peak, high, hertz = corners[:-2], corners[1:-1], corners[2:], np.linspace(0, 8000, FOURIER_BINS)
    heights = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0)
    return constant(heights * 2 / (high - low), "mel filters")
