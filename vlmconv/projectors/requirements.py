"""Which builds of llama.cpp a file's workarounds need. llama.cpp ignores these keys."""

from vlmconv.mmproj.metadata import Metadata

#: The names of all workarounds that were applied.
WORKAROUNDS = "vlmconv.workarounds"
#: Those that become wrong once llama.cpp fixes the bug that they work around.
NEEDS_FAULT = "vlmconv.needs_fault"
#: Those that use a key which older builds do not read.
NEEDS_NEW_BUILD = "vlmconv.needs_new_build"

#: These always depend on their bug, so a file need not list them under `NEEDS_FAULT`.
KNOWN_TO_NEED_FAULT = frozenset({"internvl-class-row-last", "llava-class-row-last", "llava-shift-block"})


def requirements(metadata: Metadata) -> list[str]:
    """A sentence for each thing that a workaround of this file needs from llama.cpp."""

    def names(key: str) -> set[str]:
        return set(map(str, value.value)) if (value := metadata.get(key)) and value.is_array else set()

    return [
        *(
            f"{name} is correct only in llama.cpp builds with the bug that it works around. "
            "For a build without it, convert with --runtime plain"
            for name in sorted(names(NEEDS_FAULT) | (names(WORKAROUNDS) & KNOWN_TO_NEED_FAULT))
        ),
        *(
            f"{name} needs a recent llama.cpp build. For an older one, such as b9222, convert with --runtime legacy"
            for name in sorted(names(NEEDS_NEW_BUILD))
        ),
    ]
