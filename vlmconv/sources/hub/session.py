"""huggingface_hub's own HTTP session, with the proxies and certificates that the user gave it.

It is one of requests up to 0.36, of httpx in 1.x, and since then of the library that huggingface_hub exports as httpx.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from itertools import islice
from typing import Any
from urllib.parse import urljoin, urlsplit

import huggingface_hub
from huggingface_hub import utils

_USES_REQUESTS = huggingface_hub.__version__.startswith("0.")
#: requests drops what it has of a piece when the connection breaks, so a piece is no more than counts as progress.
_PIECE = 4096

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 20
HUB_ORIGINS = ("https://huggingface.co", "https://hf.co")


class RedirectError(Exception):
    """Redirects lead in a circle, or to no address."""


Errors = tuple[type[Exception], ...]
#: The library's errors: of any kind, for silence, for a connection that was never made, and for a bad address.
FAILED: Errors
TIMED_OUT: Errors
NOT_CONNECTED: Errors
MISADDRESSED: Errors

if _USES_REQUESTS:
    _requests, _urllib3 = import_module("requests.exceptions"), import_module("urllib3.exceptions")
    FAILED = (_requests.RequestException, RedirectError)
    TIMED_OUT = (_requests.Timeout, _urllib3.ReadTimeoutError)
    NOT_CONNECTED = (_urllib3.MaxRetryError,)
    MISADDRESSED = (_requests.MissingSchema, _requests.InvalidSchema, _requests.InvalidURL, RedirectError)
else:
    _httpx = getattr(utils, "httpx", None) or import_module("httpx")
    FAILED = (_httpx.HTTPError, _httpx.InvalidURL, RedirectError)
    TIMED_OUT = (_httpx.TimeoutException,)
    NOT_CONNECTED = (_httpx.ConnectError,)
    MISADDRESSED = (_httpx.UnsupportedProtocol, _httpx.InvalidURL, RedirectError)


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
    """Follows redirects. The token goes only to the first origin and to the hub itself, where a mirror may send us."""
    session: Any = huggingface_hub.get_session()
    trusted = {_origin(url), ("https", _origin(url)[1]), *map(_origin, HUB_ORIGINS)}
    anonymous = {name: value for name, value in headers.items() if name.lower() != "authorization"}
    for hop in range(_MOST_REDIRECTS):
        sent = headers if _origin(url) in trusted else anonymous
        if _USES_REQUESTS:
            request = session.get(url, headers=sent, timeout=timeout, stream=True, allow_redirects=False)
        else:
            request = session.stream("GET", url, headers=sent, timeout=timeout, follow_redirects=False)
        with request as response:
            body = response.iter_content(_PIECE) if _USES_REQUESTS else response.iter_bytes()
            if response.status_code not in _REDIRECTS or "Location" not in response.headers:
                next_page = response.links.get("next", {}).get("url", "")
                yield Answer(response.status_code, response.headers, body, hop > 0, next_page)
                return
            for _ in islice(body, 4):  # Reading a short body to its end lets the connection be used again.
                pass
            try:
                url = urljoin(url, response.headers["Location"])
            except ValueError:
                break
    raise RedirectError


def _origin(url: str) -> tuple[str, str]:
    scheme, host = urlsplit(url)[:2]
    return scheme, host.rpartition("@")[2].lower().removesuffix({"http": ":80", "https": ":443"}.get(scheme, ""))
