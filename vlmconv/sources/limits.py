"""How much a checkpoint may bring. Each limit lies well above real models and is checked before memory is spent."""

from dataclasses import dataclass

MIB = 1 << 20


@dataclass(frozen=True)
class JsonLimit:
    """A bound on a file's bytes, and one on its values, which cost far more memory than their text."""

    size: int
    values: int


CONFIG = JsonLimit(16 * MIB, 1_000_000)
INDEX = JsonLimit(64 * MIB, 2_000_000)
HEADER = JsonLimit(64 * MIB, 4_000_000)
TOKENIZER = JsonLimit(128 * MIB, 8_000_000)

NESTING = 64
TENSORS = 500_000
SHARDS = 10_000
DIMENSIONS = 8
NAME_LENGTH = 1024
LORA_RANK = 8192

#: The search for weight files that are not used: levels of folders, folders, entries of one, and files opened.
FOLDER_DEPTH = 6
FOLDERS = 1000
FOLDER_ENTRIES = 2000
UNUSED_FILES = 512
