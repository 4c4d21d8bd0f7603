"""What a lock has settled of the choices that a policy leaves to vlmconv."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Precedent:
    """A later release may choose otherwise, and a locked file must not change for that. None leaves a choice open."""

    #: What `auto` came out as.
    outtype: str | None = None
    #: Whether ggml's quantizer encoded the types below 8 bits, as it did in vlmconv 0.1.0.
    by_ggml: bool = False
    #: The settings that were read. A size limit that was absent then keeps the default of the model's own code.
    settings: Collection[str] | None = None
