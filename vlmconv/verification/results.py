"""What `verify` returns. Plain data: importing this costs nothing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

#: Always about the unaltered model.
Status = Literal["pass", "runtime_mismatch", "wrong_file", "unknown"]


@dataclass(frozen=True)
class KnownDifference:
    """A way in which llama.cpp differs from the original model, and what helps."""

    name: str
    explanation: str
    advice: str
    #: Whether another input is free of it.
    avoidable: bool = False
    #: No input avoids it, and it moves the embeddings by more than 0.1 or their number by more than a tenth.
    severe: bool = False
    #: It would fail the check, but `accept` names it.
    accepted: bool = False

    def __str__(self) -> str:
        return f"{self.name}: {self.explanation} {self.advice}"


@dataclass(frozen=True)
class Stage:
    """The relative error at one point on the way through the encoder."""

    name: str
    error: float


@dataclass(frozen=True)
class Diagnosis:
    """Where the outputs diverge. `block` is the layer, counted from 0, and is set if `where` is "block"."""

    where: Literal["preprocessing", "embeddings", "block", "projector", "type", "runtime", "unknown"]
    message: str
    block: int | None = None


@dataclass(frozen=True)
class Correctness:
    """The conversion check: is the file right, apart from the rounding of its types?"""

    #: None if that cannot be told.
    right: bool | None
    #: The input that decided, and the error on it with the rounding taken out and known differences allowed for.
    input: str
    relative_error: float | None
    limit: float
    stages: tuple[Stage, ...]
    #: How the file differs from vlmconv's own fresh conversion.
    deviations: tuple[str, ...]
    #: What could not be checked, or not sharply.
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class TypeCost:
    """The quantization error."""

    #: Between the embeddings of the file and of its exact copy, whose matrices have the type `against`, on `input`.
    relative_error: float
    against: str
    input: str
    #: The largest magnitude that a product gives in the original model.
    largest_product: float
    warnings: tuple[str, ...]
    #: The coarsest type in the encoder, and the error that it seldom exceeds.
    stored_type: str = ""
    usual_error: float = 0.0


@dataclass(frozen=True)
class Delivery:
    """End-to-end parity: does llama.cpp produce the model's embeddings for this input, from the file as stored?"""

    #: Nothing but rounding lies between them.
    matches: bool
    #: Token for token against the unaltered model; None if the numbers of tokens differ.
    relative_error: float | None
    model_tokens: int
    #: The names of the known differences that are met, after "the file" if that is wrong.
    causes: tuple[str, ...]
    #: With `preprocess`: the size of the image that llama.cpp got, and the flags that it ran with.
    preprocessed: tuple[int, int] | None = None
    flags: tuple[str, ...] = ()
    #: llama.cpp's tokens, and how many of them have a counterpart in the model and were run.
    tokens: int = 0
    compared_tokens: int = 0
    #: Over the compared tokens, against the unaltered model; None if there are none.
    paired_error: float | None = None
    min_cosine: float | None = None
    mean_cosine: float | None = None
    #: Over the same tokens, with llama.cpp's bugs reproduced in the model. A small one shows that they are the cause.
    residual_error: float | None = None


@dataclass(frozen=True)
class EncoderCheck:
    """One encoder of the file against the original model, on one input."""

    modality: str
    input: str
    #: The user's file; None for a generated input.
    path: Path | None
    #: The unaltered model.
    reference: str
    status: Status
    #: The status is "pass", or a mismatch that was accepted.
    passed: bool
    known_differences: tuple[KnownDifference, ...]
    #: Why it has not passed.
    diagnosis: Diagnosis | None
    correctness: Correctness
    cost: TypeCost
    delivery: Delivery


@dataclass(frozen=True)
class AnswerCause:
    """One reason why two answers diverge. "rows" stands for the encoder's embeddings."""

    where: Literal["prompt", "rows", "attention", "weights"]
    #: The mean KL divergence that this cause makes by itself.
    mean_kl: float
    message: str
    #: It was accepted, so it fails no check.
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
    #: For `mean_kl`, by the coarsest types of the text model and of the mmproj.
    limit: float
    #: The largest first; empty if none is beyond the limit of its own type.
    causes: tuple[AnswerCause, ...]
    status: Status = "unknown"


@dataclass(frozen=True)
class TextWeights:
    """A text model's weights against vlmconv's own fresh conversion of the checkpoint."""

    file: Path
    status: Status
    passed: bool
    compared_tensors: int
    #: What rounding does not explain.
    deviations: tuple[str, ...]


@dataclass(frozen=True)
class VerifyResult:
    """The verdict on a file, with one check for each encoder and input."""

    file: Path
    source: str
    runtime: str
    #: Exit status 0: every check's status is "pass", or a mismatch that was accepted.
    passed: bool
    checks: tuple[EncoderCheck, ...]
    report: Path | None = None
    strict: bool = False
    #: With a text model, one for each image or audio input.
    answers: tuple[AnswerCheck, ...] = ()
    #: The worst of all checks.
    status: Status = "unknown"
    #: Sentences on what was left out, or could not be done independently of the converter.
    not_checked: tuple[str, ...] = ()
    text_weights: TextWeights | None = None
    #: The version that ran the original model.
    transformers: str = ""
    #: After a failure on an untested version of transformers, the command that repeats the check on a tested one.
    repeat_command: str | None = None
