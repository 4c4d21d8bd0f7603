"""RoPE for llama.cpp's Whisper graph, which has none, by the gains of the Q and K norms.

Write a rotated pair of channels as a complex number. Its score is Re(q e^(ia) conj(k) e^(-ib)), for the angles a and b
of the two positions. The real part of a product of four complex numbers is a weighted sum of four real products, each
of their projections on one direction. So a pair becomes four channels. The weights project q and k, and the gains,
which have a row for each position, hold the projections of the angles.

The norms that come with those gains are made linear: one more channel cancels the mean, and two large constant ones
fix the variance. The gains of these three are zero.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from vlmconv.conversion.hparams import Audio
from vlmconv.conversion.rewrites.heads import WiderHeads, channel_sum
from vlmconv.conversion.workarounds import Workaround
from vlmconv.core.tensor import Floats, Tensor, compute, full
from vlmconv.mmproj.metadata import Value
from vlmconv.projectors.graphs.whisper import POSITIONS, ROTARY_IN_NORMS, TABLE

ROTARY = Workaround(
    ROTARY_IN_NORMS,
    "put RoPE into the gains of Q and K norms, because llama.cpp's graph for this model lacks it",
    needs_the_fault=True,
    needs_a_new_build=True,
)

#: The four directions, and the weight of each one's product.
_DIRECTIONS = ((1, 0), (1, 1), (0, 1), (-1, 1))
_WEIGHTS = (2, -0.5, 2, -0.5)
#: The norm is linear to within (length of a head's vector / this)^2 / 4.
_CONSTANT = 2.0**14


@dataclass(frozen=True)
class Rope:
    """The first `2 * pairs` channels of each head are rotated."""

    pairs: int
    theta: float
    #: A pair is two neighbours, as in GPT-J, and not one channel of each half, as in GPT-NeoX.
    interleaved: bool = False


def rotate_in_norms(tensors: dict[str, Tensor], metadata: dict[str, Value], hparams: Audio, rope: Rope) -> None:
    """Make the encoder compute `rope` in place of adding its position table."""
    head = hparams.width // hparams.heads
    heads = WiderHeads(hparams.heads, head, head + 2 * rope.pairs + 3)
    for part, sign in (("q", 1), ("k", -1)):
        project = partial(_projected, rope, sign)
        gains = compute(partial(_gains, rope, sign, heads), (POSITIONS, 1, heads.new), "the RoPE table")
        for layer in (f"a.blk.{block}.attn_{part}" for block in range(hparams.blocks)):
            bias = tensors.get(f"{layer}.bias") or full([hparams.width], 0)
            tensors[f"{layer}.weight"] = heads.outputs(tensors[f"{layer}.weight"], project)
            tensors[f"{layer}.bias"] = heads.outputs(bias, partial(project, constant=_CONSTANT))
            tensors[f"{layer}_norm.weight"] = gains
    tensors[TABLE] = full([POSITIONS, hparams.width], 0)
    heads.complete(tensors, metadata, hparams.blocks)


def _projected(rope: Rope, sign: int, channels: Floats, constant: float = 0) -> Iterator[Floats]:
    """A `sign` of -1 takes the conjugate."""
    rotated, rest = channels[: 2 * rope.pairs], channels[2 * rope.pairs :]
    real, imaginary = (rotated[0::2], rotated[1::2]) if rope.interleaved else np.split(rotated, 2)
    runs = [*(x * real + sign * y * imaginary for x, y in _DIRECTIONS), rest]
    yield from runs
    yield -channel_sum(channel for run in runs for channel in run)
    yield from (np.full_like(channels[:1], value) for value in (constant, -constant))


def _gains(rope: Rope, sign: int, heads: WiderHeads) -> Floats:
    frequencies = (rope.theta ** -(np.arange(rope.pairs) / rope.pairs)).astype(np.float32)
    angles = np.outer(sign * np.arange(POSITIONS), frequencies.astype(np.float64))
    # A fixed grid hides the last digits, in which maths libraries differ.
    cos, sin = (np.round(wave(angles) * 2**18) / 2**18 + 0.0 for wave in (np.cos, np.sin))
    weights, factor = (_WEIGHTS, heads.score_factor) if sign > 0 else ((1,) * 4, 1)
    runs = [weight * (x * cos + y * sin) for weight, (x, y) in zip(weights, _DIRECTIONS, strict=True)]
    gains = np.hstack([*runs, np.ones((POSITIONS, heads.old - 2 * rope.pairs))])
    deviation = _CONSTANT * np.sqrt(2 / heads.new)
    return np.pad(gains * (factor * deviation), ((0, 0), (0, heads.new - gains.shape[1]))).astype(np.float32)
