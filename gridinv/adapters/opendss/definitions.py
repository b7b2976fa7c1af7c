"""What a script has said of each object, which OpenDSS does not keep apart from its defaults."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from hashlib import sha256

from gridinv.adapters.opendss.syntax import Parameter

BUSES = ("bus", "bus1", "bus2", "buses")
_CONNECTION = (*BUSES, "phases", "conn", "conns")
# No correction rests on these.
_INCIDENTAL = ("faultrate", "pctperm", "repair", "enabled")
_REFERENCES = {
    "linecode": "linecode",
    "xfmrcode": "xfmrcode",
    "geometry": "linegeometry",
    "spacing": "linespacing",
    **dict.fromkeys(("wire", "wires"), "wiredata"),
    **dict.fromkeys(("cncable", "cncables"), "cndata"),
    **dict.fromkeys(("tscable", "tscables"), "tsdata"),
}


class Definitions:
    """The properties that were given to each `class.name`, in lower case and in their order."""

    def __init__(self) -> None:
        self._given: dict[str, list[Parameter]] = defaultdict(list)

    def __contains__(self, key: str) -> bool:
        return key.lower() in self._given

    def add(self, key: str, given: Iterable[Parameter]) -> None:
        self._given[key.lower()] += [(name, value.lower()) for name, value in given]

    def matching(self, kind: str, pattern: str) -> list[str]:
        """The objects that `BatchEdit kind.pattern` edits."""
        try:
            search = re.compile(pattern, re.IGNORECASE).search
        except re.error as error:
            raise ValueError(f"{pattern!r} is no regular expression: {error}.") from error
        names = (key.partition(".") for key in self._given)
        return [f"{kind}.{name}" for own, _, name in names if own == kind and search(name)]

    def of(self, key: str) -> Iterator[Parameter]:
        """Its own properties, then those of the codes, wires and elements that it takes after."""
        keys = [key.lower()]
        for own in keys:
            for name, value in self._given.get(own, ()):
                yield name, value
                if kind := own.partition(".")[0] if name == "like" else _REFERENCES.get(name):
                    named = (f"{kind}.{word}" for word in (value, *re.split(r"[\s,]+", value)))
                    keys += [other for other in dict.fromkeys(named) if other not in keys]

    def values(self, key: str, *names: str) -> list[str]:
        """Each value that `of` has for one of these properties."""
        return [value for name, value in self.of(key) if name in names]

    def last(self, key: str, *names: str) -> Parameter:
        """Of these properties, the one that it was given last, or else what it is `like` was."""
        key, seen = key.lower(), set()
        while key not in seen:
            seen.add(key)
            given = [own for own in self._given.get(key, ()) if own[0] in (*names, "like")]
            if given and given[-1][0] != "like":
                return given[-1]
            key = f"{key.partition('.')[0]}.{given[-1][1]}" if given else key
        return "", ""

    def checksum(self, key: str, edit: Iterable[Parameter]) -> str:
        """Of what an edit rests on: the object's connection if it moves a bus, or else the rest."""
        moves = any(name in BUSES for name, _ in edit)
        facts, winding = [str(key in self)], ""
        for name, value in self.of(key):
            if name == "wdg":
                winding = value
            elif name not in _INCIDENTAL and (name in _CONNECTION) == moves:
                facts.append(f"{winding} {name}={' '.join(value.replace(',', ' ').split())}")
        return sha256("\n".join(facts).encode()).hexdigest()[:8]
