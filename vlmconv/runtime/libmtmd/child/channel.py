"""Each message, in either direction, is one line of JSON followed by as many raw bytes as its `size` says."""

import json
import os
from typing import IO, Any


class Refused(Exception):
    """The runtime reported a failure, and left the reason in its log."""


class Unusable(Exception):
    """This build of llama.cpp cannot do what was asked, whatever the file. The message says all."""


class Channel:
    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        self.requests, self.replies = requests, replies

    def receive(self) -> tuple[dict[str, Any], bytes]:
        line = self.requests.readline()
        if not line:
            os._exit(0)
        header = json.loads(line)
        return header, self.requests.read(header["size"])

    def send(self, event: str, payload: Any = b"", **fields: Any) -> None:
        self.replies.write(json.dumps({"event": event, "size": len(payload), **fields}).encode() + b"\n")
        self.replies.write(payload)
        self.replies.flush()
