"""Chooses what runs a file."""

from vlmconv.mmproj.reader import GgufFile
from vlmconv.verification.encoding import Runner
from vlmconv.verification.libmtmd import Mtmd


def open_runner(file: GgufFile, *, threads: int | None = None, flash_attention: bool = False) -> Runner:
    return Mtmd(file.path, threads=threads, flash_attention=flash_attention)
