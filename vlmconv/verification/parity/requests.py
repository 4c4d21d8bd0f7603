"""What the runtime is asked for in a pass. It needs no torch, so that a pass can start before that is imported."""

from vlmconv.runtime.media import Image, Media

#: The runtime's usual name for a block's output, and that for its FFN's input.
BLOCK_TAP, MIDDLE_TAP = "layer_out", "ffn_inp_normed"
#: The nodes of block 0 that show that the runtime's GELU is the tanh form, from an F16 table.
GELU_TABLE = ("ffn_gelu-0", "ffn_geglu-0")

#: Above this many pixels, plain attention over a whole image could need gigabytes.
_LARGE_IMAGE = 1_000_000
#: Of a generated image with more pixels than this, one view is enough.
_COSTLY_IMAGE = 2 * 512**2


def tap_pattern(block_tap: str = BLOCK_TAP) -> str:
    return rf"input|stem|{'|'.join(GELU_TABLE)}|({block_tap}|{MIDDLE_TAP})-\d+"


def is_costly(media: Media) -> bool:
    return _pixels(media) > _COSTLY_IMAGE


def takes_flash_attention(media: Media, *, one_view: bool, exact: bool) -> bool:
    """It is faster, but rounds to F16. So the exact copy does without it where a single view leaves the choice."""
    return _pixels(media) > _LARGE_IMAGE and not (one_view and exact)


def _pixels(media: Media) -> int:
    return media.size[0] * media.size[1] if isinstance(media, Image) else 0
