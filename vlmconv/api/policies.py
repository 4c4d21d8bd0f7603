"""From the public type options to typed contents."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from vlmconv.api.options import Options, pairs
from vlmconv.findings import Findings, ProgressCallback
from vlmconv.mmproj.contents import Contents, Draft
from vlmconv.quant.policy import Policy, assign


@dataclass(frozen=True)
class Typing:
    """A policy made ready for one draft."""

    #: Gives the outtype and the contents, keeping the named tensors in a type that they cannot overflow.
    assign: Callable[[Findings, Collection[str]], tuple[str, Contents]]
    #: What else the bytes depend on, by name, for the lock: versions and digests.
    provenance: dict[str, str] = field(default_factory=dict)
    #: The local files that were read, for a build system to watch.
    inputs: tuple[Path, ...] = ()


def policy_of(options: Options) -> Policy:
    overrides = pairs(options.get("tensor_type"), "--tensor-type REGEX=TYPE", last=True)
    outtype = (options.get("outtype") or "auto").lower()
    return options.get("policy") or Policy(outtype, tuple((pattern, str(name).lower()) for pattern, name in overrides))


def prepare_typing(draft: Draft, policy: Policy, progress: ProgressCallback | None) -> Typing:
    return Typing(lambda findings, overflowed: assign(draft, policy, findings, overflowed))
