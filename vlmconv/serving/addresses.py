"""Where the proxy listens, and where its upstream is."""

import ipaddress
import socket
from urllib.parse import urlsplit

from vlmconv.core.errors import UsageError

HOST, PORT = "127.0.0.1", 8080


def checked_url(upstream: str) -> str:
    """Its text is never quoted, as it may hold a credential."""
    try:
        parts = urlsplit(upstream if "://" in upstream else f"http://{upstream}")
        is_plain = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_plain = False
    if not is_plain or parts.query or parts.fragment:
        raise UsageError("--upstream must be a server's address, such as http://127.0.0.1:11434")
    if "@" in parts.netloc:
        raise UsageError("--upstream holds a credential, which would let in every client; have each send its own")
    return parts.geturl().rstrip("/").removesuffix("/v1")  # Clients add /v1 themselves.


def is_own(url: str, listener: socket.socket) -> bool:
    parts = urlsplit(url)
    return parts.port == listener.getsockname()[1] and parts.hostname in ("localhost", "127.0.0.1", "::1", "0.0.0.0")


def listening(host: str, port: int) -> socket.socket:
    if not host.strip():  # An unset shell variable must not open every address.
        raise UsageError(f"--host is empty; give an address, such as {HOST}")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host.strip("[]"), port), family=family, backlog=512)
    except (OSError, OverflowError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot listen on {host}:{port} ({reason}); choose another --port or --host") from None


def url_of(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def is_public(listener: socket.socket) -> bool:
    return not ipaddress.ip_address(listener.getsockname()[0]).is_loopback
