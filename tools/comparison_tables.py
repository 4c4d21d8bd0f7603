"""The results of `tools.compare_converters`: their file, and the tables that are made from them."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from enum import IntEnum
from pathlib import Path

from tools.architectures import taken
from tools.generated_docs import markdown_table
from vlmconv.projectors import upstream

#: Below this relative error, the embeddings that llama.cpp computes count as the model's.
DELIVERED = 1e-2
#: For a family of which no published settings were given.
GENERATED = "(generated)"


class Rank(IntEnum):
    NO_FILE = 0
    DOES_NOT_RUN = 1
    NOT_RIGHT = 2
    RIGHT = 3


@dataclass(frozen=True)
class Outcome:
    """What became of one converter's file."""

    rank: int
    verdict: str
    #: Errors, each a number or words: the worse photograph's as it is and through `serve`, and the audio's.
    image: float | str = ""
    served: float | str = ""
    audio: float | str = ""


@dataclass(frozen=True)
class Row:
    family: str
    #: The published model whose settings were used, or `GENERATED`.
    settings: str
    modalities: Sequence[str]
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
    judged = list(filter(_is_counted, rows))
    seeing, hearing = ([row for row in judged if kind in row.modalities] for kind in ("vision", "audio"))
    listed = upstream.ARCHITECTURES

    def line(label: str, among: Sequence[Row], holds: Callable[[Outcome], bool]) -> tuple[str, str, str]:
        published = [row for row in among if row.settings != GENERATED]

        def counts(count: Callable[[Row], bool]) -> str:
            return f"{sum(map(count, among))} ({sum(map(count, published))})"

        return label.format(counts(bool)), counts(lambda row: holds(row.ours)), counts(lambda row: holds(row.theirs))

    lines = [
        (f"Architectures known, of llama.cpp's {len(listed)}", str(len(taken())), str(len(listed))),
        line("Right files, of {} families that both convert", judged, lambda found: found.rank == Rank.RIGHT),
        line("The model's embeddings for audio, of {}", hearing, lambda found: _is_delivered(found.audio)),
        line("The model's embeddings for photographs, of {}", seeing, lambda found: _is_delivered(found.image)),
        line("The same through `vlmconv serve`", seeing, lambda found: _is_delivered(found.served)),
    ]
    return markdown_table(("Families (those with published settings)", "vlmconv", "convert_hf_to_gguf.py"), lines)


def details(rows: Mapping[str, Row]) -> str:
    """The families that `summary` counts. The file of results has the others, and how the two files differ."""
    header = ("Family", "Settings", "vlmconv", "With `serve`", "llama.cpp's converter")
    lines = (
        (row.family, "generated" if row.settings == GENERATED else "published", *cells(row)[2:5])
        for row in _by_name(filter(_is_counted, rows.values()))
    )
    return markdown_table(header, lines)


def _is_counted(row: Row) -> bool:
    """A family that only vlmconv converts does not count against the other side.

    Nor does a file that does not run with generated settings: that converter may have the published sizes built in.
    """
    return row.theirs.rank > (Rank.DOES_NOT_RUN if row.settings == GENERATED else Rank.NO_FILE)


def cells(row: Row) -> tuple[str, ...]:
    return row.family, row.settings, _cell(row.ours), error_text(row.ours.served), _cell(row.theirs), row.differences


def error_text(error: float | str) -> str:
    return f"{error:.1e}" if isinstance(error, float) else error


def _cell(found: Outcome) -> str:
    audio = error_text(found.audio)
    return "; ".join(filter(None, (found.verdict, error_text(found.image), audio and f"audio {audio}")))


def _is_delivered(error: float | str) -> bool:
    return isinstance(error, float) and error < DELIVERED


def _by_name(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row.family.lower())
