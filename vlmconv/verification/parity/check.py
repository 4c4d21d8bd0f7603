"""Whether a file's exact copy computes what the reference does."""

from contextlib import suppress

from vlmconv.core.errors import RunError
from vlmconv.mmproj.reader import GgufFile
from vlmconv.mmproj.types import F32
from vlmconv.verification import metrics
from vlmconv.verification.file_diff.comparison import FileDiff
from vlmconv.verification.parity.diagnosis import diagnose, stages
from vlmconv.verification.parity.passes import Run, Runners
from vlmconv.verification.results import Diagnosis
from vlmconv.verification.verdict import Parity

#: What one layer may add to the error of a token, in F32 and with the runtime's roundings put into the model.
_STEP = 5e-4
#: Equal pixels, normalized in float32, agree better than this.
_SAME_INPUT = 1e-5
#: An error above this is not worth a second pass of the model, if a known difference explains it.
_GROSS = 0.1


def measure_parity(run: Run, diff: FileDiff, *, second_pass: bool = True) -> Parity:
    """Above the limit, the model runs again with ggml's roundings and layerwise teacher forcing."""
    name, error, errors = str(run.model.media), run.error(), run.errors
    if error is not None and error < diff.limit:
        return Parity("agrees", name, error, stages(errors))
    met = run.differences()
    if error is None or errors.get("input", 0) > _SAME_INPUT:
        met += run.model.resizing
    if second_pass and error is not None and not (met and error > _GROSS):
        exact = diff.wide == F32 and not run.flash_attention
        embeddings, trace = run.model.following(run.trace, _STEP if exact else metrics.LIMIT)
        error, errors = run.error(embeddings), run.trace.errors(trace)
        if error is not None and error < diff.limit:
            return Parity("agrees", name, error, stages(errors))
    if met:
        return Parity("masked", name, error, stages(errors), met=met)
    return Parity("diverges", name, error, stages(errors), diff.explained(diagnose(run, errors, diff.limit)))


def needs_other_runtime(run: Run, diff: FileDiff, runners: Runners) -> Diagnosis | None:
    """For a file that diverges: this build of llama.cpp may not have the bugs that the file works around."""

    def parity_of(file: GgufFile) -> Parity:
        return measure_parity(Run.of(file, run.model, runners, followed=True), diff)

    with suppress(RunError):  # The build need not take these files.
        for runtime, file in diff.for_other_runtimes():
            if (other := parity_of(file)).outcome == "agrees":
                if diff.deviations and parity_of(diff.patched).outcome == "agrees":
                    return None
                own = "the tokens do not pair" if (error := run.error()) is None else f"the error is {error:.2g}"
                return Diagnosis(
                    "runtime",
                    f"This build of llama.cpp needs a file converted with --runtime {runtime}: "
                    f"with this one {own}, and with that one the error is {other.error:.1e}.",
                )
    return None
