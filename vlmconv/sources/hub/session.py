"""huggingface_hub's own HTTP session, with the proxies and certificates that the user gave it.

It is one of requests up to 0.36, of httpx in 1.x, and since then of the library that huggingface_hub exports as httpx.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import huggingface_hub
from huggingface_hub import utils

_USES_REQUESTS = huggingface_hub.__version__.startswith("0.")
#: requests drops what it has of a piece when the connection breaks, so a piece is no more than counts as progress.
_PIECE = 4096

Errors = tuple[type[Exception], ...]
#: The library's errors: of any kind, for silence, for a connection that was never made, and for a bad address.
FAILED: Errors
TIMED_OUT: Errors
NOT_CONNECTED: Errors
MISADDRESSED: Errors

if _USES_REQUESTS:
    _requests, _urllib3 = import_module("requests.exceptions"), import_module("urllib3.exceptions")
    FAILED = (_requests.RequestException,)
    TIMED_OUT = (_requests.Timeout, _urllib3.ReadTimeoutError)
    NOT_CONNECTED = (_urllib3.MaxRetryError,)
    MISADDRESSED = (_requests.MissingSchema, _requests.InvalidSchema, _requests.InvalidURL, _requests.TooManyRedirects)
else:
    _httpx = getattr(utils, "httpx", None) or import_module("httpx")
    FAILED = (_httpx.HTTPError, _httpx.InvalidURL)
    TIMED_OUT = (_httpx.TimeoutException,)
    NOT_CONNECTED = (_httpx.ConnectError,)
    MISADDRESSED = (_httpx.UnsupportedProtocol, _httpx.InvalidURL, _httpx.TooManyRedirects)


@dataclass(frozen=True)
class Answer:
    status: int
    headers: Mapping[str, str]
    body: Iterator[bytes]
    redirected: bool
    #: The address of the next page, if any.
    next_page: str


@contextmanager
def get(url: str, headers: Mapping[str, str], timeout: float) -> Iterator[Answer]:
    """Follows redirects, and drops the token where one leaves the origin."""
    session: Any = huggingface_hub.get_session()
    if _USES_REQUESTS:
        request = session.get(url, headers=headers, timeout=timeout, stream=True)
    else:
        request = session.stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True)
    with request as response:
        body = response.iter_content(_PIECE) if _USES_REQUESTS else response.iter_bytes()
        next_page = response.links.get("next", {}).get("url", "")
        yield Answer(response.status_code, response.headers, body, bool(response.history), next_page)
