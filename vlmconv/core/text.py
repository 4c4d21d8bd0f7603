"""Small helpers for messages."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """Escape whatever a terminal would act on, so that text from a file stays text on one line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode("ascii") for char in text)


def quoted(value: object, limit: int = 120) -> str:
    """A value from a file as it may stand in a message: escaped, and cut if long."""
    text = printable(repr(value))
    return text if len(text) <= limit else text[: limit - 3] + "..."


def nearest(word: str, known: Iterable[str], count: int = 3, cutoff: float = 0.6) -> list[str]:
    """The known words that are most like `word`, best first."""
    from difflib import get_close_matches

    return get_close_matches(word[:200], sorted(set(known)), count, cutoff)


def suggestion(word: str, known: Iterable[str]) -> str:
    """' Did you mean ...?' or nothing, to end a sentence with."""
    matches = nearest(word, known, 1)
    return f" Did you mean {quoted(matches[0])}?" if matches else ""


def some(items: Iterable[str], limit: int = 5) -> str:
    """A comma-separated list that stops after `limit` items."""
    listed = list(items)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(map(printable, listed[:limit])) + rest


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def plain_name(name: str, limit: int = 60) -> str:
    """A model's name as part of a file name."""
    return re.sub(r"[^\w.+-]+", "-", name).strip("-.")[:limit] or "model"


def shell_line(words: Iterable[object]) -> str:
    """A command as this system's shell takes it. cmd.exe knows only double quotes."""
    texts = list(map(str, words))
    if os.name == "nt":
        return " ".join(text if re.fullmatch(r"[\w@+=:./\\-]+", text) else f'"{text}"' for text in texts)
    return shlex.join(texts)


def size_text(size: float) -> str:
    """A byte count in powers of 1000."""
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size:.0f} B"


def shape_text(shape: Sequence[object]) -> str:
    return "[" + ", ".join(map(str, shape)) + "]"


def natural_key(name: str) -> list[str]:
    """A sort key that puts block 2 before block 10, whatever the locale."""
    parts = re.split(r"([0-9]+)", name)
    parts[1::2] = [digits.rjust(20, "0") for digits in parts[1::2]]
    return [*parts, "", name]
