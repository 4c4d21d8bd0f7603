"""Names the first place at which a failing file leaves the original model."""

from collections.abc import Iterator

from vlmconv.verification.probes import Probes
from vlmconv.verification.references.base import Trial
from vlmconv.verification.results import Diagnosis, Stage

#: Resizing and normalizing agree far better than this, whatever the stored type.
_INPUT_LIMIT = 2e-3
#: An error that grows this many times in one step marks a fault even while it is still below the limit.
_JUMP = 6


def stages(probes: Probes, trial: Trial) -> tuple[Stage, ...]:
    errors = {"preprocessing": probes.input_error(trial.inputs), "embeddings": probes.error("stem")}
    errors |= {f"block {index}": probes.error(f"block-{index}") for index in range(len(probes.blocks))}
    return tuple(Stage(name, error) for name, error in errors.items() if error is not None)


def diagnose(probes: Probes, trial: Trial, measured: tuple[Stage, ...], limit: float, paired: bool) -> Diagnosis:
    return next(_findings(probes, trial, measured, limit, paired))


def _findings(
    probes: Probes, trial: Trial, measured: tuple[Stage, ...], limit: float, paired: bool
) -> Iterator[Diagnosis]:
    """Everything that looks wrong, earliest first. Later entries may be mere consequences."""
    (count, width), (expected_count, expected_width) = trial.actual.rows.shape, trial.expected.shape
    errors = {stage.name: stage.error for stage in measured}
    if width != expected_width:
        yield Diagnosis(
            "projector",
            f"The file's rows are {width} wide and the model's {expected_width}: it was made from another model.",
        )
    if not paired:
        yield Diagnosis(
            "preprocessing",
            f"The file gives {count} tokens and the model {expected_count}. "
            "Check the file's sizes, tile and pixel limits and merge factor against the checkpoint's.",
        )
    calibrated = "vlmconv.calibration" in trial.metadata
    if (previous := errors.pop("preprocessing", 0)) > _INPUT_LIMIT:
        # A slight difference, such as in a sound's last frame, must not take the blame for a far larger one.
        for name, error in errors.items():
            if error > max(_JUMP * previous, limit):
                yield _tower_fault(probes, name, error, calibrated)
            previous = max(previous, error)
        keys = "number of mel bins" if trial.media.modality == "audio" else "image_mean, image_std and sizes"
        yield Diagnosis(
            "preprocessing",
            f"The input already differs by {measured[0].error:.1e} when it reaches the first weight. "
            f"Check the file's {keys} against the checkpoint's processor.",
        )
    previous = limit / 8 / _JUMP
    for name, error in errors.items():
        if error > limit or (name != "embeddings" and error > max(_JUMP * previous, limit / 2)):
            yield _tower_fault(probes, name, error, calibrated)
        previous = max(previous, error)
    ran = sum(name.startswith("block") for name in errors)
    if not ran:
        yield Diagnosis("unknown", "The runtime shows no block of this encoder, so the fault cannot be placed.")
    if ran < len(probes.blocks):
        message = f"Block {ran} is missing: the file runs {ran} blocks, and the model needs {len(probes.blocks)}."
        yield Diagnosis("block", message, ran)
    if (probes.error("surplus") or 0) > limit:
        message = f"Block {ran} is one too many: the model takes its features after {ran} blocks."
        yield Diagnosis("block", message, ran)
    yield Diagnosis(
        "projector", "Every block agrees, so the fault lies after them: in the final norm, the merge or the projector."
    )


def _tower_fault(probes: Probes, name: str, error: float, calibrated: bool) -> Diagnosis:
    if name == "embeddings":
        return Diagnosis(
            "embeddings",
            f"What enters block 0 is the first that diverges, by {error:.1e}. "
            "Check the patch kernel and its bias, the position table, the class token and any first norm.",
        )
    index = int(name.split()[1])
    middle = probes.error(f"middle-{index}")
    if middle is None or calibrated:  # Calibration moves scales into the norms, and keeps only block outputs.
        hint = "Check its tensors, the head count and the activation."
    elif middle < error / 3:
        hint = "Its attention agrees: check its feed-forward tensors and the activation (clip.use_gelu, clip.use_silu)."
    else:
        hint = "It differs before its feed-forward network: check its attention tensors, its norms and the head count."
    return Diagnosis("block", f"Block {index} is the first that diverges, by {error:.1e}. {hint}", index)
