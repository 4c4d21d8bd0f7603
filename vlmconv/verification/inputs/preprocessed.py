"""For `verify --preprocess`: llama.cpp gets the reshaped image, and the model the original."""

from dataclasses import dataclass, replace

import numpy as np
import PIL.Image

from vlmconv.core.declaration import Affects, Difference
from vlmconv.preprocessing.geometry import Geometry
from vlmconv.preprocessing.pictures import Stored
from vlmconv.preprocessing.pieces import OVERVIEW, RESIZED_TWICE
from vlmconv.preprocessing.shaping import Flags, shape
from vlmconv.runtime.media import Image

#: The error that a second resize may leave.
SOFTENING = 1e-2

NOT_CURED = Difference(
    "not cured", "`preprocess` calls its result exact, but the embeddings are not the model's", "Please report this."
)


@dataclass(frozen=True)
class Preprocessed:
    image: Image
    flags: Flags
    remains: tuple[Difference, ...]

    @classmethod
    def of(cls, original: Image, geometry: Geometry) -> "Preprocessed":
        shaping = shape(geometry, original.size, f"a {original}")
        picture = Stored(PIL.Image.fromarray(original.pixels), None).reshaped(shaping.steps)
        remains = tuple(replace(left, preprocess=False) for left in shaping.remains)
        return cls(Image(np.asarray(picture)), shaping.flags, remains)

    @property
    def keeps_order(self) -> bool:
        """Each embedding is to equal the model's in the same place."""
        return all(left in (OVERVIEW, RESIZED_TWICE) for left in self.remains)

    def met(
        self, agrees: bool, in_order: bool, error: float | None, moved: tuple[Difference, ...]
    ) -> tuple[Difference, ...]:
        """The differences to report, by what was measured. A little softening is no fault of the input.

        `moved` are the reference's reasons why tokens are left out or moved, as it gives them without --preprocess.
        """
        if agrees and in_order:
            return ()
        if not self.remains:
            return (NOT_CURED,)
        if in_order and error is not None and error < SOFTENING:
            return tuple(replace(left, affects=Affects.EVERY_INPUT) for left in self.remains)
        # Under the family's own names, they explain another count.
        if moved and error is not None and error < SOFTENING and "token count" in (left.name for left in self.remains):
            names = {"token count", *(each.name for each in moved)}
            named = (replace(each, preprocess=False) for each in moved)
            return (*named, *(left for left in self.remains if left.name not in names))
        return self.remains
