"""Runs a chat template as transformers does, with a cap on its time, memory and output."""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlmconv.core.errors import RunError, SourceError
from vlmconv.core.text import printable

SECONDS, MOST_CHARACTERS, MEMORY = 8, 1 << 20, 256 << 20


@dataclass(frozen=True)
class Failure:
    """The template raised an error, as many do for a conversation that they do not take."""

    reason: str
    #: It does not compile, and so fails for every conversation.
    is_syntax: bool = False


def render(template: str, requests: Sequence[Mapping[str, Any]], where: str) -> list[str | Failure]:
    """One prompt for each set of variables, such as `messages` and `bos_token`. `now` is an ISO date to pretend.

    Each call starts a process, so ask for all prompts at once. Beyond a limit it raises SourceError, naming `where`
    the template is from.
    """
    limits = {"seconds": SECONDS, "characters": MOST_CHARACTERS, "memory": MEMORY}
    request = {"template": template, "requests": requests, **limits}
    command = [sys.executable, "-P", str(Path(__file__).with_name("_render.py"))]
    done = subprocess.run(command, input=json.dumps(request).encode(), capture_output=True)
    if done.stderr.startswith(b"Timeout"):
        raise _beyond_limit(where, f"runs for more than {SECONDS} s")
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RunError(f"cannot render the chat template of {where}: {printable(last[:300]) or 'its process crashed'}")
    results = json.loads(done.stdout)
    if any("limit" in result for result in results):
        raise _beyond_limit(where, f"gives more than {MOST_CHARACTERS:,} characters or needs {MEMORY >> 20} MiB")
    return [each["text"] if "text" in each else Failure(each["error"], "syntax" in each) for each in results]


def _beyond_limit(where: str, fault: str) -> SourceError:
    return SourceError(
        f"the chat template of {where} {fault} on a short conversation, so no server could use it. Replace it with "
        "the model's published template"
    )
