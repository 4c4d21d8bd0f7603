"""Prints how many of the architectures in llama.cpp's converter vlmconv takes, as docs/families.md states it.

python -m tools.architectures
"""

import textwrap

from vlmconv.conversion.converter import CONVERTER_ONLY
from vlmconv.core.registry import built_in_models, classes_of
from vlmconv.projectors.upstream import ARCHITECTURES, GENERATORS


def taken() -> dict[str, bool]:
    """Each of those names that a family declares, and whether all of its encoders have a reference."""
    found: dict[str, bool] = {}
    for model in built_in_models():
        checked = all(converter.has_reference for converter in classes_of(model, "convert"))
        for name in ARCHITECTURES.intersection(model.architectures):
            found[name] = found.get(name, True) and checked
    return found


def summary() -> str:
    found = taken()
    missing = ", ".join(f"`{name}`" for name in sorted(ARCHITECTURES - found.keys()))
    sentences = [
        f"vlmconv takes {len(found)} of the {len(ARCHITECTURES)} image and audio architectures that llama.cpp's",
        f"converter lists in `MMPROJ_MODEL_MAP`, and none of its {len(GENERATORS)} generators of speech or music.",
        f"Of those, {sum(found.values())} have a reference for every encoder.",
        f"The others have an encoder that is compared with {CONVERTER_ONLY}.",
        f"It lacks {missing}." if missing else "",
    ]
    return textwrap.fill(" ".join(sentences), 120)


if __name__ == "__main__":
    print(summary())
