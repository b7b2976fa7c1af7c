"""Matching the names in a table of readings to sensors, and telling of those that match none."""

import re
from collections import Counter
from collections.abc import Sequence
from copy import copy
from difflib import get_close_matches
from typing import Self

from gridinv.errors import listing

_EXPLAINED = 3  # names that get a sentence each; a search for the nearest is slow
SKIP = "with --skip-unknown (skip_unknown=True)"


def folded(name: object) -> str:
    return re.sub(r"[\s._]+", "_", str(name).strip().casefold())


class Names:
    """Finds a sensor by its name, in any letter case and spacing if that leaves no doubt.

    Attributes:
        meter: The name of the file being read, without its suffix, or "".
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.all, self.meter = names, ""
        self._exact = {name: k for k, name in enumerate(names)}
        loose = list(map(folded, names))
        counts = Counter(loose)
        self._loose = {name: k for k, name in enumerate(loose) if counts[name] == 1}
        parts = [name.rpartition(".") for name in names if "." in name]
        self.meters, self._channels = ({folded(part[k]) for part in parts} for k in (0, 2))

    def within(self, meter: str) -> Self:
        """The names as the file `meter` has them: `v1` is also the sensor `meter.v1`."""
        names = copy(self)
        names.meter = meter
        return names

    def find(self, name: object) -> int | None:
        text = str(name).strip()
        spellings = (text, f"{self.meter}.{text}") if self.meter else (text,)
        for spelling in spellings:
            if spelling in self._exact:
                return self._exact[spelling]
        return next((self._loose[s] for s in map(folded, spellings) if s in self._loose), None)

    def is_channel(self, name: str) -> bool:
        """Whether some sensor's name is a meter's, a dot and this."""
        return folded(name) in self._channels

    def in_full(self, name: str, others: Sequence[str] = ()) -> str:
        """The name that the sensor table would need for this, which is in a file with `others`."""
        is_meter = folded(self.meter) in self.meters or any(map(self.is_channel, (name, *others)))
        prefix = f"{self.meter}." if self.meter and is_meter else ""
        return prefix + name.removeprefix(prefix)

    def hint(self, name: str, what: str = "sensors") -> str:
        near = get_close_matches(folded(name), self._loose, n=1, cutoff=0.4)
        if near:
            return f"The nearest is {self.all[self._loose[near[0]]]!r}."
        return f"The {what} are {listing(self.all)}."


class UnknownNames:
    """Gathers the names that are no sensor's over all files, to be told once.

    Args:
        what: What the known names are of.
        remedy: What else to do about one than to rename it or pass over it.

    Attributes:
        found: What each heads, `column` or `name`, and its first file.
        files: The files that have no sensor's column at all.
    """

    def __init__(
        self, names: Names, what: str = "sensor", remedy: str = "add {} to the sensor table"
    ) -> None:
        self._names, self._what, self._remedy = names, what, remedy
        self.found: dict[str, tuple[str, str]] = {}
        self.files: list[str] = []

    def problems(self) -> list[str]:
        names = list(self.found)
        many = len(names) > _EXPLAINED
        it, others = ("them", f" Nor are these: {listing(names[1:])}.") if many else ("it", "")
        remedy = f"Rename {it}, {self._remedy.format(it)}, or pass over {it} {SKIP}."
        return [f"{self._explained(n)}{others} {remedy}" for n in (names[:1] if many else names)]

    def notes(self) -> list[str]:
        files = f" Nothing is read from {listing(self.files, 4)}." if self.files else ""
        note = f"These are not {self._what}s, and were passed over: {listing(self.found)}.{files}"
        return [note] if self.found else []

    def _explained(self, name: str) -> str:
        noun, file = self.found[name]
        where, hint = f"{file}: " if file else "", self._names.hint(name, f"{self._what}s")
        return f"{where}The {noun} {name[:80]!r} is not a {self._what}'s name. {hint}"
