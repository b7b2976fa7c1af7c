"""Numbers that are one element's name and another's index, as where names count from 1."""

from collections import defaultdict
from collections.abc import Iterable

from gridinv.errors import SensorError, listing
from gridinv.physics.grid import Branch, Grid, Label, Load, Source


class Numbering:
    """Turns the numbers in a user's table into indices, and guesses at none.

    Args:
        used: Each (kind, label) of the table that is not said to be a name or an index. If those
            of one kind are all indices, and one of them is nobody's name, they are indices.
    """

    def __init__(self, grid: Grid, used: Iterable[tuple[str, Label]] = ()) -> None:
        parts: tuple[Branch | Load | Source, ...] = (*grid.branches, *grid.loads, *grid.sources)
        entries = [("bus", node.bus, node.name) for node in grid.nodes]
        entries += [(part.kind, part.index, part.name) for part in parts]
        self._indices = {(kind, _key(index)) for kind, index, _ in entries}
        self._named: dict[tuple[str, str], set[Label]] = defaultdict(set)
        for kind, index, name in entries:
            self._named[kind, _key(name)].add(index)
        keys = {(kind, _key(label)) for kind, label in used if _key(label).isdecimal()}
        self._by_index = {kind for kind, _ in keys - self._named.keys()}
        self._by_index -= {kind for kind, _ in keys - self._indices}

    def is_ambiguous(self, kind: str, label: Label) -> bool:
        key = kind, _key(label)
        names = {_key(index) for index in self._named.get(key, ())}
        return key in self._indices and key[1].isdecimal() and bool(names - {key[1]})

    def index(self, kind: str, label: Label, by: str = "") -> Label:
        """The label as `Locator` takes it. `by` is `name`, `index` or ""."""
        named = sorted(self._named.get((kind, _key(label)), ()))
        if by == "name" and _key(label).isdecimal():
            if len(named) > 1:
                raise SensorError(
                    f"{len(named)} elements of type {kind} are named {label} ({listing(named)}). "
                    "Give the index."
                )
            if not named:
                raise SensorError(f"no {kind} in service is named {label}. Check element_by.")
            return named[0]
        if not by and kind not in self._by_index and self.is_ambiguous(kind, label):
            raise SensorError(
                f"{label} is the index of one {kind} and the name of another (index "
                f"{listing(named)}). Add a column element_by that says name or index."
            )
        return label


def _key(label: Label) -> str:
    return str(label).strip().casefold()
