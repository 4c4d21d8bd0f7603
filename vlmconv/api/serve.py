"""`serve`: a proxy that preprocesses every image on its way to llama-server or Ollama."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self, Unpack

from vlmconv.api.preprocessor import Preprocessor
from vlmconv.core.errors import UsageError
from vlmconv.core.extras import require_extra
from vlmconv.core.text import quoted
from vlmconv.exporting.layout import read_folder
from vlmconv.exporting.needs import Needs, folder_needs, server_flags
from vlmconv.pipeline.opening import Source
from vlmconv.pipeline.options import Location, SourceOptions, check_options, texts
from vlmconv.preprocessing.geometry import Geometry
from vlmconv.preprocessing.messages import original_of
from vlmconv.preprocessing.pieces import OVERVIEW, RESIZED_TWICE
from vlmconv.preprocessing.preparing import encoded
from vlmconv.preprocessing.shaping import flags_for_any, shape
from vlmconv.projectors.graphs.dynamic import Dynamic
from vlmconv.quant.policy import parse_size
from vlmconv.serving.addresses import HOST, PORT, checked_url, is_own, is_public, listening, url_of
from vlmconv.serving.llama_server import LlamaServer, check_flags, find_program, has_key
from vlmconv.writing.pieces import worker_count

#: The first is llama-server's own limit.
MAX_BODY, CACHE_SIZE = "100MiB", "256MiB"


@dataclass(frozen=True)
class Server:
    """A running proxy. `close`, the end of a `with` block or Python's exit stops it and its llama-server."""

    url: str
    upstream: str
    #: Whether `serve` started the upstream.
    started: bool
    file: Path
    family: str
    #: The flags of llama-server that the model needs.
    flags: tuple[str, ...]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    _running: ExitStack = field(repr=False, compare=False)
    _child: LlamaServer | None = field(repr=False, compare=False)
    _closed: threading.Event = field(default_factory=threading.Event, repr=False, compare=False)

    def wait(self) -> None:
        """Block until it is closed. Raises `RunError` if its llama-server ends first."""
        while not self._closed.is_set():
            if self._child:
                self._child.check()
            time.sleep(0.2)  # Windows does not interrupt a wait for a lock.

    def close(self) -> None:
        self._closed.set()
        atexit.unregister(self.close)
        self._running.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve(
    path: Location,
    *,
    upstream: str | None = None,
    llama_cpp: Location | None = None,
    host: str = HOST,
    port: int = PORT,
    flags: Sequence[str] = (),
    source: Source | None = None,
    background: str | Sequence[int] | None = None,
    model: str | Sequence[str] = (),
    pass_links: bool = False,
    max_body: int | str = MAX_BODY,
    cache_size: int | str = CACHE_SIZE,
    threads: int | None = None,
    log: Callable[[str], None] | None = None,
    **options: Unpack[SourceOptions],
) -> Server:
    """Start the proxy on a thread of its own, and return once it answers.

    `path` is an exported folder, on which llama-server is started with `flags`; `log` gets its warnings and errors.
    With `upstream`, nothing is started, and `path` may be an mmproj.
    """
    require_extra("serve", "serving", "aiohttp", "cachetools")
    from vlmconv.serving.images import Images
    from vlmconv.serving.proxy import proxying

    check_options(options, SourceOptions.__optional_keys__)
    folder = Path(os.path.abspath(os.path.expanduser(path)))
    if upstream is None and not folder.is_dir():
        raise UsageError(f"{path} is not a folder from `vlmconv export`; for an mmproj, add --upstream URL")
    if upstream is not None and (flags or llama_cpp):
        raise UsageError("with --upstream nothing is started, so leave out --llama-cpp and the flags after --")
    if isinstance(flags, str):
        raise UsageError(f"flags must be a list of words, such as {flags.split()}")
    url = None if upstream is None else checked_url(upstream)
    most, kept = _size("--max-body", max_body, 1), _size("--cache-size", cache_size, 0)
    exported = read_folder(folder) if folder.is_dir() else None
    needs = folder_needs(exported) if exported and exported.text_model and url is None else None
    # A folder for audio alone has nothing to preprocess, and is served all the same.
    sees = needs is None or needs.graphs[0].modality == "vision"
    preprocessor = Preprocessor(path, source, background=background, **options) if sees else None
    geometry, child = preprocessor.geometry if preprocessor else None, None

    def encode(image: str) -> Sequence[str]:
        fix = "start vlmconv serve with --pass-links"
        return encoded(geometry, original_of(image, pass_links, fix)) if geometry else ()

    with ExitStack() as running:
        listener = running.enter_context(listening(host, port))
        public = is_public(listener)
        if url is None:
            assert exported
            check_flags(flags, public=public)
            needed = server_flags(exported, _behind_the_proxy(needs, geometry) if needs and geometry else needs)
            command = [find_program(llama_cpp), *needed, *flags]
            child = running.enter_context(closing(LlamaServer(command, log or (lambda line: None))))
            child.wait_until_ready()
            url = child.url
        elif is_own(url, listener):
            raise UsageError(f"--upstream {url} is the proxy's own address; choose another --port")
        else:
            needed = " ".join(preprocessor.flags if preprocessor else ()).split()
        images = running.enter_context(closing(Images(encode, texts(model), kept, worker_count(threads))))
        running.enter_context(proxying(listener, url, images, most))
        warnings = list(_remaining(geometry)) if geometry else []
        if public and not (child and has_key(flags)):
            warnings.append(f"anyone who reaches {host} can use the server, unless it requires an API key")
        server = Server(
            url=url_of(listener),
            upstream=url,
            started=child is not None,
            file=exported.mmproj if exported else folder,
            family=preprocessor.family if preprocessor else needs.graphs[0].family if needs else "",
            flags=tuple(needed),
            warnings=tuple(warnings),
            notes=preprocessor.notes if preprocessor else (),
            _running=running.pop_all(),
            _child=child,
        )
    atexit.register(server.close)
    return server


def _behind_the_proxy(needs: Needs, geometry: Geometry) -> Needs:
    """A processor's rounding may pass its own limits, and llama.cpp would then resize the result again."""
    wanted, graph = flags_for_any(geometry), needs.graphs[0]
    if not isinstance(graph, Dynamic) or not (wanted.min_tokens or wanted.max_tokens):
        return needs
    least, most = needs.image_tokens or (pixels // graph.step**2 for pixels in graph.limits)
    is_cut_to_context = geometry.token_limits is not None and most < geometry.token_limits[1]
    most = most if is_cut_to_context else max(most, wanted.max_tokens or most)
    return replace(needs, image_tokens=(min(least, wanted.min_tokens or least), most))


def _remaining(geometry: Geometry) -> Iterator[str]:
    for left in shape(geometry, (3000, 2000)).remains:
        if left not in (OVERVIEW, RESIZED_TWICE):  # These leave an error below 0.01.
            yield f"preprocessing does not fix this: {left.explanation}. {left.cure}".rstrip()


def _size(flag: str, size: int | str, least: int) -> int:
    with suppress(UsageError):
        if (count := parse_size(size)) >= least:
            return count
    raise UsageError(f"{flag} is {quoted(size)}; give bytes, or a size such as 64M or 1GiB")
