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
    #: Whether another input is free of it.
    avoidable: bool = False

    @classmethod
    def of(cls, difference: Difference) -> "KnownDifference":
        advice = difference.advice or "Nothing avoids it."
        return cls(difference.name, f"{difference.explanation}.", advice, difference.avoidable)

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

    where: Literal["preprocessing", "embeddings", "block", "projector", "type", "runtime", "unknown"]
    message: str
    block: int | None = None


@dataclass(frozen=True)
class Correctness:
    """Is the file right, apart from the rounding of its types?"""

    #: None if every input that was tried meets a difference of the runtime that spoils the comparison.
    right: bool | None
    #: The input that told, and the error on it with the rounding taken out.
    input: str
    relative_error: float | None
    limit: float
    stages: tuple[Stage, ...]
    #: How the file is unlike a fresh conversion. In a right file, none of this changes the rows.
    deviations: tuple[str, ...]
    #: What could not be checked, or not sharply.
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class TypeCost:
    """What do the file's types cost?"""

    #: Between the rows of the file and of its exact copy, whose matrices have the type `against`, on `input`.
    relative_error: float
    against: str
    input: str
    #: The largest magnitude that a product gives in the original model.
    largest_product: float
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Delivery:
    """Does the runtime deliver the model's rows for this input, apart from rounding?"""

    matches: bool
    #: Row for row against the unaltered model; None if the two sides have different numbers of rows.
    relative_error: float | None
    #: The rows of the unaltered model.
    model_tokens: int
    #: The names of the known differences that are met, after "the file" if that is wrong.
    causes: tuple[str, ...]
    #: With `preprocess`: the size of the image that the runtime got, and the llama.cpp flags that it ran with.
    preprocessed: tuple[int, int] | None = None
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class EncoderCheck:
    """One encoder of the file against the original model, on one input.

    Errors and cosines are those of the file as it is stored, over the rows that can be paired; None if there are none.
    """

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
    #: The error that this type seldom exceeds.
    limit: float
    stages: tuple[Stage, ...]
    known_differences: tuple[KnownDifference, ...]
    diagnosis: Diagnosis | None
    #: The user's file; None for a generated input.
    path: Path | None = None
    # The three answers. `verify` always gives them.
    correctness: Correctness | None = None
    cost: TypeCost | None = None
    delivery: Delivery | None = None


@dataclass(frozen=True)
class AnswerCause:
    """One reason why two answers part."""

    where: Literal["prompt", "rows", "attention", "weights"]
    #: The mean KL divergence that this cause makes by itself.
    mean_kl: float
    message: str
    #: The rounding of a type below 8 bits may be all that there is to it, so it fails no check.
    excused: bool = False


@dataclass(frozen=True)
class AnswerCheck:
    """The answer of a text model and an mmproj in llama.cpp against the original model's, on one input."""

    input: str
    #: The user's file; None for a generated input.
    path: Path | None
    passed: bool
    answer: str
    reference_answer: str
    #: The length of the original's answer, over which the figures are taken.
    tokens: int
    #: Of llama.cpp's next-token distribution from the original's, in nats.
    mean_kl: float
    #: The share of those tokens that llama.cpp also finds likeliest.
    top1_agreement: float
    #: The coarsest type in the text model.
    text_type: str
    #: For `mean_kl`. None if that type is below 8 bits, so that its rounding could explain any figure.
    limit: float | None
    #: The largest first; empty if `mean_kl` is small.
    causes: tuple[AnswerCause, ...]


@dataclass(frozen=True)
class VerifyResult:
    """The verdict on a file, with one check per encoder and input."""

    file: Path
    source: str
    runtime: str
    passed: bool
    checks: tuple[EncoderCheck, ...]
    report: Path | None = None
    strict: bool = False
    #: With a text model, one for each image or sound.
    answers: tuple[AnswerCheck, ...] = ()
