"""Puts a tool's output into a page, between the two comments that carry the tool's name."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).parent.parent


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in (header, ["---"] * len(header), *rows)]
    return "\n".join(f"| {line} |" for line in lines)


def fill_in(page: str, name: str, text: str) -> None:
    path = ROOT / page
    start, end = f"<!-- {name} -->\n", f"<!-- end of {name} -->"
    pattern = f"{re.escape(start)}.*?{re.escape(end)}"
    filled, count = re.subn(pattern, lambda _: f"{start}{text}\n{end}", path.read_text("utf-8"), flags=re.DOTALL)
    if count != 1:
        raise SystemExit(f"{page} must hold the comments {start.strip()} and {end} once")
    path.write_text(filled, "utf-8")
