"""Mixed precision: chooses the types that give the least error within a size."""

import heapq
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from vlmconv.core.findings import Findings
from vlmconv.mmproj.contents import Contents, Entry
from vlmconv.mmproj.reader import GgufTensor, aligned
from vlmconv.mmproj.types import F16, TensorType
from vlmconv.quant.policy import MIXES, Policy
from vlmconv.quant.priors import expected_errors

Errors = Mapping[TensorType, float]


class Option(NamedTuple):
    """One way to store a tensor. `error` is its share of the embeddings' squared error; shares add up."""

    size: int
    error: float
    type: TensorType


def fit_budget(
    contents: Contents, free: Collection[str], policy: Policy, measured: Mapping[str, Errors], findings: Findings
) -> Contents:
    """Choose the types of the `free` matrices for `max_size` or a mix, from measured errors or else expected ones."""
    entries = {entry.name: entry for entry in contents.entries}
    chosen = [entries[name] for name in sorted(free)]
    options = {e.name: _options(e, measured.get(e.name) or expected_errors(e.name, entries)) for e in chosen}
    if policy.max_size is None:
        bits = MIXES[policy.outtype]
        budget = sum(int(e.tensor.size * bits / 8) if len(options[e.name]) > 1 else e.nbytes for e in chosen)
    else:
        budget = policy.max_size - contents.size + sum(aligned(entry.nbytes) for entry in chosen)
        if (missing := least_size(options) - budget) > 0:
            least = policy.max_size + missing
            findings.problem(
                f"no choice of types fits {policy.max_size} bytes: the smallest file has {least}. "
                f"Give --max-size {_rounded_up(least)} or more"
            )
    for name, type_ in spend(options, budget).items():
        entry, basis = entries[name], "measured" if name in measured else "expected"
        reason = f"{entry.reason}; least {basis} error for the size"
        if entry.shape[-1] % 32:
            reason = f"rows of {entry.shape[-1]} fill no blocks"
        entries[name] = replace(entry, type=type_, reason=reason)
    return Contents(contents.metadata, tuple(entries.values()))


def _options(entry: Entry, errors: Errors) -> list[Option]:
    fitting = {type_: error for type_, error in {**errors, F16: 0.0}.items() if type_.fits(entry.shape)}
    if isinstance(entry.tensor, GgufTensor) and entry.tensor.type.block > 1:
        fitting[entry.tensor.type] = 0  # No type gives back what an earlier rounding took.
    return [Option(aligned(type_.nbytes(entry.shape)), error, type_) for type_, error in fitting.items()]


def _rounded_up(size: int) -> str:
    return f"{-(-size // 10**5) / 10}M" if size > 10**6 else f"{-(-size // 1000)}K"


def least_size(options: Mapping[str, Sequence[Option]]) -> int:
    return sum(min(option.size for option in each) for each in options.values())


def spend(options: Mapping[str, Sequence[Option]], budget: int) -> dict[str, TensorType]:
    """Start each tensor at its smallest, then take the most profitable upgrade that fits until none does."""
    chosen = {name: min(each, key=lambda option: (option.size, option.error)) for name, each in options.items()}
    left = budget - least_size(options)
    upgrades: list[tuple[float, str, int, int]] = []

    def offer(name: str) -> None:
        now = chosen[name]
        for index, option in enumerate(options[name]):
            if option.size > now.size and option.error < now.error:
                rate = (option.error - now.error) / (option.size - now.size)
                heapq.heappush(upgrades, (rate, name, index, now.size))

    for name in options:
        offer(name)
    while upgrades:
        _, name, index, from_size = heapq.heappop(upgrades)
        option = options[name][index]
        if chosen[name].size == from_size and option.size - from_size <= left:
            left -= option.size - from_size
            chosen[name] = option
            offer(name)
    return {name: option.type for name, option in chosen.items()}
