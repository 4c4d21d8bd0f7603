"""A mapping whose names are known and whose tensors are made on demand."""

from collections.abc import Callable, Collection, Iterator, Mapping

from vlmconv.core.tensor import Tensor


class Table(Mapping[str, Tensor]):
    """Each tensor is made once, so that all who ask share it, and testing for a name never opens a file."""

    def __init__(self, names: Collection[str], make: Callable[[str], Tensor]) -> None:
        self._names = names
        self._make = make
        self._made: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._made[name] if name in self._made else self._made.setdefault(name, self._make(name))

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
