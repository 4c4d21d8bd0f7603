"""From the public type options to typed contents."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlmconv.core.errors import OutputError, UsageError
from vlmconv.core.findings import Findings, ProgressCallback
from vlmconv.core.text import some
from vlmconv.mmproj.contents import Contents, Draft
from vlmconv.mmproj.types import Role
from vlmconv.pipeline.options import PolicyOptions, pairs
from vlmconv.projectors.graphs import roles
from vlmconv.quant.assigning import assign
from vlmconv.quant.bounds import Overflows
from vlmconv.quant.encoding import QUANTIZER, is_small
from vlmconv.quant.policy import Policy
from vlmconv.writing.atomic import Output

if TYPE_CHECKING:
    from vlmconv.quant.calibration_file import Calibration


@dataclass(frozen=True)
class PreparedPolicy:
    """A policy made ready for one draft."""

    #: Gives the outtype and the contents, allowing for the overflows that a pass over the weights found.
    assign: Callable[[Findings, Overflows | None], tuple[str, Contents]]
    #: What else the bytes depend on, by name, for the lock: versions and digests.
    provenance: dict[str, str] = field(default_factory=dict)
    #: The local files that were read, for a build system to watch.
    inputs: tuple[Path, ...] = ()


def policy_of(options: Mapping[str, Any]) -> Policy:
    given = {name: options[name] for name in PolicyOptions.__optional_keys__ if options.get(name) is not None}
    if (policy := given.pop("policy", None)) is None:
        overrides = pairs(given.pop("tensor_type", None), "--tensor-type REGEX=TYPE", last=True)
        return Policy(tensor_type=overrides, **given)
    if not isinstance(policy, Policy):
        raise UsageError(f"policy must be a vlmconv.Policy, not a {type(policy).__name__}")
    if given:
        raise UsageError(f"a policy replaces {some(sorted(given))}; put all of it in the policy")
    return policy


def prepare_policy(
    draft: Draft,
    policy: Policy,
    progress: ProgressCallback | None,
    threads: int | None = None,
    locked_type: str | None = None,
) -> PreparedPolicy:
    """Load or measure the policy's calibration, unless the policy has an error that shows without it."""
    calibration: Calibration | None = None

    def typed(findings: Findings, overflows: Overflows | None) -> tuple[str, Contents]:
        if calibration and (unseen := _unmeasured(draft, calibration)):
            findings.warn(f"no calibration input reached {some(unseen, 3)}; they are quantized without it")
        return assign(draft, policy, findings, overflows, calibration, locked_type)

    if policy == Policy():
        return PreparedPolicy(typed)
    early = Findings()
    types = {entry.type for entry in typed(early, None)[1].entries}
    if early.problems:
        return PreparedPolicy(typed)
    provenance = {}
    if policy.is_budget or any(map(is_small, types)):  # A size budget may choose low-bit types in a later plan.
        provenance["quantizer"] = QUANTIZER
    if policy.calibrate is None:
        return PreparedPolicy(typed, provenance)
    if not policy.is_budget and all(type_.block == 1 for type_ in types):
        raise UsageError("--calibrate helps only quantized types; add --max-size, or an --outtype such as q5_k")
    calibration = _calibration(draft, policy.calibrate, policy.save_calibration, progress, threads)
    files = tuple(sorted(filter(Path.is_file, [policy.calibrate, *policy.calibrate.rglob("*")])))
    return PreparedPolicy(typed, {**provenance, "calibration": calibration.digest}, files)


def _calibration(
    draft: Draft, source: Path, saved: Path | None, progress: ProgressCallback | None, threads: int | None
) -> Calibration:
    output = Output(saved, flag="--save-calibration", override="delete it first") if saved else None
    if source.is_dir():
        from vlmconv.quant.calibration import calibrate

        if output:
            output.check()
            _check_writable(output.path)
        calibration = calibrate(draft, source, threads=threads, progress=progress)
    else:
        calibration = _load(source, draft)
    if output:
        with output.writing() as temporary:
            temporary.write_bytes((calibration.saved or calibration).to_bytes())
    return calibration


def _check_writable(path: Path) -> None:
    """Fail before a calibration that takes minutes."""
    folder = next(parent for parent in path.absolute().parents if os.path.exists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise OutputError(f"cannot write {path}; choose another --save-calibration")


def _load(path: Path, draft: Draft) -> Calibration:
    from vlmconv.quant.calibration_file import Calibration
    from vlmconv.quant.calibration_transfer import transferred

    if not (calibration := transferred(Calibration.load(path), draft)):
        raise UsageError(f"{path} was measured on other weights; give --calibrate a folder, to measure on these")
    return calibration


def _unmeasured(draft: Draft, calibration: Calibration) -> list[str]:
    matrices = (name for name, role in roles(draft.metadata, draft.tensors).items() if role is Role.MATRIX)
    return [name for name in matrices if name not in calibration.inputs]
