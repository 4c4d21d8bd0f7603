"""A result in words, for the terminal and the HTML page alike."""

from collections.abc import Iterator
from typing import NamedTuple

from vlmconv.core.declaration import accept_key
from vlmconv.core.text import counted, some
from vlmconv.verification.results import AnswerCheck, EncoderCheck, TextWeights, VerifyResult

_CAUSES = {
    "prompt": "the prompt's tokens",
    "rows": "the encoder's embeddings",
    "attention": "the text model's attention to the embeddings",
    "weights": "the text weights",
}


class Topic(NamedTuple):
    title: str
    #: A word or a figure.
    short: str
    #: None where it is neither good nor bad.
    good: bool | None
    details: list[str]


def encoder_topics(check: EncoderCheck, result: VerifyResult | None = None) -> tuple[Topic, Topic, Topic]:
    """Warnings that the `result` lists under `not_checked` are left to that list."""
    return _correctness(check, result.not_checked if result else ()), _cost(check), _delivery(check)


def text_topics(result: VerifyResult) -> Iterator[Topic]:
    if result.text_weights:
        yield _weights(result.text_weights)
    yield from map(_answer, result.answers)


def outcome(result: VerifyResult) -> str:
    if result.passed:
        return "Passed" if result.status == "pass" else "Accepted"
    return "Unknown" if result.status == "unknown" else "Failed"


def last_line(result: VerifyResult) -> str:
    """What fails comes first. It always gives the error against the unaltered model."""
    clauses = [_on_mmproj(result)]
    if result.text_weights and not result.text_weights.passed:
        clauses.append(f"the weights in {result.text_weights.file.name} are not the checkpoint's")
    if result.answers:
        clauses.append(_on_answers(result.answers))
    if not result.passed and all(check.passed for check in result.checks):
        clauses = [*clauses[1:], clauses[0]]
    return f"{outcome(result)}: {'; '.join(clauses)}"


def _on_mmproj(result: VerifyResult) -> str:
    worst = max(result.checks, key=lambda check: (not check.passed, check.status != "pass", _error(check) or 0))
    figures, rights = _figures(worst), {check.correctness.right for check in result.checks}
    if worst.status == "wrong_file" and worst.diagnosis and worst.diagnosis.where == "runtime":
        return f"{result.file} is wrong for this build of llama.cpp ({figures}): convert it with the --runtime above"
    if False in rights:
        return f"{result.file} is wrong: it differs from {result.source} ({figures})"
    if None in rights:
        return f"{result.file} could not be confirmed against {result.source} ({figures})"
    right, usual = f"{result.file} is right for {result.source}", _usual(worst)
    causes = some(worst.delivery.causes)
    if worst.status == "pass":
        apart = f", apart from: {causes}" if causes else ""
        runtime = "PyTorch" if result.runtime == "PyTorch" else "llama.cpp"
        return f"{right}, and {runtime} produces the model's embeddings ({figures}; {usual}){apart}"
    name = worst.path.name if worst.path else f"a generated {worst.input}"
    return f"{right}, but llama.cpp's embeddings of {name} are not the model's ({figures}), because of: {causes}"


def _error(check: EncoderCheck) -> float | None:
    delivery = check.delivery
    return delivery.paired_error if delivery.relative_error is None else delivery.relative_error


def _figures(check: EncoderCheck) -> str:
    delivery, error = check.delivery, _error(check)
    scope = " over the tokens that pair" * (delivery.relative_error is None)
    parts = [] if error is None else [f"error {_number(error)}{scope}"]
    if delivery.tokens != delivery.model_tokens or not parts:
        parts.append(f"{counted(delivery.tokens, 'token')} against the model's {delivery.model_tokens}")
    return ", ".join(parts)


def _number(error: float) -> str:
    return f"{error:.{2 if error >= 0.1 else 3}f}" if 0.01 <= error < 100 else f"{error:.1e}"


def _usual(check: EncoderCheck) -> str:
    return f"usual for {check.cost.stored_type}: up to {check.cost.usual_error:g}"


def _correctness(check: EncoderCheck, said: tuple[str, ...]) -> Topic:
    found = check.correctness
    if found.right:
        allowed = " and known differences" * (check.delivery.residual_error != check.delivery.paired_error)
        error = f"{found.relative_error:.1e} (limit {found.limit:.1e})"
        details = [f"Against the model, with rounding{allowed} taken out, the error is {error}."]
    else:
        details = [check.diagnosis.message] if check.diagnosis else []
    details += [f"Warning: {warning}" for warning in found.warnings if warning not in said]
    short = {True: "Yes", False: "No", None: "Unknown"}[found.right]
    return Topic("Is the file right?", short, found.right, details)


def _cost(check: EncoderCheck) -> Topic:
    cost = check.cost
    where = "" if cost.input == check.input else f", on a generated {cost.input}"
    details = [f"Against the same weights in {cost.against}{where}; {_usual(check)}."]
    details += [f"Warning: {warning}" for warning in cost.warnings]
    return Topic("Quantization error:", _number(cost.relative_error), None, details)


def _delivery(check: EncoderCheck) -> Topic:
    short = {"pass": "Yes" if check.delivery.matches else "Nearly", "unknown": "Unknown"}.get(check.status, "No")
    good = None if check.status == "unknown" else check.status == "pass"
    return Topic("Does llama.cpp produce the model's embeddings?", short, good, list(_delivered(check)))


def _delivered(check: EncoderCheck) -> Iterator[str]:
    delivery, right = check.delivery, check.correctness.right
    if size := delivery.preprocessed:
        flags = f", and run with {' '.join(delivery.flags)}" if delivery.flags else ""
        yield f"Preprocessed to {size[0]}x{size[1]}{flags}."
    counts = f"Tokens: {delivery.tokens} from the file, {delivery.model_tokens} from the model."
    error = delivery.relative_error
    yield counts if error is None else f"{counts} As delivered, the error is {_number(error)}."
    if delivery.paired_error is not None:
        figure = _number(delivery.paired_error)
        paired = "" if error is not None and figure == _number(error) else f"error {figure}, "
        cosines = f"cosine {delivery.mean_cosine:.6f} (lowest {delivery.min_cosine:.6f})"
        yield f"Over the {counted(delivery.compared_tokens, 'token')} compared: {paired}{cosines}."
    if right is False:
        yield "Cause: the file."
    for known in check.known_differences:
        kind = "Accepted" if known.accepted else "Severe" if known.severe else "Cause"
        hint = f" To go on despite it: --accept {accept_key(known.name)}" * (known.severe and not known.accepted)
        yield f"{kind}, {known}{hint}"
    if right and delivery.residual_error not in (None, delivery.paired_error):
        yield f"With llama.cpp's bug reproduced in the model, the error is {delivery.residual_error:.1e}."
    if right and check.diagnosis and check.diagnosis.where != "runtime":
        layer = check.diagnosis.block
        yield f"The outputs diverge {f'in the {check.diagnosis.where}' if layer is None else f'at layer {layer}'}."


def _weights(weights: TextWeights) -> Topic:
    details = [f"Compared {counted(weights.compared_tensors, 'tensor')} with vlmconv's own fresh conversion."]
    title = f"Are the weights in {weights.file.name} the checkpoint's?"
    return Topic(title, "Yes" if weights.passed else "No", weights.passed, [*details, *weights.deviations])


def _answer(check: AnswerCheck) -> Topic:
    details = [
        f"The original: {check.reference_answer.strip()}",
        f"llama.cpp:    {check.answer.strip()}",
        f"Over the original's {counted(check.tokens, 'token')}: mean KL {check.mean_kl:.2g} "
        f"(limit {check.limit:g}), top-1 agreement {check.top1_agreement:.0%}.",
    ]
    same_words = check.answer.strip() == check.reference_answer.strip()
    if check.causes and same_words:
        details.append("The words agree, but their probabilities do not, so other prompts or sampling will differ.")
    for cause in check.causes:
        kind = "Accepted" if cause.excused else "At fault"
        details.append(f"{kind}: {_CAUSES[cause.where]} (KL {cause.mean_kl:.2g}). {cause.message}")
    short = "Yes" if not check.causes else "In words only" if same_words else "No"
    title = f"Is the answer about {check.path or f'a generated {check.input}'} the original's?"
    return Topic(title, short, not check.causes, details)


def _on_answers(checks: tuple[AnswerCheck, ...]) -> str:
    figure = f"mean KL {max(check.mean_kl for check in checks):.2g}"
    if causes := dict.fromkeys(_CAUSES[cause.where] for check in checks for cause in check.causes):
        same_words = all(check.answer.strip() == check.reference_answer.strip() for check in checks)
        what = "the answers have the original's words but not its probabilities"
        what = what if same_words else "the answers diverge from the original's"
        return f"{what} ({figure}), because of {' and '.join(causes)}"
    return f"the answers agree with the original's ({figure})"
