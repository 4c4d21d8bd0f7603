"""Names the first place at which a wrong file diverges from the original model."""

from collections.abc import Iterator

from vlmconv.verification.metrics import LIMIT
from vlmconv.verification.parity.passes import Run
from vlmconv.verification.parity.probes import Errors
from vlmconv.verification.results import Diagnosis, Stage

#: An error that grows this many times in one step marks a fault even while it is still below the limit.
_JUMP = 6


def stages(errors: Errors) -> tuple[Stage, ...]:
    blocks = sorted((place for place in errors if place.startswith("block")), key=lambda place: int(place[6:]))
    names = {"input": "preprocessing", "stem": "embeddings"} | {place: place.replace("-", " ") for place in blocks}
    return tuple(Stage(name, errors[place]) for place, name in names.items() if place in errors)


def diagnose(run: Run, errors: Errors, limit: float) -> Diagnosis:
    """`errors` are free of the rounding of types, and those up to `limit` are of no account."""
    return next(_findings(run, errors, limit))


def _findings(run: Run, errors: Errors, limit: float) -> Iterator[Diagnosis]:
    """Everything that looks wrong, earliest first. Later entries may be mere consequences."""
    (count, width), (expected_count, expected_width) = run.rows.shape, run.model.rows.shape
    if width != expected_width:
        yield Diagnosis(
            "projector",
            f"The file's embeddings are {width} wide and the model's {expected_width}: it was made from another model.",
        )
    if run.pairs is None:
        yield Diagnosis(
            "preprocessing",
            f"The file gives {count} tokens and the model {expected_count}. "
            "Check the file's sizes, tile and pixel limits and merge factor against the checkpoint's.",
        )
    tower = [stage for stage in stages(errors) if stage.name != "preprocessing"]
    if (previous := errors.get("input", 0)) > min(limit, LIMIT):
        # A slight difference, such as in the last frame of audio, must not take the blame for a far larger one.
        for stage in tower:
            if stage.error > max(_JUMP * previous, limit, LIMIT):
                yield _tower_fault(run, errors, stage)
            previous = max(previous, stage.error)
        keys = "number of mel bins" if run.model.media.modality == "audio" else "image_mean, image_std and sizes"
        yield Diagnosis(
            "preprocessing",
            f"The input already differs by {errors['input']:.1e} when it reaches the first weight. "
            f"Check the file's {keys} against the checkpoint's processor.",
        )
    previous = limit / 8 / _JUMP
    for stage in tower:
        if stage.error > limit or (stage.name != "embeddings" and stage.error > max(_JUMP * previous, limit / 2)):
            yield _tower_fault(run, errors, stage)
        previous = max(previous, stage.error)
    ran, needed = sum(place.startswith("block") for place in run.errors), len(run.model.trace.blocks)
    if not ran:
        yield Diagnosis("unknown", "The runtime shows no layer of this encoder, so the error cannot be located.")
    if ran < needed:
        yield Diagnosis(
            "block", f"Layer {ran} is missing: the file runs {ran} layers, and the model needs {needed}.", ran
        )
    if (run.errors | errors).get("surplus", 0) > max(limit, 2 * run.errors.get(f"block-{ran - 1}", 0)):
        message = f"Layer {ran} is one too many: the model takes its features after {ran} layers."
        yield Diagnosis("block", message, ran)
    yield Diagnosis(
        "projector",
        "Every layer agrees, so the error arises after them: in the final norm, the merge or the projector.",
    )


def _tower_fault(run: Run, errors: Errors, stage: Stage) -> Diagnosis:
    if stage.name == "embeddings":
        return Diagnosis(
            "embeddings",
            f"The outputs diverge before layer 0, by {stage.error:.1e}. "
            "Check the patch kernel and its bias, the position table, the class token and any first norm.",
        )
    index = int(stage.name.split()[1])
    middle = errors.get(f"middle-{index}")
    # Calibration moves scales into the norms, and keeps only block outputs.
    if middle is None or "vlmconv.calibration" in run.trial.metadata:
        hint = "Check its tensors, the head count and the activation."
    elif middle < stage.error / 3:
        hint = "Its attention agrees: check its feed-forward tensors and the activation (clip.use_gelu, clip.use_silu)."
    else:
        hint = "It differs before its feed-forward network: check its attention tensors, its norms and the head count."
    return Diagnosis("block", f"The outputs diverge at layer {index}, by {stage.error:.1e}. {hint}", index)
