"""Rewrites the images of request bodies, off the event loop, and remembers the results."""

import asyncio
import json
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from cachetools import LRUCache, cached

from vlmconv.preprocessing.messages import Rewriter

#: A smaller body is parsed in less time than a thread takes to start on it.
_SMALL_BODY = 64 * 1024
_ENTRY_OVERHEAD = 512


class _Entry(NamedTuple):
    pngs: Sequence[str]
    #: With its key, which is the request's own text: comparing that is quicker than a digest, and has no collisions.
    size: int


@dataclass(frozen=True)
class Parsed:
    """A body that holds images."""

    value: Mapping[str, Any]
    #: How often it holds each.
    images: Mapping[str, int]


class TooLarge(Exception):
    """The preprocessed images do not fit in one request."""


class Images:
    def __init__(
        self, encode: Callable[[str], Sequence[str]], models: Collection[str], cache_bytes: int, threads: int
    ) -> None:
        """`encode` gives an image's base64 PNGs, or none to keep it. With `models`, only their requests are read."""
        self._models = set(map(_untagged, models))
        self._pool = ThreadPoolExecutor(threads, "vlmconv-image")
        self._cache: LRUCache[str, _Entry] = LRUCache(cache_bytes, lambda entry: entry.size)
        self._lock = threading.Condition()

        @cached(self._cache, key=lambda image: image, condition=self._lock)  # Equal images wait for the first.
        def entry(image: str) -> _Entry:
            pngs = encode(image)
            return _Entry(pngs, _ENTRY_OVERHEAD + len(image) + sum(map(len, pngs)))

        self._entry = entry

    async def parsed(self, body: bytes) -> Parsed | None:
        """None for a body that is to be passed on byte for byte."""
        return self._parsed(body) if len(body) < _SMALL_BODY else await asyncio.to_thread(self._parsed, body)

    async def rewritten(self, parsed: Parsed, most: int) -> bytes | None:
        """One image at a time, so that a request with many does not hold up the others."""
        pngs, size = {}, 0
        for image, count in parsed.images.items():
            with self._lock:  # What is cached does not queue behind other requests' new images.
                entry = self._cache.get(image)
            entry = entry or await asyncio.get_running_loop().run_in_executor(self._pool, self._entry, image)
            pngs[image] = entry.pngs
            if (size := size + count * sum(map(len, entry.pngs))) > most:
                raise TooLarge
        if not any(pngs.values()):
            return None
        return await asyncio.to_thread(_dumped, parsed.value, pngs)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _parsed(self, body: bytes) -> Parsed | None:
        images: list[Any] = []
        try:
            # Ollama takes invalid UTF-8 in the same way, and llama-server a byte order mark.
            value = json.loads(body.decode("utf-8-sig", "replace"))
            if not isinstance(value, dict) or (self._models and _untagged(value.get("model")) not in self._models):
                return None
            Rewriter(images.append).request(value)
        except (ValueError, RecursionError):
            return None
        counts = Counter(image for image in images if isinstance(image, str))
        return Parsed(value, counts) if counts else None


def _dumped(value: Mapping[str, Any], pngs: Mapping[str, Sequence[str]]) -> bytes:
    """Base64 needs no escapes. It is put in afterwards, as scanning it would hold the GIL, and so stall streams."""
    marker, texts = secrets.token_hex(16), list[str]()

    def placeholders(image: Any) -> list[str]:
        first = len(texts)
        texts.extend(pngs[image] if isinstance(image, str) else ())
        return [f"{marker}{index}{marker}" for index in range(first, len(texts))]

    pieces = json.dumps(Rewriter(placeholders).request(value)).split(marker)
    pieces[1::2] = (texts[int(index)] for index in pieces[1::2])
    return "".join(pieces).encode()


def _untagged(model: object) -> str:
    """Ollama ignores case, and takes the tag `latest` where none is given."""
    return str(model).lower().removesuffix(":latest")
