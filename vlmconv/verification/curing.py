"""For `verify --preprocess`: the runtime gets the reshaped image, and the model the original."""

from dataclasses import dataclass, replace

import numpy as np
import PIL.Image

from vlmconv.declaration import Affects, Difference
from vlmconv.preprocessing.geometry import Geometry
from vlmconv.preprocessing.pictures import Stored, check_steps
from vlmconv.preprocessing.pieces import OVERVIEW, RESIZED_TWICE
from vlmconv.preprocessing.shaping import Flags, shape
from vlmconv.running.media import Image

#: The error that a second resize may leave.
SOFTENING = 1e-2

NOT_CURED = Difference(
    "not cured", "`preprocess` calls its result exact, but the rows are not the model's", "Please report this."
)


@dataclass(frozen=True)
class Cure:
    image: Image
    flags: Flags
    remains: tuple[Difference, ...]

    @classmethod
    def of(cls, original: Image, geometry: Geometry) -> "Cure":
        shaping = shape(geometry, original.size)
        check_steps(shaping.steps, f"a {original}")
        picture = Stored(PIL.Image.fromarray(original.pixels), None).reshaped(shaping.steps)
        remains = tuple(replace(left, preprocess=False) for left in shaping.remains)
        return cls(Image(np.asarray(picture)), shaping.flags, remains)

    @property
    def keeps_order(self) -> bool:
        """Each row is to equal the model's in the same place."""
        return all(left in (OVERVIEW, RESIZED_TWICE) for left in self.remains)

    def met(self, agrees: bool, error: float | None) -> tuple[Difference, ...]:
        """The differences to report. A little softening is no fault of the input."""
        if not self.remains:
            return () if agrees else (NOT_CURED,)
        if self.keeps_order and error is not None and error < SOFTENING:
            return tuple(replace(left, affects=Affects.EVERY_INPUT) for left in self.remains)
        return self.remains
