"""From a list of operations to the kernel launches that carry it out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from flowlayers.backends.cuda.compiling import Launch
from flowlayers.backends.cuda.elementwise import elementwise_launch
from flowlayers.backends.cuda.gather import gather_launch
from flowlayers.backends.cuda.product import product_launches
from flowlayers.compiler.kernels import Gather, Map, Operation, Product, Reduce
from flowlayers.compiler.views import Buffer

Span = tuple[int, int]


def launches(operations: Sequence[Operation], multiprocessors: int, tf32: bool) -> Iterator[Launch]:
    for group in _groups(operations):
        first = group.operations[0]
        if isinstance(first, Product):
            yield from product_launches(first, multiprocessors, tf32)
        elif isinstance(first, Gather):
            yield gather_launch(first)
        else:
            yield elementwise_launch([operation for operation in group.operations if isinstance(operation, Map)])


class _Group:
    """Operations that share a launch, and the memory that they use. Temporaries overlap, so it goes by address."""

    def __init__(self, operation: Operation) -> None:
        self.operations, self.kind = [operation], _kind(operation)
        self.reads, self.writes = _spans(operation.reads), _spans(operation.writes)

    def add(self, other: _Group) -> None:
        self.operations += other.operations
        self.reads |= other.reads
        self.writes |= other.writes

    def conflicts_with(self, other: _Group) -> bool:
        """Whether the order of the two matters."""
        if self._fill is not None and self._fill == other._fill:
            return False  # As when the four sides of a border are zeroed.
        pairs = (self.writes, other.reads | other.writes), (self.reads, other.writes)
        return any(a < d and c < b for first, second in pairs for a, b in first for c, d in second)

    @property
    def _fill(self) -> object:
        """What the operations write, if that is one and the same constant everywhere."""
        if self.reads or not all(type(each) is Map and len(each.outputs) == 1 for each in self.operations):
            return None
        fills = {(each.formula, repr(each.constants)) for each in self.operations if isinstance(each, Map)}
        return fills.pop() if len(fills) == 1 else None


def _groups(operations: Sequence[Operation]) -> list[_Group]:
    """Each Map or Reduce joins an earlier one of its formula, if it depends on nothing from there on."""
    groups: list[_Group] = []
    latest: dict[object, int] = {}
    for new in map(_Group, operations):
        place = latest.get(new.kind)
        if place is None or any(group.conflicts_with(new) for group in reversed(groups[place:])):
            if new.kind is not None:
                latest[new.kind] = len(groups)
            groups.append(new)
        else:
            groups[place].add(new)
    return groups


def _kind(operation: Operation) -> object:
    if not isinstance(operation, Map):
        return None
    return operation.formula, operation.combine if isinstance(operation, Reduce) else None


def _spans(buffers: Sequence[Buffer]) -> set[Span]:
    return {(buffer.storage.address, buffer.storage.address + 4 * buffer.size) for buffer in buffers}
