"""A first block that moves every row of a CLIP tower one place on, and the last row to the front.

The `mlp` graph has the class token last and drops row 0; after this block, row 0 is the class token. The block is
plain attention:

- The tower is widened. In the new channels, the position table gives each row its own number and its predecessor's,
  in bits of +1 and -1. Each value stands in a pair of channels with opposite signs, so that the row's mean stays
  as it is and the pair's difference is free of rounding that both share. The values are so faint that the row's
  variance hardly moves.
- A row's query is its predecessor's number, and its key its own. The score is the agreement of the bits, less so
  much that only the predecessor stays above zero. Large gains turn the softmax into a choice.
- A block adds to the stream and cannot replace it. So `v.pre_ln` shrinks the stream to nearly nothing, far below the
  norms' epsilon, where the block's own norm is a mere gain. That norm takes over CLIP's first norm.

The scores need float32. They fall with the row's variance, which differs by orders of magnitude between a flat patch
and a busy one, and even the least must make a hard choice. So the largest lie far beyond F16, in which Vulkan
multiplies unless flash attention is on.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from vlmconv.conversion.hparams import Vision
from vlmconv.errors import SourceError
from vlmconv.families.llava.convert_widening import Widening
from vlmconv.mmproj.metadata import Value, f32, i32s, u32
from vlmconv.tensor import Floats, Tensor, compute, concat, full

#: The numbers add this squared, times epsilon, to a row's variance.
_FAINTNESS = 2.0**-6
#: The size of the shrunk stream, in units of the root of epsilon.
_SHRINK = 2.0**-14
#: The norm divides the numbers by the row's deviation, which epsilon bounds from below. At that bound it makes them
#: this large, and Q and K multiply a pair's difference by it again: 2**15, the largest power of 2 in F16.
_GAIN = 2.0**7
#: The narrowest FFN that fills a block of a quantized type.
_FFN = 32


def add_shift_block(tensors: dict[str, Tensor], metadata: dict[str, Value], hparams: Vision) -> None:
    """Rewrite a whole file whose position table already has the class row last."""
    shift = _Shift.fitting(hparams, rows=tensors["v.position_embd.weight"].shape[0])
    widening, narrow = shift.widening, dict(tensors)
    for name in [name for name in narrow if name.startswith("v.blk.")]:
        del tensors[name]
    for name, tensor in narrow.items():
        if name.startswith("v.blk."):
            block, _, rest = name.removeprefix("v.blk.").partition(".")
            tensors[f"v.blk.{int(block) + 1}.{rest}"] = widening.block_tensor(rest, tensor)
    tensors.update(shift.stem(narrow))
    tensors.update({f"v.blk.0.{name}": tensor for name, tensor in shift.block(narrow).items()})
    tensors["mm.0.weight"] = widening.reader(narrow["mm.0.weight"])
    keys = {
        "embedding_length": u32(widening.new),
        "attention.head_count": u32(shift.heads),
        "attention.layer_norm_epsilon": f32(widening.eps(hparams.eps)),
        "block_count": u32(hparams.blocks + 1),
        "feature_layer": i32s(layer + 1 for layer in metadata["clip.vision.feature_layer"].value),
    }
    metadata.update({f"clip.vision.{key}": value for key, value in keys.items()})


@dataclass(frozen=True)
class _Shift:
    widening: Widening
    head_size: int
    rows: int
    bits: int
    #: The epsilon of the original tower.
    eps: float

    @classmethod
    def fitting(cls, hparams: Vision, rows: int) -> "_Shift":
        bits, head_size = (rows - 1).bit_length(), hparams.width // hparams.heads
        if head_size < 2 * bits - 1:
            raise SourceError(
                f"--exact-clip needs heads of {2 * bits - 1} channels for {rows} tokens, but they have {head_size}"
            )
        step = math.lcm(head_size, 32) if hparams.width % 32 == 0 else head_size  # Keeps the rows quantizable.
        extra = math.ceil(2 * (2 * bits + 1) / step) * step
        return cls(Widening(hparams.width, hparams.width + extra), head_size, rows, bits, hparams.eps)

    @property
    def heads(self) -> int:
        return self.widening.new // self.head_size

    @property
    def signals(self) -> int:
        """A row's own bits, its predecessor's bits, and a constant 1."""
        return 2 * self.bits + 1

    @property
    def amplitude(self) -> float:
        return _FAINTNESS * math.sqrt(self.eps * self.widening.old / (2 * self.signals))

    def stem(self, narrow: dict[str, Tensor]) -> dict[str, Tensor]:
        widening = self.widening
        table = widening.table(narrow["v.position_embd.weight"])
        numbered = f"{table.origin}, numbered"
        return {
            "v.patch_embd.weight": widening.writer(narrow["v.patch_embd.weight"]),
            "v.class_embd": widening.writer(narrow["v.class_embd"].reshape(-1)),
            "v.position_embd.weight": compute(lambda rows: rows + self._numbers(), table.shape, numbered, table),
            "v.pre_ln.weight": full([widening.new], _SHRINK * math.sqrt(widening.eps(self.eps))),
            "v.pre_ln.bias": full([widening.new], 0),
        }

    def block(self, narrow: dict[str, Tensor]) -> dict[str, Tensor]:
        widening, bits = self.widening, self.bits
        old, new = widening.old, widening.new
        number_gain = full([new - old], _GAIN * math.sqrt(self.eps) / self.amplitude)
        own, predecessor, one = range(bits), range(bits, 2 * bits), [2 * bits] * (bits - 1)
        # The B bits of two numbers agree by B if they are equal, else by B - 2 at most; the constants take off B - 1.
        query_signs = [1] * bits + [-1] * (bits - 1)
        copy = self._made("identity", (old, new), lambda: np.eye(old, new))
        return {
            "ln1.weight": concat([narrow["v.pre_ln.weight"], number_gain]).scale(widening.norm_gain / _SHRINK),
            "ln1.bias": narrow["v.pre_ln.bias"].pad_first(new),
            "attn_q.weight": self._made("query", (new, new), lambda: self._pick([*predecessor, *one], query_signs)),
            "attn_k.weight": self._made("key", (new, new), lambda: self._pick([*own, *one], 1)),
            "attn_v.weight": copy.pad_first(new),
            "attn_out.weight": widening.writer(copy),
            "ffn_up.weight": full([_FFN, new], 0),
            "ffn_up.bias": full([_FFN], 0),
            "ffn_down.weight": full([new, _FFN], 0),
            "ln2.weight": full([new], 0),
            **{
                f"{name}.bias": full([new], 0) for name in ("attn_q", "attn_k", "attn_v", "attn_out", "ln2", "ffn_down")
            },
        }

    def _numbers(self) -> Floats:
        """What is added to the widened position table."""
        own = (np.arange(self.rows)[:, None] >> np.arange(self.bits) & 1) * 2 - 1
        signals = np.hstack([own, np.roll(own, 1, axis=0), np.ones((self.rows, 1))]) * self.amplitude
        numbers = np.zeros((self.rows, self.widening.new), np.float32)
        numbers[:, self.widening.old :][:, : 2 * self.signals] = np.hstack([signals, -signals])
        return numbers

    def _pick(self, signals: list[int], signs: ArrayLike) -> Floats:
        """A matrix that gives every head these signals, each as the difference of its pair of channels."""
        head = np.zeros((self.head_size, self.widening.new), np.float32)
        rows, channels = np.arange(len(signals)), self.widening.old + np.array(signals)
        head[rows, channels] = _GAIN * np.asarray(signs)
        head[rows, channels + self.signals] = -head[rows, channels]
        return np.tile(head, (self.heads, 1))

    @staticmethod
    def _made(what: str, shape: tuple[int, int], make: Callable[[], ArrayLike]) -> Tensor:
        return compute(make, shape, f"the shift block's {what}")
