"""Where the pieces go: into a file, into digests, or both."""

import errno
import hashlib
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from vlmconv.core.findings import Progress, ProgressCallback
from vlmconv.core.tensor import Bytes
from vlmconv.mmproj.contents import Contents
from vlmconv.writing.pieces import Piece, stream

#: Linux caches a longer write in huge pages, which a virtual machine must often get back from its host first.
_MOST_BYTES_PER_WRITE = 1 << 20


@dataclass(frozen=True)
class Digests:
    """SHA-256 of the whole file, and of each tensor's bytes without padding."""

    file: str
    tensors: Mapping[str, str]


def emit(
    contents: Contents,
    path: Path | None,
    *,
    digest: bool,
    threads: int,
    progress: ProgressCallback | None,
    each_tensor: bool = False,
) -> Digests | None:
    """Produce the file's bytes once: write them to `path`, if given, and hash them, if asked.

    The digests of `each_tensor` take as much CPU time again as the file's.
    """
    header, size = contents.header(), contents.size
    hasher = _Hasher(header) if digest else None

    def report(done: int) -> None:
        if progress:
            progress(Progress("writing" if path else "hashing", done, size))

    with _opened(path, header, size) if path else nullcontext() as file:
        in_order = [hasher.put, *[hasher.put_tensor] * each_tensor] if hasher else []
        stream(contents, file.put if file else None, in_order, threads=threads, report=report)
    report(size)
    return hasher.digests(size) if hasher else None


@contextmanager
def _opened(path: Path, header: bytes, size: int) -> Iterator["_File"]:
    with open(path, "wb", buffering=0) as handle:
        file = _File(handle.fileno())
        file.reserve(size)
        file.write(memoryview(header), 0)
        yield file


class _File:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._position = threading.Lock()

    def reserve(self, size: int) -> None:
        """Claim the space at once: a full disk shows before the work, writes are faster, and padding reads as zeros."""
        if hasattr(os, "posix_fallocate"):
            try:
                os.posix_fallocate(self._descriptor, 0, size)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise
        os.ftruncate(self._descriptor, size)

    def put(self, piece: Piece, data: Bytes) -> None:
        self.write(data.data, piece.offset)

    def write(self, data: memoryview, offset: int) -> None:
        # File systems serialize writes to one file anyway, and some spin while they wait.
        with self._position:
            os.lseek(self._descriptor, offset, os.SEEK_SET)
            while data:
                data = data[os.write(self._descriptor, data[:_MOST_BYTES_PER_WRITE]) :]


class _Hasher:
    def __init__(self, header: bytes) -> None:
        self._file = hashlib.sha256(header)
        self._position = len(header)
        self._tensors: dict[str, hashlib._Hash] = {}

    def put(self, piece: Piece, data: Bytes) -> None:
        self._file.update(bytes(piece.offset - self._position))
        self._file.update(data.data)
        self._position = piece.offset + data.size

    def put_tensor(self, piece: Piece, data: Bytes) -> None:
        self._tensors.setdefault(piece.entry.name, hashlib.sha256()).update(data.data)

    def digests(self, size: int) -> Digests:
        self._file.update(bytes(size - self._position))
        return Digests(self._file.hexdigest(), {name: hasher.hexdigest() for name, hasher in self._tensors.items()})
