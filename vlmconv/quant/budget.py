"""Spends a number of bytes on tensors, where each byte removes the most error."""

import heapq
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vlmconv.mmproj.types import TensorType


class Option(NamedTuple):
    """One way to store a tensor. `error` is its share of the embeddings' squared error; shares add up."""

    size: int
    error: float
    type: TensorType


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
