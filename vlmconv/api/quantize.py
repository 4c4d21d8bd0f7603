"""`quantize`: an existing mmproj in other types, without its source."""

import re
import time
from pathlib import Path
from typing import Unpack

from vlmconv.api.convert import ConvertResult
from vlmconv.core.errors import PlanError
from vlmconv.core.findings import Findings, ProgressCallback
from vlmconv.core.text import quoted, some
from vlmconv.mmproj.contents import Draft
from vlmconv.mmproj.reader import GgufFile, read_mmproj
from vlmconv.pipeline.options import Location, PolicyOptions, check_options
from vlmconv.pipeline.outputs import guard_inputs, mmproj_output, origin_of
from vlmconv.pipeline.policies import policy_of, prepare_policy
from vlmconv.pipeline.recipe import Recipe
from vlmconv.projectors.audit import aborts, audit_contents
from vlmconv.projectors.rewrites import as_loaded
from vlmconv.quant.policy import Policy

#: What `mmproj-name-f16.gguf` has beside the name.
_AFFIXES = re.compile(r"^mmproj[-_.]?|[-_.](b?f16|fp16|f32|q\d_\w{1,3}|mixed)$", re.IGNORECASE)


def quantize(
    file: Location,
    outfile: Location | None = None,
    *,
    threads: int | None = None,
    force: bool = False,
    dry_run: bool = False,
    progress: ProgressCallback | None = None,
    **options: Unpack[PolicyOptions],
) -> ConvertResult:
    """Write a copy of an mmproj with the types of a policy, by default q8_0. The original is never replaced.

    Given `tensor_type` alone, all other tensors keep their types. A file in which `inspect` finds an error is
    refused, unless the error is a tensor's type, which is repaired.
    """
    start = time.perf_counter()
    check_options(options, PolicyOptions.__optional_keys__)
    policy, mmproj = policy_of(options), read_mmproj(file, watched=True)
    findings = _examine(mmproj)
    if findings.problems:
        raise PlanError(str(Path(file)), findings.problems)
    if policy.outtype == "auto" and policy.max_size is None and (policy.calibrate or not policy.tensor_type):
        policy = Policy("q8_0", policy.tensor_type, None, policy.calibrate, policy.save_calibration)
    outtype = "mixed" if policy.outtype == "auto" else policy.outtype
    output = mmproj_output(outfile, _AFFIXES.sub("", mmproj.path.stem), outtype, force, origin_of(file, {}))
    if not dry_run:
        guard_inputs([output.path], [mmproj.path, *filter(None, [policy.calibrate, policy.save_calibration])])
        if policy.calibrate and policy.calibrate.is_dir():
            output.check()  # Fail before a long calibration.
    draft = Draft(mmproj.metadata, as_loaded(mmproj.metadata, mmproj.tensors))
    recipe = Recipe(str(Path(file)), prepare_policy(draft, policy, progress, threads), findings)
    plan = recipe.plan()
    if not dry_run:
        output.check(plan.size)
        with output.writing() as temporary:
            plan, _ = recipe.produce(plan, temporary, threads=threads, progress=progress)
    return ConvertResult(output.path, plan, not dry_run, time.perf_counter() - start)


def _examine(mmproj: GgufFile) -> Findings:
    findings = Findings()
    encoders = audit_contents(mmproj, findings)
    for name, tensor in mmproj.tensors.items():
        if not tensor.size:
            findings.problem(f"tensor {quoted(name)} is empty")
    for encoder in encoders:
        projector = quoted(encoder.graph.projector)
        if not encoder.graph.complete:
            unknown = "" if encoder.is_known else ". Only a newer llama.cpp than vlmconv knows can load it"
            findings.warn(f"projector type {projector} is known only in part; the rest keeps its types{unknown}")
        if unsafe := [tensor.origin for tensor, role in encoder.typed_tensors() if aborts(role, tensor.type)]:
            findings.warn(
                f"repaired the type of {some(unsafe)}, on which the runtime aborts; lost precision stays lost"
            )
    if rounded := sorted({tensor.type.name for tensor in mmproj.tensors.values() if tensor.type.block > 1}):
        findings.warn(
            f"the file already holds {some(rounded)}, and rounding errors add up; an f16 file gives a better result"
        )
    return findings
