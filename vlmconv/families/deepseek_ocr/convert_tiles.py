"""Gives CLIP the model's positions in tiles, for which llama.cpp interpolates its table along the wrong axes.

llama.cpp samples the table, as if it were one image, at 10x10 points, and adds those 100 numbers to a tile over and
over. The table stays the model's, so the overview is exact as it is. In a tile, an added block finds out each token's
position and adds what is missing. A second one is CLIP's first norm, which must come after that.

The stream gets one more head of channels, which hold no image content at first:

- Ten of the sample points fall into these channels of the table, and get large values, the marks. Where the marks
  land in a token tells its position modulo 25.
- The parities of its column and row tell the rest. They come from a bias of SAM's neck that repeats every two tokens.
- A tile's last token alone has no marks. The overview's tokens have one that matches no position.

The block's FFN has a unit for each position, which is positive only there. A norm after the FFN removes the unit's
size, so nothing depends on how large the activations are. If llama.cpp's interpolation is fixed, no unit fires.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from vlmconv.conversion.hparams import Vision
from vlmconv.conversion.rewrites.blocks import insert_blocks
from vlmconv.conversion.rewrites.two_sizes import both_axes, exact_product
from vlmconv.conversion.rewrites.widening import Widening
from vlmconv.conversion.workarounds import Workaround
from vlmconv.core.tensor import Array, Floats, Tensor, compute, full
from vlmconv.families.shared.towers.resampling import antialiased_matrix, bicubic_matrix
from vlmconv.mmproj.metadata import Value, u32
from vlmconv.projectors.graphs import deepseekocr

LOOKUP = Workaround(
    deepseekocr.TABLE_BY_LOOKUP,
    "added two blocks that give tiles the model's positions, because llama.cpp resizes CLIP's table wrongly",
)

#: CLIP-L, as in every published model. Where the marks land depends on these sizes.
_WIDTH, _HEAD = 1024, 64
_CLIP = Widening(_WIDTH, _WIDTH + _HEAD)
#: Tokens along a side.
_OVERVIEW, _TILE = (side // deepseekocr.CELL for side in (deepseekocr.OVERVIEW, deepseekocr.DeepSeekOCR.tile))
_TOKENS = _TILE**2 + 1

#: Added channels. A signal is a value there and its negative two channels on, and marks land only in odd channels.
_ONE, _ODD_COLUMN, _ODD_ROW = (_WIDTH + offset for offset in (0, 4, 12))
#: Those that the last column of sample points reads, those in which a token's marks are sought, and SAM's mean.
_SAMPLED, _KEY, _MEAN = slice(_WIDTH + 8, _WIDTH + 12), slice(_WIDTH + 17, _WIDTH + 57, 2), _CLIP.new - 1
#: The marks' signs. A token's key holds four in a row. Each such run is unique in its channels, and sums to 2 or more.
_SIGNS = np.array([1, 1, 1, 1, -1] * 2)
#: A signal's size, in marks.
_SIGNAL = 64
#: The channels added to SAM's neck, of which three are used.
_NECK_EXTRA = 16
_UNITS = 128


def fits(hparams: Vision) -> bool:
    return (hparams.width, hparams.heads) == (_WIDTH, _WIDTH // _HEAD)


def look_up_positions(tensors: dict[str, Tensor], metadata: dict[str, Value], hparams: Vision) -> None:
    table, class_token = tensors["v.position_embd.weight"], tensors["v.class_embd"]

    def derived(function: Callable[..., Array], shape: tuple[int, ...], origin: str, *others: Tensor) -> Tensor:
        return compute(lambda values, *rest: function(_Table(values), *rest), shape, origin, table, *others)

    _signals_from_neck(tensors)
    last = tensors["v.sam.net_3.weight"]
    tensors["v.sam.net_3.weight"] = derived(
        _last_kernel, (_CLIP.new, last.shape[1] + _NECK_EXTRA, 3, 3), f"{last.origin} widened", last
    )
    tensors["v.position_embd.weight"] = derived(_Table.stored, (_OVERVIEW**2 + 1, _CLIP.new), f"{table.origin} marked")
    tensors["v.class_embd"] = derived(_class_token, (_CLIP.new,), f"{class_token.origin} widened", class_token)
    for block in range(hparams.blocks):
        _CLIP.block(tensors, f"v.blk.{block}")
    lookup = _idle_block(_UNITS) | {
        "ln2.weight": full([_CLIP.new], 1),
        # Far out on either side of GELU, and within F16.
        "ffn_up.weight": compute(lambda: 1024 * _units(), (_UNITS, _CLIP.new), "a unit for each position"),
        "ffn_down.weight": derived(_Table.missing, (_CLIP.new, _UNITS), "the positions of a tile"),
        "ffn_post_norm.weight": derived(_Table.size_of_missing, (_CLIP.new,), "the size of a tile's positions"),
        "out_scale.weight": full([_WIDTH], _CLIP.variance_scale).pad_last(_CLIP.new),
    }
    norm = _norm_block(tensors.pop("v.pre_ln.weight"), tensors.pop("v.pre_ln.bias"))
    insert_blocks(tensors, metadata, 0, [lookup, norm])
    projector = tensors["mm.model.fc.weight"]
    outputs = projector.shape[0]
    tensors["mm.model.fc.weight"] = compute(
        _projector, (outputs, 2 * _CLIP.new), f"{projector.origin} widened", projector.reshape(outputs, 2, _WIDTH)
    )
    metadata["clip.vision.embedding_length"] = u32(_CLIP.new)
    metadata["clip.vision.attention.head_count"] = u32(hparams.heads + 1)


class _Table:
    """CLIP's position table. Until CLIP's first norm the stream is centred, which that norm does not notice."""

    def __init__(self, table: Floats) -> None:
        self._own = _centred(table.reshape(-1, _WIDTH))

    @cached_property
    def mark(self) -> float:
        """So large that the table's own values move no unit's score by more than half a mark."""
        noise = exact_product(_added_to_tile(_widened(self._own)), _units().T)
        return float(max(2 * np.abs(noise).max(), 2**-8))

    def stored(self) -> Array:
        table: Array = _widened(self._own) + self.mark * _marks()
        return table

    @cached_property
    def _missing(self) -> Array:
        """What each token of a tile lacks. The added channels, dropped later, centre and equalize the tokens."""
        grid = both_axes(antialiased_matrix(_OVERVIEW, _TILE), self._own[1:].reshape(_OVERVIEW, _OVERVIEW, -1))
        wanted = np.vstack([self._own[:1], grid.reshape(-1, _WIDTH)])
        missing = _widened(wanted - _added_to_tile(self.stored())[:, :_WIDTH])
        missing[:, _WIDTH:] = -missing.sum(axis=1, keepdims=True) / _HEAD
        squares = np.square(missing).sum(axis=1, keepdims=True)
        rows: Array = missing + np.sqrt((squares.max() - squares) / 2) * _signal(_ONE)
        return rows

    def size_of_missing(self) -> Array:
        return np.full(_CLIP.new, np.sqrt(np.square(self._missing[0]).mean()))

    def missing(self) -> Array:
        return np.pad(self._missing / self.size_of_missing(), ((0, _UNITS - _TOKENS), (0, 0))).T


def _centred(values: Array) -> Array:
    centred: Array = values - values.mean(axis=-1, keepdims=True, dtype=np.float64)
    return centred


def _widened(values: Array) -> Array:
    return np.concatenate([values, np.zeros((*values.shape[:-1], _HEAD))], axis=-1)


def _signal(channel: int) -> Array:
    values = np.zeros(_CLIP.new)
    values[[channel, channel + 2]] = 1, -1
    return values


def _marks() -> Array:
    table = np.zeros((_OVERVIEW**2 + 1, _CLIP.new))
    table[:-1, _SAMPLED] = _SIGNS[np.arange(_OVERVIEW**2) * _TILE // _OVERVIEW**2, None]
    table[:, _KEY.start] = 2
    return table


def _added_to_tile(table: Array) -> Array:
    """What mtmd_graph_deepseekocr::build makes of a stored table. It takes the last row's index for a byte offset."""
    down, across = bicubic_matrix(_OVERVIEW**2, _TILE), bicubic_matrix(_CLIP.new, _TILE)
    samples = exact_product(exact_product(down, table[:-1]), across.T)
    last = table.ravel()[_OVERVIEW**2 // 4 :][: _CLIP.new]
    return np.vstack([np.resize(samples, (_TOKENS - 1, _CLIP.new)), last])


def _units() -> Array:
    """A unit scores one mark at its own position, and at most minus one at any other."""
    one, odd_column, odd_row = (_signal(channel) / (2 * _SIGNAL) for channel in (_ONE, _ODD_COLUMN, _ODD_ROW))
    units = np.zeros((_TOKENS, _CLIP.new))
    units[:, _KEY] = np.rint(_added_to_tile(_marks())[:, _KEY]) + 0.0
    units[:-1] -= 3 * one
    units[-1, _KEY] = -1
    units[-1] += one
    # The class token comes first, and has the parities of the last.
    row, column = np.divmod(np.arange(-1, _TOKENS - 1) % _TILE**2, _TILE)
    for index, odd in ((column, odd_column), (row, odd_row)):
        units += 4 * (np.outer(index % 2 * 2 - 1, odd) - one)
    units[:, [_ONE, _ONE + 2]] -= units.sum(axis=1, keepdims=True) / 2  # So that the norm's centring does not count.
    return np.pad(units, ((0, _UNITS - _TOKENS), (0, 0)))


def _class_token(table: _Table, own: Floats) -> Array:
    signals = _signal(_ONE) + _signal(_ODD_COLUMN) + _signal(_ODD_ROW)
    token: Array = _widened(_centred(own.reshape(-1))) + _SIGNAL * table.mark * signals
    return token


def _signals_from_neck(tensors: dict[str, Tensor]) -> None:
    """The neck's last norm adds a constant and the two parities, and the next convolution passes them on."""
    kernel, gain, bias, after = (
        tensors[f"v.sam.{name}"] for name in ("neck.2.weight", "neck.3.weight", "neck.3.bias", "net_2.weight")
    )
    neck, period = Widening(gain.size, gain.size + _NECK_EXTRA), deepseekocr.NECK_PERIOD
    parity = np.repeat([-1, 1], period // 2)

    def with_signals(values: Floats) -> Floats:
        table = np.zeros((period, period, neck.new), np.float32)
        table[..., : neck.old] = values.reshape(-1)
        table[..., neck.old], table[..., neck.old + 1], table[..., neck.old + 2] = 1, parity, parity[:, None]
        return table

    def passing_on(values: Floats) -> Floats:
        wide = np.pad(values, ((0, _NECK_EXTRA), (0, _NECK_EXTRA), (0, 0), (0, 0)))
        wide[-_NECK_EXTRA:, -_NECK_EXTRA:, 1, 1] = np.eye(_NECK_EXTRA)
        return wide

    tensors["v.sam.neck.2.weight"] = neck.writer(kernel.scale(neck.variance_scale))
    tensors["v.sam.neck.3.weight"] = neck.gain(gain.reshape(-1))
    tensors["v.sam.neck.3.bias"] = compute(with_signals, (period, period, neck.new), f"{bias.origin} by place", bias)
    shape = (after.shape[0] + _NECK_EXTRA, neck.new, 3, 3)
    tensors["v.sam.net_2.weight"] = compute(passing_on, shape, f"{after.origin} widened", after)


def _last_kernel(table: _Table, kernel: Floats) -> Array:
    """SAM's output is centred, with its mean in a channel of its own for the projector."""
    inputs, mean = kernel.shape[1], kernel.mean(axis=0, dtype=np.float64)
    wide = np.zeros((_CLIP.new, inputs + _NECK_EXTRA, 3, 3), np.float32)
    wide[:_WIDTH, :inputs], wide[_MEAN, :inputs] = kernel - mean, mean
    for index, channel in enumerate((_ONE, _ODD_COLUMN, _ODD_ROW), inputs):
        wide[:, index, 1, 1] = _SIGNAL * table.mark * _signal(channel)
    return wide


def _projector(halves: Floats) -> Array:
    """It reads CLIP's output and then SAM's."""
    wide = _widened(halves)
    wide[:, 1, _MEAN] = halves[:, 1].sum(axis=1, dtype=np.float64)
    return wide


def _norm_block(gain: Tensor, bias: Tensor) -> dict[str, Tensor]:
    """Its FFN copies the norm's output, as GELU(x) - GELU(-x) is x, and the scales leave nothing of its input."""
    signs = compute(lambda: np.vstack([np.eye(_WIDTH), 0 - np.eye(_WIDTH)]), (2 * _WIDTH, _WIDTH), "a copy")
    return _idle_block(2 * _WIDTH) | {
        "ln2.weight": _CLIP.gain(gain),
        "ln2.bias": bias.pad_last(_CLIP.new),
        "ffn_up.weight": signs.pad_last(_CLIP.new),
        "ffn_down.weight": _CLIP.writer(signs.permute(1, 0)),
        "ls2.weight": full([_CLIP.new], 2.0**24),
        "out_scale.weight": full([_CLIP.new], 2.0**-24),
    }


def _idle_block(units: int) -> dict[str, Tensor]:
    width = _CLIP.new
    shapes = {
        "ln1": [width], "attn_qkv": [3 * width, width], "attn_out": [width, width],
        "ln2": [width], "ffn_up": [units, width], "ffn_down": [width, units],
    }  # fmt: skip
    weights = {f"{layer}.weight": full(shape, 0) for layer, shape in shapes.items()}
    return weights | {f"{layer}.bias": full(shape[:1], 0) for layer, shape in shapes.items()}
