"""GET requests that end in the right bytes or a clear error.

The client, the token and the meaning of each status are huggingface_hub's. The retry loop is not: its own cannot
resume a body, logs each attempt, and closes the connections of other threads.
"""

import re
import threading
import time
from collections.abc import Callable
from email.utils import parsedate_to_datetime
from typing import TypeVar

import numpy as np
from huggingface_hub import constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]  # Public, but exported lazily.
    build_hf_headers,
    get_session,
    hf_raise_for_status,
    httpx,
    parse_ratelimit_headers,
)

from vlmconv.errors import SourceError
from vlmconv.sources.limits import CONFIG, MIB
from vlmconv.tensor import Bytes
from vlmconv.text import printable, quoted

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


class UnreachableError(SourceError):
    """The hub gave no usable answer, as opposed to a refusal."""


class _TransientError(Exception):
    def __init__(self, cause: str, pause: float = 0) -> None:
        super().__init__(cause)
        self.pause = pause


class Client:
    def __init__(self, repository: str, revision: str) -> None:
        self._repository, self._revision = repository, revision
        self._headers = {**build_hf_headers(library_name="vlmconv"), "Accept-Encoding": "identity"}
        if not all(value.isascii() and value.isprintable() for value in self._headers.values()):
            raise SourceError("the Hugging Face token has characters that no token has. Log in again: `hf auth login`")

    def page(self, url: str, what: str) -> tuple[bytes, str]:
        """An answer of the API, and the query for its next page. The host is not the answer's to choose."""
        limit = CONFIG.size

        def receive(response: httpx.Response) -> tuple[bytes, str]:
            body = bytearray()
            for piece in response.iter_bytes():
                body += piece
                if len(body) > limit:
                    raise SourceError(f"{what} is larger than {limit // MIB} MiB, which is the limit")
            return bytes(body), response.links.get("next", {}).get("url", "").partition("?")[2]

        return _retry(lambda: self._get(url, what, {}, receive), what, threading.Event(), lambda: 0)

    def range(self, url: str, what: str, start: int, stop: int, size: int, cancel: threading.Event) -> Bytes:
        """Bytes `start` to `stop` of a file of `size` bytes. Each retry asks only for what is still absent."""
        buffer = np.empty(stop - start, np.uint8)
        position = start

        def receive(response: httpx.Response) -> Bytes:
            nonlocal position
            skip = _unwanted(response, position, size, self._repository)
            for piece in response.iter_bytes():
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

        return _retry(attempt, what, cancel, lambda: position)

    def _get(self, url: str, what: str, headers: dict[str, str], receive: Callable[[httpx.Response], T]) -> T:
        """The client drops the token when a redirect leaves the origin. No message quotes a signed URL."""
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        try:
            with get_session().stream(
                "GET", url, headers=self._headers | headers, timeout=timeout, follow_redirects=True
            ) as response:
                if response.status_code in _TRANSIENT:
                    status = f"HTTP {response.status_code} {printable(response.reason_phrase)}"
                    raise _TransientError(status, _asked_pause(response))
                if not response.is_success:
                    raise self._refusal(response, what)
                return receive(response)
        except httpx.TimeoutException:
            raise _TransientError(f"no answer for {timeout} s (HF_HUB_DOWNLOAD_TIMEOUT sets this time)") from None
        except httpx.ConnectError as error:
            raise _TransientError(f"cannot connect ({printable(str(error))})") from None
        except (httpx.UnsupportedProtocol, httpx.InvalidURL, httpx.TooManyRedirects) as error:
            raise SourceError(f"cannot fetch {what}: {type(error).__name__}. Check HF_ENDPOINT") from None
        except httpx.HTTPError as error:
            raise _TransientError(f"the connection broke ({type(error).__name__})") from None
        except errors.OfflineModeIsEnabled:
            raise SourceError(f"{what} is not in the cache, and HF_HUB_OFFLINE is set. Unset it") from None

    def _refusal(self, response: httpx.Response, what: str) -> SourceError:
        repository, status = self._repository, response.status_code
        log_in = "log in with `hf auth login` or set HF_TOKEN"
        try:
            hf_raise_for_status(response)
        except errors.GatedRepoError:
            page = f"{constants.ENDPOINT}/{repository}"
            return SourceError(f"{repository} is gated. Accept its terms at {page}, then {log_in}")
        except errors.RevisionNotFoundError:
            return SourceError(f"{repository} has no branch, tag or commit {quoted(self._revision)}. Check --revision")
        except errors.RemoteEntryNotFoundError:
            return SourceError(f"{what} is missing on the hub")
        except errors.DisabledRepoError:
            return SourceError(f"{repository} has been disabled on the hub")
        except (errors.HfHubHTTPError, httpx.HTTPError, httpx.StreamError):
            pass
        if "Invalid credentials" in response.headers.get("X-Error-Message", ""):
            return SourceError(f"the hub rejected the token. To replace it, {log_in}")
        if status in (401, 403, 404):
            return SourceError(
                f"{repository} is not a folder here, and the hub has no such model or does not let you read it "
                f"(HTTP {status}). Check the spelling; if it is private, {log_in}"
            )
        return SourceError(f"the hub refused {what} with HTTP {status}")


def _retry(attempt: Callable[[], T], what: str, cancel: threading.Event, position: Callable[[], int]) -> T:
    failures = 0
    while True:
        before = position()
        try:
            return attempt()
        except _TransientError as error:
            failures = 1 if position() - before >= _PROGRESS else failures + 1
            if error.pause > LONGEST_PAUSE:
                raise UnreachableError(
                    f"cannot fetch {what}: {error}, and the hub asks to wait {error.pause:.0f} s. Try again then"
                ) from None
            if failures > len(PAUSES):
                raise UnreachableError(f"cannot fetch {what}, tried {failures} times: {error}") from None
            if cancel.wait(max(PAUSES[failures - 1], error.pause)):
                raise SourceError(f"fetching {what} was cancelled") from None


def _unwanted(response: httpx.Response, position: int, size: int, repository: str) -> int:
    """How many bytes of the body come before `position`."""
    if response.status_code == httpx.codes.PARTIAL_CONTENT:
        match = re.fullmatch(r"bytes (\d{1,19})-\d+/(\d{1,19}|\*)", response.headers.get("Content-Range", ""))
        if not match or int(match[1]) != position or match[2] not in ("*", str(size)):
            raise _TransientError("the answer holds another range than was asked for")
        return 0
    length = response.headers.get("Content-Length", str(size))
    if length != str(size) and "Content-Encoding" not in response.headers:
        raise _TransientError(f"the answer has {printable(length)} bytes, but the file is listed with {size}")
    if position > _LONGEST_SKIP:
        raise _TransientError(f"the server ignores range requests. Run `hf download {repository}` first")
    return position


def _asked_pause(response: httpx.Response) -> float:
    value = response.headers.get("Retry-After", "").strip()
    if value.isascii() and value.isdigit():
        return float(value)
    try:
        return parsedate_to_datetime(value).timestamp() - time.time()
    except (ValueError, OverflowError):
        limit = parse_ratelimit_headers(response.headers)
        return limit.reset_in_seconds if limit and limit.remaining == 0 else 0
