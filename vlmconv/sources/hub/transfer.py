"""GET requests that end in the right bytes or a clear error.

The session and the token are huggingface_hub's. The retry loop is not: its own cannot resume a body,
logs each attempt, and closes the connections of other threads.
"""

import logging
import re
import threading
import time
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from functools import cached_property
from http import HTTPStatus, client
from typing import TypeVar

import numpy as np
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]  # Public, but exported lazily.

from vlmconv.core.errors import SourceError
from vlmconv.core.tensor import Bytes
from vlmconv.core.text import printable, quoted
from vlmconv.sources.hub import session
from vlmconv.sources.hub.session import Answer
from vlmconv.sources.limits import CONFIG, MIB

T = TypeVar("T")

#: Seconds to wait after each failure in a row; one more failure ends the transfer.
PAUSES = (0.5, 1.0, 2.0, 4.0)
#: The hub counts requests in windows of five minutes.
LONGEST_PAUSE = 310.0
#: How much of an unwanted start of a file is read through when a server ignores the range.
_LONGEST_SKIP = 8 * MIB
#: A broken body that brought this much counts as progress, so a long transfer over a bad line goes on.
_PROGRESS = 4096
_TRANSIENT = {408, 425, 429, *range(500, 600)}


class MissingRevisionError(SourceError):
    pass


class NoSuchRouteError(SourceError):
    """The server gave none of the hub's reasons, as a mirror does for a part of the API that it lacks."""


class _TransientError(Exception):
    def __init__(self, cause: str, pause: float = 0, is_limit: bool = False) -> None:
        super().__init__(cause)
        self.pause, self.is_limit = pause, is_limit


class Client:
    def __init__(self, repository: str, revision: str) -> None:
        self._repository, self._revision = repository, revision
        #: Until when a wait has been announced, so that several connections announce it once.
        self._announced = 0.0
        self._announcing = threading.Lock()

    @cached_property
    def _headers(self) -> dict[str, str]:
        headers = {**build_hf_headers(library_name="vlmconv"), "Accept-Encoding": "identity"}
        if not all(value.isascii() and value.isprintable() for value in headers.values()):
            raise SourceError("the Hugging Face token has characters that no token has. Log in again: `hf auth login`")
        return headers

    def page(self, url: str, what: str) -> tuple[bytes, str]:
        """An answer of the API, and the query for its next page. The host is not the answer's to choose."""
        limit = CONFIG.size

        def receive(answer: Answer) -> tuple[bytes, str]:
            body = bytearray()
            for piece in answer.body:
                body += piece
                if len(body) > limit:
                    raise SourceError(f"{what} is larger than {limit // MIB} MiB, which is the limit")
            return bytes(body), answer.next_page.partition("?")[2]

        return self._retry(lambda: self._get(url, what, {}, receive), what, threading.Event(), lambda: 0)

    def size(self, url: str, what: str) -> int:
        """Of a file that is listed without one."""

        def receive(answer: Answer) -> int:
            name = "Content-Range" if answer.status == HTTPStatus.PARTIAL_CONTENT else "Content-Length"
            if not (match := re.search(r"(?:^|/)([0-9]{1,19})$", answer.headers.get(name, ""))):
                raise SourceError(f"the server tells no size for {what}. Run `hf download {self._repository}` first")
            return int(match[1])

        return self._retry(
            lambda: self._get(url, what, {"Range": "bytes=0-0"}, receive), what, threading.Event(), lambda: 0
        )

    def range(self, url: str, what: str, start: int, stop: int, size: int, cancel: threading.Event) -> Bytes:
        """Bytes `start` to `stop` of a file of `size` bytes. Each retry asks only for what is still absent."""
        buffer = np.empty(stop - start, np.uint8)
        position = start

        def receive(answer: Answer) -> Bytes:
            nonlocal position
            skip = _unwanted(answer, position, size, self._repository)
            for piece in answer.body:
                wanted = memoryview(piece)[skip:][: stop - position]
                skip = max(skip - len(piece), 0)
                buffer.data[position - start : position - start + len(wanted)] = wanted
                position += len(wanted)
                # A partial answer is read to its end, which lets the connection be used again.
                if cancel.is_set() or (position == stop and len(wanted) < len(piece)):
                    break
            if position < stop:
                raise _TransientError("the answer ended early")
            return buffer

        def attempt() -> Bytes:
            headers = {} if (position, stop) == (0, size) else {"Range": f"bytes={position}-{stop - 1}"}
            return self._get(url, what, headers, receive) if position < stop else buffer

        return self._retry(attempt, what, cancel, lambda: position)

    def _get(self, url: str, what: str, headers: dict[str, str], receive: Callable[[Answer], T]) -> T:
        try:
            with session.get(url, self._headers | headers, constants.HF_HUB_DOWNLOAD_TIMEOUT) as answer:
                if not 200 <= answer.status < 300:
                    raise self._refusal(answer, what)
                return receive(answer)
        except session.FAILED as error:
            raise _failure(error, what) from None
        except errors.OfflineModeIsEnabled:
            raise SourceError(f"{what} is not in the cache, and HF_HUB_OFFLINE is set. Unset it") from None

    def _refusal(self, answer: Answer, what: str) -> Exception:
        repository, status, said = self._repository, answer.status, server_words(answer.headers)
        code, message = (answer.headers.get(name, "") for name in ("X-Error-Code", "X-Error-Message"))
        phrase = f"HTTP {status} {client.responses.get(status, '')}".strip()
        log_in = "log in with `hf auth login` or set HF_TOKEN"
        if status in _TRANSIENT:
            return _TransientError(phrase + said, _asked_pause(answer), status == HTTPStatus.TOO_MANY_REQUESTS)
        if status == HTTPStatus.FORBIDDEN and answer.redirected and not code:
            # A signed address expires. Each attempt starts at the hub, which signs a new one.
            return _TransientError(f"{phrase} from the storage that the hub redirects to{said}")
        if code == "GatedRepo":
            text = f"{repository} is gated. Accept its terms at {constants.ENDPOINT}/{repository}, then {log_in}"
        elif code == "RevisionNotFound":
            text = f"{repository} has no branch, tag or commit {quoted(self._revision)}. Check --revision"
            return MissingRevisionError(text + said)
        elif code == "EntryNotFound":
            text = f"{what} is missing on the hub"
        elif "resource is disabled" in message:
            text = f"{repository} has been disabled on the hub"
        elif "Invalid credentials" in message:
            text = f"the hub rejected the token. To replace it, {log_in}"
        elif status in (401, 404) or (status == 403 and (code == "RepoNotFound" or not message)):
            text = (
                f"{repository} is not a folder here, and the hub has no such model or does not let you read it "
                f"(HTTP {status}). Check the spelling; if it is private, {log_in}"
            )
        else:
            text = f"the hub refused {what} with HTTP {status}"
        return (NoSuchRouteError if status in (400, 404, 405) and not code else SourceError)(text + said)

    def _retry(self, attempt: Callable[[], T], what: str, cancel: threading.Event, position: Callable[[], int]) -> T:
        failures = 0
        while True:
            before = position()
            try:
                return attempt()
            except _TransientError as error:
                failures = 1 if position() - before >= _PROGRESS else failures + 1
                if error.pause > LONGEST_PAUSE:
                    raise SourceError(
                        f"cannot fetch {what}: {error}, and the hub asks to wait {error.pause:.0f} s. Try again then"
                    ) from None
                if failures > len(PAUSES):
                    raise SourceError(f"cannot fetch {what}, tried {failures} times: {error}") from None
                pause = max(PAUSES[failures - 1], error.pause)
                if error.is_limit or error.pause > 0:
                    self._announce(pause, str(error))
                if cancel.wait(pause):
                    raise SourceError(f"fetching {what} was cancelled") from None

    def _announce(self, pause: float, cause: str) -> None:
        with self._announcing:
            if time.monotonic() >= self._announced:
                self._announced = time.monotonic() + pause
                logging.getLogger(__name__).warning("waiting %.3g s for the hub, which answers %s", pause, cause)


def server_words(headers: Mapping[str, str]) -> str:
    """The server's own explanation, to end a message with."""
    message = headers.get("X-Error-Message")
    return f" (the hub says: {quoted(message, 400)})" if message else ""


def _failure(error: Exception, what: str) -> Exception:
    """The library's own text is left out, since it may hold a signed address."""
    chain: list[BaseException] = [error]
    while cause := chain[-1].__cause__ or chain[-1].__context__:
        chain.append(cause)
    # requests wraps the error that tells the kind.
    kinds = (error, *error.args[:1])
    if any(isinstance(kind, session.TIMED_OUT) for kind in kinds):
        seconds = constants.HF_HUB_DOWNLOAD_TIMEOUT
        return _TransientError(f"no answer for {seconds} s (HF_HUB_DOWNLOAD_TIMEOUT sets this time)")
    if any(isinstance(kind, session.NOT_CONNECTED) for kind in kinds):
        reasons = (each for each in chain if isinstance(each, OSError) and not isinstance(each, session.FAILED))
        return _TransientError(f"cannot connect ({printable(str(next(reasons, type(error).__name__)))})")
    if isinstance(error, session.MISADDRESSED):
        return SourceError(f"cannot fetch {what}: {type(error).__name__}. Check HF_ENDPOINT")
    return _TransientError(f"the connection broke ({type(error).__name__})")


def _unwanted(answer: Answer, position: int, size: int, repository: str) -> int:
    """How many bytes of the body come before `position`."""
    if answer.status == HTTPStatus.PARTIAL_CONTENT:
        match = re.fullmatch(r"bytes (\d{1,19})-\d+/(\d{1,19}|\*)", answer.headers.get("Content-Range", ""))
        if not match or int(match[1]) != position or match[2] not in ("*", str(size)):
            raise _TransientError("the answer holds another range than was asked for")
        return 0
    length = answer.headers.get("Content-Length", str(size))
    if length != str(size) and "Content-Encoding" not in answer.headers:
        raise _TransientError(f"the answer has {printable(length)} bytes, but the file is listed with {size}")
    if position > _LONGEST_SKIP:
        raise _TransientError(f"the server ignores range requests. Run `hf download {repository}` first")
    return position


def _asked_pause(answer: Answer) -> float:
    value = answer.headers.get("Retry-After", "").strip()
    if value.isascii() and value.isdigit():
        return float(value)
    try:
        return parsedate_to_datetime(value).timestamp() - time.time()
    except (ValueError, OverflowError):
        # No requests remain, and the count starts again in t seconds.
        limit = re.search(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*([0-9]{1,9})", answer.headers.get("RateLimit", ""))
        return int(limit[1]) if limit else 0
