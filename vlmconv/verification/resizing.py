"""Makes Pillow resize in the order that libmtmd copies from it.

Pillow resamples in two passes and rounds to 8 bits between them. Up to version 12 the width always went first; since
13 the height does when that is cheaper, which moves a quarter of a tall photo's values by one level. That says
nothing about a file, so a comparison with libmtmd keeps to the older order.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import PIL.Image

from vlmconv.preprocessing.steps import check_size

_LOCK = threading.Lock()


@contextmanager
def width_first() -> Iterator[None]:
    """Image processors call Pillow from deep inside, hence the patch. Other threads see no change."""
    with _LOCK:
        original, thread = PIL.Image.Image.resize, threading.get_ident()

        def resize(image: Any, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None) -> Any:
            if threading.get_ident() == thread:  # A processor may enlarge a sliver to any size.
                check_size((size[0], max(size[1], image.height)), "a step of the model's processor")
            if threading.get_ident() == thread and box is None and reducing_gap is None:
                image = original(image, (size[0], image.height), resample)
            return original(image, size, resample, box, reducing_gap)

        PIL.Image.Image.resize = resize  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            PIL.Image.Image.resize = original  # type: ignore[method-assign]
