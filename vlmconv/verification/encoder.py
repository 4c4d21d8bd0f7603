"""Runs the checks on one encoder of a file, input by input, and hands their measurements to the verdict."""

from collections import ChainMap
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

from vlmconv.core.declaration import Affects, Difference
from vlmconv.core.text import counted, some
from vlmconv.runtime.media import Media
from vlmconv.verification import metrics
from vlmconv.verification.file_diff.comparison import FileDiff
from vlmconv.verification.file_diff.effect import deviation_fault, update_fault
from vlmconv.verification.file_diff.limits import check_limits
from vlmconv.verification.inputs.files import DECODER, Given, with_effect
from vlmconv.verification.inputs.preprocessed import Preprocessed
from vlmconv.verification.parity.check import measure_parity, needs_other_runtime
from vlmconv.verification.parity.cost import measure_cost, type_fault
from vlmconv.verification.parity.delivery import effect_of, measure_delivery
from vlmconv.verification.parity.passes import ModelPass, Run, Runners, plain_metadata
from vlmconv.verification.references.base import Reference
from vlmconv.verification.results import Correctness, Diagnosis, EncoderCheck
from vlmconv.verification.verdict import SEVERE, Measurements, Parity, decide

#: What the F16 arithmetic of a GPU may add to the quantization error of any type.
_DEVICE_NOISE = 0.06

OTHER_TOKENS = Difference(
    "other rows",
    "llama.cpp gives tokens that the model lacks, leaves some out, or moves them",
    affects=Affects.EVERY_INPUT,
)
DEVICE = Difference("device", "The device computes other embeddings than the CPU", "Keep the encoder on the CPU.")


@dataclass(frozen=True)
class Comparison:
    """A check, with what the report draws."""

    check: EncoderCheck
    not_checked: tuple[str, ...]
    #: The file as it is stored, on what the runtime makes of the input.
    run: Run
    #: The relative error of each of the unaltered model's tokens; NaN where it was not compared.
    token_errors: metrics.Values


@dataclass(frozen=True)
class Sample:
    """The file's exact copy on one input."""

    run: Run
    parity: Parity
    #: What comparing with the fresh conversion, or with one for another build, has found.
    fault: Diagnosis | None


class EncoderChecks:
    """The file itself is checked once, on the generated input, which meets no difference that hides faults."""

    def __init__(self, diff: FileDiff, original: Reference, runners: Runners) -> None:
        self._diff, self._original, self._runners = diff, original, runners
        self._metadata = plain_metadata(diff.stored)
        self._reference = original.for_file(self._metadata)
        self._limits_fault, self._limits_warning = check_limits(diff)

    def compare(self, given: Given | None, accept: Collection[str], strict: bool) -> Comparison:
        """On an input of the user's, or on the generated one."""
        diff, basis = self._diff, self.basis
        sample = self._on_given(given) if given else self._generated
        loaded = given.loaded if given and given.loaded is not given.media else None
        run = on_cpu = self._as_stored(sample, loaded)
        if self._runners.device:
            run = Run.of(diff.stored, on_cpu.model, self._runners, media=loaded, on_device=True)
        # What is due to the loader is no quantization error.
        stored, exact = (self._as_stored(self._generated), self._generated.run) if loaded else (on_cpu, sample.run)
        unaltered = run.model if self._reference is self._original else self._pass(self._original, run.model.media)
        effect, token_change = effect_of(sample.run, sample.parity, unaltered)
        fault = basis.fault or (sample.fault if given else None)
        if not fault and basis.parity.outcome != "diverges":
            fault = type_fault(stored, exact, diff)
        found = Measurements(
            generated=basis.parity,
            given=sample.parity if given else None,
            fault=fault,
            has_fresh=diff.fresh is not None,
            differences=(*self._of_loader(given, sample, on_cpu), *_met(sample), *self._of_device(run, on_cpu)),
            effect=effect,
            token_change=token_change,
            tested=self._original.is_tested,
        )
        verdict = decide(found, accept, strict)

        parity = sample.parity if fault and fault is sample.fault and not basis.fault else verdict.basis
        diagnosis = verdict.diagnosis
        if given and diagnosis and diagnosis in (basis.fault, basis.parity.diagnosis):
            diagnosis = replace(diagnosis, message=f"On a generated {basis.parity.input}: {diagnosis.message}")
        right = {"wrong_file": False, "unknown": None}.get(verdict.status, True)
        causes = dict.fromkeys(["the file"] * (right is False) + [known.name for known in verdict.differences])
        readable = given is None or given.loaded is not None
        delivery, token_errors = measure_delivery(run, unaltered.rows, readable)
        gaps = self._gaps()
        warnings = (*gaps, *filter(None, [self._limits_warning]))
        check = EncoderCheck(
            modality=self._original.modality,
            input=str(run.model.media),
            path=given.path if given else None,
            reference=self._original.name,
            status=verdict.status,
            passed=verdict.passed,
            known_differences=verdict.differences,
            diagnosis=diagnosis,
            correctness=Correctness(
                right, parity.input, parity.error, diff.limit, parity.stages, diff.deviations, warnings
            ),
            cost=measure_cost(stored, exact, diff),
            delivery=replace(delivery, matches=bool(right) and not causes, causes=tuple(causes)),
        )
        if right and diff.deviations:
            gaps.append(
                "Other inputs were not tried with what differs from vlmconv's own fresh conversion: "
                f"{some(diff.deviations, 3)}."
            )
        if run.model.views > 1:
            gaps.append(f"Only the last of the generated image's {run.model.views} views ran; --image runs all.")
        return Comparison(check, tuple(gaps), run, token_errors)

    @cached_property
    def basis(self) -> Sample:
        """The generated input. If llama.cpp resizes even that differently, the processor is made to do alike."""
        resizing = self._diff.resizing
        if resizing.keys().isdisjoint(self._generated.parity.met) or self._generated.fault:
            return self._generated
        alike = self._original.with_processor(ChainMap(*map(dict, resizing.values()))).for_file(self._metadata)
        return self._on_generated(ModelPass(alike, self._metadata, self._diff.graph.in_llama_cpp, None))

    @cached_property
    def _generated(self) -> Sample:
        return self._on_generated(self._pass(self._reference, None))

    def _on_generated(self, model: ModelPass) -> Sample:
        run = Run.of(self._diff.exact, model, self._runners, followed=True)
        fault = deviation_fault(run, self._diff, self._runners) or update_fault(self._diff)
        parity = measure_parity(run, self._diff, second_pass=not fault)
        if not fault and parity.outcome == "diverges":
            fault = needs_other_runtime(run, self._diff, self._runners)
        if self._limits_fault:  # Where even this input gets other tokens, their numbers say more.
            fault = (fault or parity.diagnosis if run.pairs is None else None) or self._limits_fault
        return Sample(run, parity, fault)

    def _on_given(self, given: Given) -> Sample:
        model = self._pass(self._reference, given.media, given.preprocessed)
        run = Run.of(self._diff.exact, model, self._runners, followed=True)
        parity = measure_parity(run, self._diff)
        if given.preprocessed:
            met = given.preprocessed.met(parity.outcome == "agrees", run.in_order, parity.error, run.rearranged)
            return Sample(run, replace(parity, outcome="masked" if met else "agrees", diagnosis=None, met=met), None)
        diverges = parity.outcome == "diverges"
        return Sample(run, parity, deviation_fault(run, self._diff, self._runners) if diverges else None)

    def _pass(self, reference: Reference, media: Media | None, preprocessed: Preprocessed | None = None) -> ModelPass:
        in_libmtmd, resizing = self._diff.graph.in_llama_cpp, tuple(self._diff.resizing)
        return ModelPass(reference, self._metadata, in_libmtmd, media, preprocessed, resizing)

    @cached_property
    def _generated_as_stored(self) -> Run:
        return Run.of(self._diff.stored, self._generated.run.model, self._runners)

    def _as_stored(self, sample: Sample, loaded: Media | None = None) -> Run:
        if self._diff.exact is self._diff.stored and not loaded:
            return sample.run
        if sample is self._generated:
            return self._generated_as_stored
        return Run.of(self._diff.stored, sample.run.model, self._runners, media=loaded)

    def _of_loader(self, given: Given | None, sample: Sample, stored: Run) -> tuple[Difference, ...]:
        """Another decoder is judged by its effect, which takes a pass of its own only if that may be large."""
        if given and given.differences == (DECODER,) and metrics.gap(stored.rows, sample.run.rows) > SEVERE:
            exact = Run.of(self._diff.exact, sample.run.model, self._runners, media=given.loaded)
            return (with_effect(metrics.gap(exact.rows, sample.run.rows), SEVERE),)
        return given.differences if given else ()

    def _of_device(self, run: Run, on_cpu: Run) -> tuple[Difference, ...]:
        gap = metrics.gap(run.rows, on_cpu.rows) if run is not on_cpu else 0
        if gap <= max(metrics.coarsest_type(self._diff.own.values())[1], _DEVICE_NOISE):
            return ()
        return (DEVICE.detailed(explanation=f"{DEVICE.explanation}, by a relative error of {gap:.2g}"),)

    def _gaps(self) -> list[str]:
        """Why the check of the file is less sharp than usual."""
        diff, gaps = self._diff, []
        if diff.fresh is None:
            gaps.append(
                "vlmconv makes no such file from this checkpoint today, so its keys, size limits and tensors were "
                "checked only by running it."
            )
        if diff.unknown:
            type_ = metrics.coarsest_type(diff.own[name] for name in diff.unknown)[0]
            gaps.append(
                f"The exact values of {counted(len(diff.unknown), 'tensor')} are not known ({some(diff.unknown, 2)}), "
                f"so an error that is smaller than the rounding of {type_} can pass. An f16 file has no such gap."
            )
        if diff.lost_update is None:
            gaps.append("Whether the file holds the adapter: its update is too faint beside the rounding of the type.")
        if not self.basis.run.model.rows.any():
            gaps.append(
                "The model's own embeddings are all zero, so agreeing shows nothing. Check that its projector was "
                "trained."
            )
        return gaps


def _met(sample: Sample) -> tuple[Difference, ...]:
    """The known differences that keep the runtime from producing the model's embeddings."""
    run, parity = sample.run, sample.parity
    if run.model.preprocessed:  # `preprocess` has said all that is left.
        return parity.met
    found = [*run.rearranged, *parity.met]
    if parity.outcome == "agrees" and not run.in_order and not run.rearranged:
        found += run.differences() or [OTHER_TOKENS]
    return tuple(dict.fromkeys(found))
