"""Separate windows for llama.cpp's Whisper graph, which convolves and attends over a whole chunk.

Biases that have a row for each position do the masking. Each window is named by a set of added channels, and no set
holds another. A key is on in its window's channels, and a query is negative in all others. So their product is exactly
zero within a window, and far below zero across windows.
"""

from collections.abc import Iterator
from functools import partial
from itertools import combinations, count, islice
from math import comb

import numpy as np

from vlmconv.conversion.hparams import Audio
from vlmconv.conversion.rewrites.heads import WiderHeads, channel_sum
from vlmconv.conversion.workarounds import Workaround
from vlmconv.core.tensor import Floats, Tensor, compute, concat, constant
from vlmconv.mmproj.metadata import Value
from vlmconv.projectors.graphs.whisper import POSITIONS, TABLE, WINDOWS_IN_BIASES

WINDOWS = Workaround(
    WINDOWS_IN_BIASES,
    "put the audio encoder's window masks into its biases, because llama.cpp attends over 30 s at once",
    needs_a_new_build=True,
)

#: Its square fits in F16.
_MASK = 2.0**7
#: GELU gives exactly zero after a bias of this.
_OFF = -(2.0**14)


def mask_windows(tensors: dict[str, Tensor], metadata: dict[str, Value], hparams: Audio, window: int) -> None:
    """Make the encoder treat each `window` positions as an input of their own. It must divide those of a chunk."""
    tensors[TABLE] = compute(
        lambda table: np.tile(table[:window], (POSITIONS // window, 1)),
        (POSITIONS, hparams.width),
        f"{tensors[TABLE].origin}, restarted in each window",
        tensors[TABLE],
    )
    _separate_convolutions(tensors, 2 * window)
    _separate_attention(tensors, metadata, hparams, window)


def _separate_convolutions(tensors: dict[str, Tensor], frames: int) -> None:
    """The first convolution gets a copy for a window's first frame and one for its last, without the outer tap.

    The bias turns off all copies but one. Of the second convolution's taps, only the first reaches into another window,
    where it meets a last frame.
    """
    first, bias, second = (tensors[f"a.conv1d.{name}"] for name in ("1.weight", "1.bias", "2.weight"))
    whole, no_left, no_right = np.array([[1, 1, 1], [0, 1, 1], [1, 1, 0]], np.float32)
    copy_in_use = np.array([1, *[0] * (frames - 2), 2])
    width = first.shape[0]
    tensors["a.conv1d.1.weight"] = concat(
        [first.map_rows(partial(np.multiply, taps), "masked") for taps in (whole, no_left, no_right)], first.origin
    )
    tensors["a.conv1d.1.bias"] = compute(
        lambda values: np.vstack([np.where(copy_in_use == copy, values, _OFF) for copy in range(3)]),
        (3 * width, frames),
        f"{bias.origin} by frame",
        bias,
    )
    tensors["a.conv1d.2.weight"] = compute(
        lambda kernel: np.hstack([kernel, kernel, kernel * no_left]), (width, 3 * width, 3), second.origin, second
    )


def _separate_attention(tensors: dict[str, Tensor], metadata: dict[str, Value], hparams: Audio, window: int) -> None:
    """A head has its own channels, then those that take over Q's bias, and last those of the mask.

    Q's bias moves into K's weights so that all heads and blocks have the same, small table.
    """
    codes = np.repeat(_codes(POSITIONS // window), window, axis=0)
    head = hparams.width // hparams.heads
    heads = WiderHeads(hparams.heads, head, head + 1 + codes.shape[1])
    # Several partial sums are rounded to F16 less coarsely than one large one.
    groups = np.array_split(np.arange(head), min(heads.new - head - codes.shape[1], head))
    query, key = np.zeros((2, POSITIONS, heads.new))
    query[:, head : head + len(groups)] = heads.score_factor
    query[:, -codes.shape[1] :], key[:, -codes.shape[1] :] = _MASK * (codes - 1), _MASK * codes
    query_bias, key_bias = constant(query, "the window mask of Q"), constant(key, "the window mask of K")

    def with_products(channels: Floats, bias: Floats) -> Iterator[Floats]:
        yield channels
        yield from (channel_sum(channels[group] * bias[group]) for group in groups)

    for block in (f"a.blk.{index}" for index in range(hparams.blocks)):
        q, k, bias = (tensors[f"{block}.attn_{name}"] for name in ("q.weight", "k.weight", "q.bias"))
        tensors[f"{block}.attn_q.weight"] = heads.outputs(q.scale(heads.score_factor))
        tensors[f"{block}.attn_k.weight"] = heads.outputs(k, with_products, bias)
        tensors[f"{block}.attn_q.bias"] = query_bias
        tensors[f"{block}.attn_k.bias"] = key_bias
    heads.complete(tensors, metadata, hparams.blocks)


def _codes(windows: int) -> Floats:
    """A row of zeros and ones for each window: the shortest in which all have equally many ones, and none is alike."""
    length = next(length for length in count(2) if comb(length, length // 2) >= windows)
    chosen = islice(combinations(range(length), length // 2), windows)
    return np.array([[channel in ones for channel in range(length)] for ones in chosen], np.float32)
