"""Reads TOML as editors save it, and writes the little of it that a lock needs."""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlmconv.core.errors import LockError
from vlmconv.core.files import decode_text
from vlmconv.core.text import printable


def read_toml(path: Path, fix: str) -> dict[str, Any]:
    """`fix` ends the message about a file that cannot be parsed."""
    try:
        text = decode_text(path.read_bytes())
        if marker := re.search(r"^(<{7}|>{7})( |\r?$)", text, re.MULTILINE):
            line = text.count("\n", 0, marker.start()) + 1
            raise LockError(f"{path} has merge conflict markers at line {line}. Resolve the merge. {fix}")
        return tomllib.loads(text)
    except OSError as error:
        raise LockError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise LockError(f"{path} is not valid TOML: {printable(str(error))}. {fix}") from error


def table_lines(path: tuple[str, ...], table: Mapping[str, str | int]) -> list[str]:
    header = f"[{'.'.join(map(_key, path))}]"
    return ["", header, *(f"{_key(key)} = {_value(value)}" for key, value in table.items())]


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _value(key)


def _value(value: str | int) -> str:
    if isinstance(value, str) and '"' in value and "'" not in value and value.isprintable():
        return f"'{value}'"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
