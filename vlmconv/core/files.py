"""Hashing a file, and decoding text as editors save it."""

import codecs
import hashlib
from pathlib import Path


def file_digest(path: Path) -> str:
    """The SHA-256 of a file's content, in hex."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def decode_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8 with or without a BOM, or UTF-16 with one, as Windows PowerShell writes it."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig", errors)
