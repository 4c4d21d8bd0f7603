"""How much more memory this process can have."""

from contextlib import suppress
from pathlib import Path

import psutil

#: A container's limit, in cgroups version 2 and 1.
_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_memory() -> int:
    available: int = psutil.virtual_memory().available
    for path in _LIMITS:
        with suppress(OSError, ValueError):
            available = min(available, int(Path(path).read_text()) - psutil.Process().memory_info().rss)
    return available
