"""What `verify` returns. Plain data: importing this costs nothing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vlmconv.declaration import Difference


@dataclass(frozen=True)
class KnownDifference:
    """Something that llama.cpp does otherwise than the original model, and what helps."""

    name: str
    explanation: str
    advice: str

    @classmethod
    def of(cls, difference: Difference) -> "KnownDifference":
        return cls(difference.name, f"{difference.explanation}.", difference.advice or "Nothing avoids it.")

    def __str__(self) -> str:
        return f"{self.name}: {self.explanation} {self.advice}"


@dataclass(frozen=True)
class Stage:
    """The relative error at one point on the way through the encoder."""

    name: str
    error: float


@dataclass(frozen=True)
class Diagnosis:
    """Where the two sides part. `block` counts from 0, and is set if `where` is "block"."""

    where: Literal["preprocessing", "embeddings", "block", "projector", "runtime", "unknown"]
    message: str
    block: int | None = None


@dataclass(frozen=True)
class EncoderCheck:
    """One encoder of the file against the original model, on one input. Errors are None if no rows could be paired."""

    modality: str
    input: str
    reference: str
    passed: bool
    tokens: int
    reference_tokens: int
    compared_tokens: int
    relative_error: float | None
    min_cosine: float | None
    mean_cosine: float | None
    stored_type: str
    limit: float
    stages: tuple[Stage, ...]
    known_differences: tuple[KnownDifference, ...]
    diagnosis: Diagnosis | None


@dataclass(frozen=True)
class VerifyResult:
    """The verdict on a file, with one check per encoder."""

    file: Path
    source: str
    runtime: str
    passed: bool
    checks: tuple[EncoderCheck, ...]
    report: Path | None = None
