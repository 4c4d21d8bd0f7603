"""The first answer: whether a file is right, apart from the rounding of its types."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from vlmconv.declaration import Difference
from vlmconv.errors import RunError
from vlmconv.mmproj.reader import GgufFile
from vlmconv.mmproj.types import F32
from vlmconv.text import counted, natural_key, some
from vlmconv.verification import metrics
from vlmconv.verification.diagnosis import diagnose, stages
from vlmconv.verification.limits import size_gap
from vlmconv.verification.passes import ModelPass, Run, Runners
from vlmconv.verification.probes import Errors
from vlmconv.verification.restoring import Restoration
from vlmconv.verification.results import Correctness, Diagnosis

#: What one block may add to the error of a row, in F32 and with the runtime's roundings put into the model.
_STEP = 5e-4
#: What tensors that are laid out otherwise, but mean the same, may change in the first block that reads them.
_EQUIVALENT = 5e-4
#: Equal pixels, normalized in float32, agree better than this.
_SAME_INPUT = 1e-5
#: An error above this is not worth a second pass of the model, if a known difference explains it.
_GROSS = 0.1
_ZERO_ROWS = "The model's own rows are all zero, so agreeing proves nothing. Check that its projector was trained."


@dataclass(frozen=True)
class Finding:
    """What one input says of the restored file."""

    run: Run
    #: None if known differences, which `met` names, spoil the comparison.
    agrees: bool | None
    error: float | None
    errors: Errors
    diagnosis: Diagnosis | None = None
    met: tuple[Difference, ...] = ()
    #: A fresh conversion does better, or there is none to try: so if the two sides disagree, the file is to blame.
    blames_file: bool = False


class Proof:
    def __init__(self, restoration: Restoration, runners: Runners) -> None:
        self._restoration, self._runners = restoration, runners
        self.limit, self.warnings = metrics.LIMIT, []
        if restoration.fresh is None:
            self.warnings.append(
                "vlmconv makes no such file from this checkpoint, so keys and size limits were checked only by running."
            )
        if unproven := sorted(restoration.unproven, key=natural_key):
            type_, self.limit = metrics.coarsest_type(restoration.own[name] for name in unproven)
            self.warnings.append(
                f"The exact values of {counted(len(unproven), 'tensor')} are not known ({some(unproven, 2)}), so a "
                f"fault that is smaller than the rounding of {type_} can pass. An f16 file has no such gap."
            )
        self._size_fault = self._check_sizes()

    def on_generated(self, model: ModelPass) -> Finding:
        run = self._run(model)
        finding = self._against_mended(run) or self._with_runtime(self._against_model(run))
        if self._size_fault and not (finding.diagnosis and run.pairs is None):
            return replace(finding, agrees=False, diagnosis=self._size_fault, met=(), blames_file=True)
        return replace(finding, blames_file=True)

    def on_given(self, model: ModelPass) -> Finding:
        """For a file in which the generated input has shown no fault."""
        finding = self._against_model(self._run(model))
        if model.cure:
            met = model.cure.met(bool(finding.agrees) and finding.run.in_order, finding.error)
            return replace(finding, agrees=None if met else True, diagnosis=None, met=met)
        if finding.agrees is not False:
            return finding
        return self._against_mended(finding.run) or replace(finding, blames_file=self._restoration.fresh is None)

    def answer(self, finding: Finding) -> Correctness:
        return Correctness(
            right=finding.agrees,
            input=str(finding.run.model.media),
            relative_error=finding.error,
            limit=self.limit,
            stages=stages(finding.errors),
            deviations=self._restoration.deviations,
            warnings=(*self.warnings, *([] if finding.run.model.rows.any() else [_ZERO_ROWS])),
        )

    def _run(self, model: ModelPass) -> Run:
        return Run.of(self._restoration.restored, model, self._runners, followed=True)

    def _against_model(self, run: Run) -> Finding:
        error, errors = run.error(), run.errors
        if error is not None and error < self.limit:
            return Finding(run, True, error, errors)
        met = run.differences()
        if error is None or errors.get("input", 0) > _SAME_INPUT:
            met += run.model.resizing
        if error is not None and not (met and error > _GROSS):
            exact = self._restoration.wide == F32 and not run.flash_attention
            rows, trace = run.model.following(run.trace, _STEP if exact else metrics.LIMIT)
            error, errors = run.error(rows), run.trace.errors(trace)
            if error is not None and error < self.limit:
                return Finding(run, True, error, errors)
        if met:
            return Finding(run, None, error, errors, met=met)
        return Finding(run, False, error, errors, self._with_deviations(diagnose(run, errors, self.limit)))

    def _against_mended(self, run: Run) -> Finding | None:
        """A fault, if the file's deviations change its rows, and it is right without them.

        Both run in the same arithmetic, so this sees changes that are far smaller than any rounding.
        """
        restoration = self._restoration
        if not restoration.deviations:
            return None
        try:
            mended = Run.of(restoration.mended, run.model, self._runners, followed=True)
        except RunError:  # The runtime need not take what vlmconv would write.
            return None
        if np.array_equal(run.rows, mended.rows):
            return None
        gaps, tolerance = run.trace.gaps(mended.trace), self._tolerance()
        changes = [stage.error for stage in stages(gaps)] + [metrics.gap(run.rows, mended.rows)]
        error = run.error()
        agrees = error is not None and error < self.limit
        # Later gaps prove nothing: once two runs have parted, the runtime rounds each in its own way.
        if next((change for change in changes if change), 0) <= tolerance:
            return None
        if (standard := self._against_model(mended).agrees) is False or (standard is None and agrees):
            return None
        if not restoration.tensors and gaps.get("input"):
            gaps = {"input": gaps["input"]}
        found = self._with_deviations(diagnose(run, gaps, tolerance))
        return Finding(run, False, error, run.errors, found, blames_file=True)

    def _with_runtime(self, finding: Finding) -> Finding:
        """If a fresh conversion fails too, this build may have other faults than the file makes up for."""
        if finding.agrees is not False:
            return finding
        with suppress(RunError):  # The build need not take these files.
            for runtime, file in self._restoration.for_other_runtimes():
                if (other := self._on_file(file, finding)).agrees and not (
                    self._restoration.deviations and self._on_file(self._restoration.mended, finding).agrees
                ):
                    own = "the rows do not pair" if finding.error is None else f"the error is {finding.error:.2g}"
                    message = (
                        f"This build of llama.cpp needs a file converted with --runtime {runtime}: "
                        f"with this one {own}, and with that one the error is {other.error:.1e}."
                    )
                    return replace(finding, diagnosis=Diagnosis("runtime", message))
        return finding

    def _on_file(self, file: GgufFile, like: Finding) -> Finding:
        return self._against_model(Run.of(file, like.run.model, self._runners, followed=True))

    def _tolerance(self) -> float:
        """Another converter may lay tensors out its own way. A key, or a tensor of vlmconv's, has one right value."""
        restoration = self._restoration
        if restoration.unproven:
            return self.limit
        foreign = not restoration.graph.has(f"vlmconv.{restoration.modality}.family")
        return _EQUIVALENT if foreign and restoration.tensors else 0

    def _with_deviations(self, found: Diagnosis) -> Diagnosis:
        if not (deviations := self._restoration.deviations):
            return found
        listed = "; ".join(deviations[:4]) + (f"; and {len(deviations) - 4} more" if len(deviations) > 4 else "")
        return replace(found, message=f"{found.message} Unlike a fresh conversion: {listed}.")

    def _check_sizes(self) -> Diagnosis | None:
        """A limit that the file leaves to the runtime is only a warning: most converters write none."""
        restoration = self._restoration
        if not restoration.fresh or not restoration.keys:
            return None
        fresh = restoration.graph_of(restoration.fresh)
        if gap := size_gap(restoration.graph, fresh, list(restoration.keys)):
            effect, keys = gap
            message = f"{effect}, because {' and '.join(restoration.keys[key] for key in keys)}."
            if any(key in restoration.stored.metadata for key in keys) or restoration.graph.has(
                f"vlmconv.{restoration.modality}.family"
            ):
                return Diagnosis("preprocessing", f"{message} If the file was made with --set, give the same.")
            self.warnings.append(f"{message} `vlmconv convert` writes the model's limits.")
        return None
