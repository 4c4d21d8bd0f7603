"""A last block that transposes the grid of merged cells, which llama.cpp's pixel shuffle then transposes back."""

import numpy as np

from vlmconv.conversion.hparams import Vision
from vlmconv.conversion.rewrites.blocks import (
    head_table,
    identity,
    idle_block,
    insert_blocks,
    position_codes,
    score_unit,
)
from vlmconv.core.errors import SourceError
from vlmconv.core.tensor import Array, Tensor, full
from vlmconv.mmproj.metadata import Value

#: A block can only add to the residual stream. At this gain, the final norm sees only what this one added.
_GAIN = 2.0**24
_ROPE_THETA = 10_000.0


def transpose_cells(tensors: dict[str, Tensor], metadata: dict[str, Value], hparams: Vision) -> None:
    """A cell is the square of patches that becomes one token. The class token is last, and stays there."""
    scale = metadata["clip.vision.projector.scale_factor"].value
    width, head_dim, side = hparams.width, hparams.width // hparams.heads, hparams.image_size // hparams.patch_size
    cells = np.arange(side**2).reshape(side // scale, scale, side // scale, scale)
    sources = np.append(cells.swapaxes(0, 2), side**2)
    codes = position_codes(len(sources))
    if codes.shape[1] > head_dim:
        raise SourceError(f"heads of {head_dim} channels cannot reorder {side**2} patches; use --runtime plain")
    codes = np.pad(codes, ((0, 0), (0, head_dim - codes.shape[1])))
    queries, keys = _before_rope(codes[sources], side), _before_rope(codes, side)
    block = idle_block(width) | {
        "ln1.weight": full([width], 1),
        "attn_q.bias": head_table(32 * score_unit(head_dim) * queries, head_dim, "the position to copy from"),
        "attn_k.bias": head_table(keys, head_dim, "a token's own position"),
        "attn_v.weight": identity(width),
        "attn_out.weight": identity(width),
        "ls1.weight": full([width], _GAIN),
    }
    insert_blocks(tensors, metadata, hparams.blocks, [block])


def _before_rope(codes: Array, side: int) -> Array:
    """What `build_rope_2d` rotates into `codes`. Rounded, so that the bytes do not depend on the CPU's cosine."""
    frequencies = _ROPE_THETA ** -np.linspace(0, 1, codes.shape[1] // 4, endpoint=False)
    rows, columns = np.pad(np.indices((side, side)).reshape(2, -1) + 1, ((0, 0), (0, 1)))
    angles = np.hstack([np.outer(columns, frequencies), np.outer(rows, frequencies)])
    cos, sin, even, odd = np.cos(angles), np.sin(angles), codes[:, ::2], codes[:, 1::2]
    pairs = np.stack([even * cos + odd * sin, odd * cos - even * sin], axis=-1)
    rounded: Array = np.round(pairs.reshape(codes.shape) * 256) / 256 + 0.0  # The sum turns -0 into 0.
    return rounded
