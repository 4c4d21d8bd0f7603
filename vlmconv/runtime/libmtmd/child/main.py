"""The first request opens the files; each later one names a method of the session.

Whatever the libraries print goes to standard error.
"""

import os
import sys

from .channel import Channel, Refused, Unusable
from .chat import Chat
from .session import Session


def main() -> None:
    channel = Channel(sys.stdin.buffer, os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # An abort must not drop a core file in the user's folder.
    session = None
    while True:
        request, data = channel.receive()
        try:
            if session is None:
                session = (Chat if "lora" in request else Session)(channel, request)
                reply = session.describe()
            else:
                reply = getattr(session, request["method"])(request, data)
        except Refused as error:
            channel.send("refused", reason=str(error))
        except Unusable as error:
            channel.send("unusable", reason=str(error))
        else:
            channel.send("done", **reply)
