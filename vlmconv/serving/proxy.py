"""The reverse proxy. It changes images and nothing else.

Host, Origin and credentials reach the upstream as the client sent them, so its own checks decide who gets in.
"""

import asyncio
import logging
import socket
import threading
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from vlmconv.core.errors import MissingExtraError, UsageError
from vlmconv.core.text import size_text
from vlmconv.serving.images import Images, TooLarge
from vlmconv.serving.routes import error_body, takes_images

#: These concern one connection (RFC 9110, 7.6.1).
_HOP_BY_HOP = {"connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade"}
#: aiohttp has answered the first, and decompressed the body.
_OF_THE_BODY = ("Expect", "Content-Encoding", "Content-Length")
#: On the body of a request to llama-server.
SERVER_LIMIT = 100 * 2**20
_REFUSED = (401, 403)
_CONNECT_SECONDS = 10
_LARGE_BODY = 2**20

_log = logging.getLogger("vlmconv")
#: aiohttp's own log quotes the lines of a malformed request, which may hold credentials.
_silent = logging.Logger("vlmconv.http")
_silent.disabled = True


@contextmanager
def proxying(listener: socket.socket, upstream: str, images: Images, max_body: int) -> Iterator[None]:
    """Serve on `listener` during the block, in an event loop on a thread of its own."""
    loop, stack, service = asyncio.new_event_loop(), AsyncExitStack(), _service(listener, upstream, images, max_body)
    thread = threading.Thread(target=loop.run_forever, name="vlmconv-proxy", daemon=True)
    thread.start()
    try:
        asyncio.run_coroutine_threadsafe(stack.enter_async_context(service), loop).result()
        yield
    finally:
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@asynccontextmanager
async def _service(listener: socket.socket, upstream: str, images: Images, max_body: int) -> AsyncIterator[None]:
    session = aiohttp.ClientSession(
        # llama-server closes idle connections, and a request that met one could not safely be sent again.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
    )
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", _Proxy(session, upstream, images, max_body).handle)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, logger=_silent, shutdown_timeout=0.2)
    async with session:
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            yield
        finally:
            await runner.cleanup()


@dataclass(frozen=True)
class _Proxy:
    session: aiohttp.ClientSession
    upstream: str
    images: Images
    max_body: int

    async def handle(self, request: web.Request) -> web.StreamResponse:
        """A client that disconnects cancels this, which closes the upstream's connection and so ends its work."""
        try:
            if request.headers.get("Upgrade", "").lower() == "websocket":
                return await self._websocket(request)
            if takes_images(request.method, request.path):
                return await self._with_images(request)
            return await self._forward(request, request.content if request.body_exists else None)
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = error.os_error.strerror if isinstance(error, aiohttp.ClientConnectorError) else None
            return _error(request, 502, f"the server behind vlmconv does not answer ({cause or type(error).__name__})")
        except Exception as error:
            _log.warning("a request failed with %s. This is a fault in vlmconv", type(error).__name__)
            return _error(request, 500, f"{type(error).__name__} in vlmconv")

    async def _with_images(self, request: web.Request) -> web.StreamResponse:
        try:
            body = await _read(request, self.max_body)
        except web.RequestPayloadError:
            return _error(request, 400, "the request's body is not encoded as its headers say")
        if body is None:
            fix = "send smaller images, or raise --max-body"
            return _error(request, 413, f"the request is larger than {size_text(self.max_body)}; {fix}")
        if parsed := await self.images.parsed(body):
            # Nothing is decoded for a client whom the upstream would refuse. Its checks come before its routes.
            for method in ("HEAD", request.method):
                async with self._send(request, method, None) as answer:
                    if answer.status not in _REFUSED:
                        break
                    if method == request.method:
                        return await _relay(request, answer)
            try:
                body = await self.images.rewritten(parsed, most := max(self.max_body, SERVER_LIMIT)) or body
            except TooLarge:
                message = f"as PNGs, the images take more than {size_text(most)}; send fewer or smaller ones"
                return _error(request, 413, message, answer.headers)
            except (UsageError, MissingExtraError) as error:
                return _error(request, 400, str(error), answer.headers)
        return await self._forward(request, body)

    async def _forward(self, request: web.Request, body: bytes | aiohttp.StreamReader | None) -> web.StreamResponse:
        async with self._send(request, request.method, body) as answer:
            return await _relay(request, answer)

    def _send(
        self, request: web.Request, method: str, body: bytes | aiohttp.StreamReader | None
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        headers = _end_to_end(request.headers, *_OF_THE_BODY)
        is_as_sent = isinstance(body, aiohttp.StreamReader) and "Content-Encoding" not in request.headers
        if is_as_sent and request.content_length is not None:
            headers["Content-Length"] = str(request.content_length)
        data: object = body
        if isinstance(body, bytes) and len(body) > _LARGE_BODY:
            headers["Content-Length"], data = str(len(body)), _in_pieces(body)
        return self.session.request(method, self._url(request), headers=headers, data=data, allow_redirects=False)

    def _url(self, request: web.Request) -> URL:
        """Of the request's target only the path and the query count, so it cannot name another host."""
        return URL(self.upstream + request.rel_url.raw_path_qs, encoded=True)

    async def _websocket(self, request: web.Request) -> web.StreamResponse:
        """For llama-server's /v1/realtime, which takes only audio."""
        handshake = [name for name in request.headers if name.lower().startswith("sec-websocket-")]
        offered = [name.strip() for name in request.headers.get("Sec-WebSocket-Protocol", "").split(",") if name]
        headers = _end_to_end(request.headers, *handshake)
        try:
            theirs = await self.session.ws_connect(
                self._url(request), headers=headers, protocols=offered, max_msg_size=self.max_body
            )
        except aiohttp.WSServerHandshakeError as error:
            return _error(request, max(error.status, 400), "the server behind vlmconv refused the WebSocket")
        ours = web.WebSocketResponse(protocols=[theirs.protocol or ""], max_msg_size=self.max_body)
        async with theirs, asyncio.TaskGroup() as group:
            await ours.prepare(request)
            group.create_task(_pump(theirs, ours))
            await _pump(ours, theirs)
        return ours


_WebSocket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def _pump(source: _WebSocket, sink: _WebSocket) -> None:
    with suppress(ConnectionError):
        async for message in source:
            if isinstance(message.data, str):
                await sink.send_str(message.data)
            elif isinstance(message.data, bytes):
                await sink.send_bytes(message.data)
    await sink.close()


async def _read(request: web.Request, most: int) -> bytes | None:
    """None if it is too large. `request.read` copies a body twice on the way."""
    chunks, size = [], 0
    if (request.content_length or 0) > most:
        return None
    async for chunk in request.content.iter_any():
        if (size := size + len(chunk)) > most:
            return None
        chunks.append(chunk)
    return b"".join(chunks)


async def _in_pieces(body: bytes) -> AsyncIterator[memoryview]:
    """So that other connections get their turn, and the transport need not keep a copy."""
    for start in range(0, len(body), _LARGE_BODY):
        yield memoryview(body)[start : start + _LARGE_BODY]


async def _relay(request: web.Request, answer: aiohttp.ClientResponse) -> web.StreamResponse:
    response = web.StreamResponse(status=answer.status, reason=answer.reason, headers=_end_to_end(answer.headers))
    try:
        await response.prepare(request)
        async for chunk in answer.content.iter_any():
            await response.write(chunk)
    except (aiohttp.ClientError, ConnectionError):
        if request.transport:  # A clean end would pass half an answer off as a whole one.
            request.transport.close()
    return response


def _end_to_end(headers: Mapping[str, str], *others: str) -> CIMultiDict[str]:
    """Headers that `Connection` names are kept: a client could otherwise strip its Origin, or a gateway's header."""
    dropped = _HOP_BY_HOP | {name.lower() for name in others}
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in dropped)


def _error(request: web.Request, status: int, message: str, upstream: Mapping[str, str] | None = None) -> web.Response:
    """With the upstream's CORS headers, where they are known, so that a page which it trusts can read the message."""
    cors = {name: value for name, value in (upstream or {}).items() if name.lower().startswith("access-control-")}
    return web.json_response(error_body(request.path, status, message), status=status, headers=cors)
