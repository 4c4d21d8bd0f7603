"""Gives the three answers for one encoder of a file, input by input."""

from collections import ChainMap
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from vlmconv.declaration import Affects, Difference
from vlmconv.running.media import Media
from vlmconv.tensor import Floats
from vlmconv.verification import cost, metrics
from vlmconv.verification.curing import Cure
from vlmconv.verification.diagnosis import stages
from vlmconv.verification.inputs import Given
from vlmconv.verification.passes import ModelPass, Run, Runners, plain_metadata
from vlmconv.verification.proof import Finding, Proof
from vlmconv.verification.references.base import Reference
from vlmconv.verification.restoring import Restoration
from vlmconv.verification.results import Delivery, Diagnosis, EncoderCheck, KnownDifference, TypeCost

#: What the F16 arithmetic of a GPU may add to the cost of any type.
_DEVICE_NOISE = 0.06

OTHER_ROWS = Difference(
    "other rows", "llama.cpp gives rows that the model lacks, leaves some out, or moves them", "", Affects.EVERY_INPUT
)
UNEXPLAINED = Difference(
    "unexplained",
    "A fresh conversion does no better on this input, for a reason that vlmconv does not know",
    "An input of the generated one's size avoids it. Please report this.",
)
DEVICE = Difference("device", "The device computes other rows than the CPU", "Keep the encoder on the CPU.")


@dataclass(frozen=True)
class Comparison:
    """A check, with what the report draws."""

    check: EncoderCheck
    #: The file as it is stored, on what the runtime makes of the input.
    run: Run
    #: The relative error of each of the model's rows; NaN where it was not compared.
    token_errors: metrics.Values


class Examination:
    """The file is proven once, on the generated input, which is made to meet no difference that could hide a fault."""

    def __init__(self, restoration: Restoration, original: Reference, runners: Runners, strict: bool) -> None:
        self._restoration, self._original, self._runners, self._strict = restoration, original, runners, strict
        self._metadata = plain_metadata(restoration.stored)
        self._reference = original.for_file(self._metadata)
        self._proof = Proof(restoration, runners)

    def compare(self, given: Given | None = None) -> Comparison:
        """On an input of the user's, or on the generated one."""
        proof, finding = self.proven, self._generated
        if given:
            finding = self._proof.on_given(self._model_pass(self._reference, given.media, given.cure))
            if proof.agrees is not False and (finding.blames_file or (finding.agrees and not proof.agrees)):
                proof = finding
        loaded = given.loaded if given and given.loaded is not given.media else None
        on_cpu = self._as_stored(finding, loaded)
        run = on_cpu
        if self._runners.device:
            run = Run.of(self._restoration.stored, on_cpu.model, self._runners, media=loaded, on_device=True)
        # What is due to the loader is not the type's.
        stored, restored = (self._as_stored(self._generated), self._generated.run) if loaded else (on_cpu, finding.run)
        if proof.agrees is not False and (fault := cost.type_fault(stored, restored, self._restoration)):
            proof = replace(proof, agrees=False, diagnosis=fault)
        differences = self._differences(given, proof, finding, metrics.gap(run.rows, on_cpu.rows))
        diagnosis = self._diagnosis(given, proof, finding, differences)
        price = cost.measure(stored, restored, self._restoration)
        return self._comparison(given, run, proof, price, differences, diagnosis)

    @cached_property
    def _generated(self) -> Finding:
        return self._proof.on_generated(self._model_pass(self._reference, None))

    @cached_property
    def proven(self) -> Finding:
        """The first answer. If the processor resizes even the generated input otherwise, it is made to do alike."""
        resizing = self._restoration.resizing
        if resizing.keys().isdisjoint(self._generated.met):
            return self._generated
        alike = self._original.with_processor(ChainMap(*map(dict, resizing.values()))).for_file(self._metadata)
        return self._proof.on_generated(ModelPass(alike, self._metadata, self._restoration.graph.in_llama_cpp, None))

    @cached_property
    def _generated_as_stored(self) -> Run:
        return Run.of(self._restoration.stored, self._generated.run.model, self._runners)

    def _model_pass(self, reference: Reference, media: Media | None, cure: Cure | None = None) -> ModelPass:
        in_libmtmd, resizing = self._restoration.graph.in_llama_cpp, tuple(self._restoration.resizing)
        return ModelPass(reference, self._metadata, in_libmtmd, media, cure, resizing)

    def _as_stored(self, finding: Finding, loaded: Media | None = None) -> Run:
        if self._restoration.restored is self._restoration.stored and not loaded:
            return finding.run
        if finding is self._generated:
            return self._generated_as_stored
        return Run.of(self._restoration.stored, finding.run.model, self._runners, media=loaded)

    def _differences(
        self, given: Given | None, proof: Finding, finding: Finding, device_gap: float
    ) -> list[Difference]:
        """All that keeps the runtime from delivering the model's rows, but for faults of the file."""
        run = finding.run
        found = [*(given.differences if given else ()), *run.rearranged, *finding.met]
        if run.model.cure:  # It has said all that is left.
            found = list(finding.met)
        if finding.agrees and not run.in_order and not run.rearranged:
            found += run.differences() or [OTHER_ROWS]
        if finding.agrees is False and proof.agrees is not False:
            found.append(UNEXPLAINED)
        if device_gap > max(metrics.coarsest_type(self._restoration.own.values())[1], _DEVICE_NOISE):
            found.append(DEVICE.detailed(explanation=f"{DEVICE.explanation}, by a relative error of {device_gap:.2g}"))
        return list(dict.fromkeys(found))

    def _diagnosis(
        self, given: Given | None, proof: Finding, finding: Finding, differences: list[Difference]
    ) -> Diagnosis | None:
        """Why the check fails, if it does."""
        generated = f"a generated {self._generated.run.model.media}"
        if proof.diagnosis:
            prefix = f"On {generated}: " if proof.run is not finding.run else ""
            return replace(proof.diagnosis, message=prefix + proof.diagnosis.message)
        if proof.agrees is None:
            message = f"The file cannot be proven, because even {generated} meets a known difference of the runtime"
            return Diagnosis("runtime", f"{message}: {_names(proof.met)}.")
        if finding.diagnosis:
            return finding.diagnosis
        failing = [
            each for each in differences if self._strict or (each.avoidable and (given or each.name == DEVICE.name))
        ]
        if not failing:
            return None
        return Diagnosis(
            "runtime",
            f"This input meets a known difference of the runtime: {_names(failing)}. The file is not at fault.",
        )

    def _comparison(
        self,
        given: Given | None,
        run: Run,
        proof: Finding,
        price: TypeCost,
        differences: list[Difference],
        diagnosis: Diagnosis | None,
    ) -> Comparison:
        model, readable = run.model, given is None or given.loaded is not None
        token_errors = np.full(len(model.rows), np.nan)
        cosines: metrics.Values = np.empty(0)
        if readable and run.pairs:
            ours, theirs = run.pairs
            token_errors[theirs] = metrics.token_errors(run.rows[ours], model.rows[theirs])
            cosines = metrics.cosines(run.rows[ours], model.rows[theirs])
        trained = self._unaltered_rows(model)
        if trained is not model.rows and trained.shape == model.rows.shape:
            differences = [
                _measured(each, model.rows, trained) if each in run.rearranged[:1] else each for each in differences
            ]
        comparable = readable and run.rows.shape == trained.shape
        causes = ["the file"] * (proof.agrees is False) + [difference.name for difference in differences]
        stored_type, usual = metrics.coarsest_type(self._restoration.own.values())
        check = EncoderCheck(
            modality=self._reference.modality,
            input=str(model.media),
            reference=self._reference.name,
            passed=diagnosis is None,
            tokens=len(run.rows) * readable,
            reference_tokens=len(model.rows),
            compared_tokens=len(cosines),
            relative_error=run.error() if readable else None,
            min_cosine=float(cosines.min()) if len(cosines) else None,
            mean_cosine=float(cosines.mean()) if len(cosines) else None,
            stored_type=stored_type,
            limit=usual,
            stages=stages(run.errors) if readable else (),
            known_differences=tuple(map(KnownDifference.of, differences)),
            diagnosis=diagnosis,
            path=given.path if given else None,
            correctness=self._proof.answer(proof),
            cost=price,
            delivery=Delivery(
                matches=not causes,
                relative_error=metrics.relative_error(run.rows, trained) if comparable else None,
                model_tokens=len(trained),
                causes=tuple(dict.fromkeys(causes)),
                preprocessed=model.cure.image.size if model.cure else None,
                flags=model.cure.flags.words() if model.cure else (),
            ),
        )
        return Comparison(check, run, token_errors)

    def _unaltered_rows(self, model: ModelPass) -> Floats:
        return model.rows if self._reference is self._original else self._model_pass(self._original, model.media).rows


def _measured(alteration: Difference, altered: Floats, trained: Floats) -> Difference:
    error = metrics.relative_error(altered, trained)
    moved = f"On this input, that moves the model's rows by a relative error of {error:.2g}"
    return alteration.detailed(explanation=f"{alteration.explanation}. {moved}")


def _names(differences: list[Difference] | tuple[Difference, ...]) -> str:
    return ", ".join(dict.fromkeys(difference.name for difference in differences))
