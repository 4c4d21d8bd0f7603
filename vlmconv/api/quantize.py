"""`quantize`: an existing mmproj in other types, without its source."""

import re
import time
from pathlib import Path
from typing import Unpack

from vlmconv.api.convert import ConvertResult
from vlmconv.api.options import Location, PolicyOptions, check_options
from vlmconv.api.outputs import guard_inputs, output_path
from vlmconv.api.policies import policy_of, prepare_policy
from vlmconv.api.recipe import Recipe
from vlmconv.findings import Findings, ProgressCallback
from vlmconv.mmproj.contents import Draft
from vlmconv.mmproj.graphs import graphs_of
from vlmconv.mmproj.reader import GgufFile, read_mmproj
from vlmconv.mmproj.rewrites import as_loaded
from vlmconv.quant.policy import Policy
from vlmconv.text import quoted, some
from vlmconv.writing.atomic import guard_output, replacing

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

    Given `tensor_type` alone, all other tensors keep their types.
    """
    start = time.perf_counter()
    check_options(options, PolicyOptions.__optional_keys__)
    policy, mmproj = policy_of(options), read_mmproj(file)
    if policy.outtype == "auto" and policy.max_size is None and (policy.calibrate or not policy.tensor_type):
        policy = Policy("q8_0", policy.tensor_type, None, policy.calibrate, policy.save_calibration)
    outtype = "mixed" if policy.outtype == "auto" else policy.outtype
    path = output_path(outfile, _AFFIXES.sub("", mmproj.path.stem), outtype)
    if not dry_run:
        guard_inputs([path], [mmproj.path, *filter(None, [policy.calibrate, policy.save_calibration])])
        guard_output(path, force)
    draft = Draft(mmproj.metadata, as_loaded(mmproj.metadata, mmproj.tensors))
    recipe = Recipe(str(Path(file)), prepare_policy(draft, policy, progress, threads), _examine(mmproj))
    plan = recipe.plan()
    if not dry_run:
        with replacing(path) as temporary:
            plan, _ = recipe.produce(plan, temporary, threads=threads, progress=progress)
    return ConvertResult(path, plan, not dry_run, time.perf_counter() - start)


def _examine(mmproj: GgufFile) -> Findings:
    findings = Findings()
    graphs = graphs_of(mmproj.metadata, mmproj.tensors)
    if not graphs:
        findings.problem("it declares neither a vision nor an audio encoder")
    for name, tensor in mmproj.tensors.items():
        if not tensor.size:
            findings.problem(f"tensor {quoted(name)} is empty")
    for graph in graphs:
        if not graph.complete:
            findings.warn(f"projector type {quoted(graph.projector)} is known only in part; the rest keeps its types")
    if rounded := sorted({tensor.type.name for tensor in mmproj.tensors.values() if tensor.type.block > 1}):
        findings.warn(f"the file already holds {some(rounded)}, and errors add up; an f16 file gives a better result")
    return findings
