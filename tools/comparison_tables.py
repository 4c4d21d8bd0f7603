"""The results of `tools.compare_converters`: their file, and the tables that are made from them."""

import json
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from enum import IntEnum
from pathlib import Path

import vlmconv
from tools.architectures import taken
from tools.generated_docs import markdown_table
from vlmconv.mmproj import upstream

#: Below this relative error, the rows that llama.cpp delivers count as the model's.
DELIVERED = 1e-2


class Rank(IntEnum):
    NO_FILE = 0
    DOES_NOT_RUN = 1
    NOT_PROVEN = 2
    RIGHT = 3


@dataclass(frozen=True)
class Outcome:
    """What became of one converter's file."""

    rank: int
    verdict: str
    #: The photographs' worst error as delivered, without and with `preprocess`: a number, or words.
    delivered: float | str = ""
    preprocessed: float | str = ""


@dataclass(frozen=True)
class Row:
    family: str
    #: The published model whose settings were used.
    settings: str
    sees: bool
    ours: Outcome
    theirs: Outcome
    differences: str


def load(path: Path) -> dict[str, Row]:
    records = map(json.loads, path.read_text("utf-8").splitlines() if path.exists() else [])
    rows = (Row(**record | {side: Outcome(**record[side]) for side in ("ours", "theirs")}) for record in records)
    return {row.family: row for row in rows}


def save(path: Path, rows: Iterable[Row]) -> None:
    path.write_text("".join(f"{json.dumps(asdict(row))}\n" for row in _by_name(rows)), "utf-8")


def summary(rows: Iterable[Row]) -> str:
    """A family that only vlmconv converts does not count against the other side."""
    judged = [row for row in rows if row.theirs.rank > Rank.NO_FILE]
    seeing = [row for row in judged if row.sees]
    listed = upstream.ARCHITECTURES

    def both(among: Sequence[Row], holds: Callable[[Outcome], bool]) -> tuple[str, str]:
        return str(sum(holds(row.ours) for row in among)), str(sum(holds(row.theirs) for row in among))

    lines = [
        (f"Architectures known, of llama.cpp's {len(listed)}", str(len(taken())), str(len(listed))),
        (
            f"Right files, of {len(judged)} families that both convert, with published settings",
            *both(judged, lambda found: found.rank == Rank.RIGHT),
        ),
        (
            f"The model's rows for ordinary photographs, of the {len(seeing)} that take images",
            *both(seeing, lambda found: _is_delivered(found.delivered)),
        ),
        ("The same after `vlmconv preprocess`", *both(seeing, lambda found: _is_delivered(found.preprocessed))),
    ]
    return markdown_table(("", "vlmconv", "convert_hf_to_gguf.py"), lines)


def details(rows: Mapping[str, Row]) -> str:
    header = ("Family", "Settings of", "vlmconv", "llama.cpp's converter", "Differences between the files")
    others = dict.fromkeys(f.name for f in vlmconv.models() if f.runs_in_llama_cpp and f.name not in rows)
    left_out = f"Not compared, for want of published settings or of a reference: {', '.join(others)}."
    table = markdown_table(header, map(cells, _by_name(rows.values())))
    return f"{table}\n\n{textwrap.fill(left_out, 120, break_on_hyphens=False)}"


def cells(row: Row) -> tuple[str, ...]:
    return row.family, row.settings, _cell(row.ours), _cell(row.theirs), row.differences


def _cell(found: Outcome) -> str:
    errors = [f"{e:.1e}" if isinstance(e, float) else e for e in (found.delivered, found.preprocessed) if e != ""]
    return f"{found.verdict}; {' → '.join(dict.fromkeys(errors))}" if errors else found.verdict


def _is_delivered(error: float | str) -> bool:
    return isinstance(error, float) and error < DELIVERED


def _by_name(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row.family.lower())
