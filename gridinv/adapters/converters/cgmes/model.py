"""The objects of a CGMES model, each with the attributes that all the profiles give it.

An object is the same in whichever file it is described, so profiles may share a file, and
CGMES 2.4.15 and 3.0 need no tables of their own.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from io import BytesIO
from math import isfinite

from lxml import etree

from gridinv.adapters.converters.cgmes.files import RDF, Documents
from gridinv.errors import GridError

# Attributes in any other namespace are a vendor's own, and may reuse the standard's names.
_STANDARD = ("iec.ch/TC57", "entsoe.eu", "cim.ucaiug.io")
_DRAWING = ("Diagram", "TextDiagram", "VisibilityLayer")


@dataclass(eq=False)
class Object:
    """An object. Its attributes go by their names without the class, as `r` for `ACLineSegment.r`.

    Attributes:
        clashes: The attributes to which two files give different values.
    """

    model: "Model"
    id: str
    kind: str
    values: dict[str, str] = field(default_factory=dict)
    clashes: set[str] = field(default_factory=set)

    def __str__(self) -> str:
        return f"{self.kind} {self.name or self.id!r}"

    @property
    def name(self) -> str:
        return self.values.get("name", "")

    def fault(self, problem: str) -> GridError:
        return GridError(f"{self.model.where}: {self} {problem}")

    def text(self, attribute: str) -> str:
        if attribute in self.clashes:
            raise self.fault(
                f"has two values of {attribute}, in several files of one profile. Give the files "
                "of one model at one time."
            )
        return self.values.get(attribute, "")

    def number(self, attribute: str, default: float | None = None) -> float:
        """With no default, it must be there. Exporters write NaN or INF for what they lack."""
        text = self.text(attribute)
        try:
            value = float(text or "nan")
        except ValueError:
            raise self.fault(f"has {text[:40]!r} as its {attribute}. Give a number.") from None
        if isfinite(value):
            return value
        if default is None:
            raise self.fault(f"has no {attribute}. Export the model with all its profiles.")
        return default

    def flag(self, attribute: str, default: bool) -> bool:
        text = self.text(attribute).lower()
        if text not in ("", "true", "false", "1", "0"):
            raise self.fault(f"has {text[:40]!r} as its {attribute}. Give true or false.")
        return text in ("true", "1") if text else default

    def choice(self, attribute: str) -> str:
        """The value of an enumeration, as `voltage` for `RegulatingControlModeKind.voltage`."""
        return self.text(attribute).rpartition(".")[2]

    def link(self, attribute: str) -> "Object | None":
        return self.model.objects.get(key_of(self.text(attribute)))

    def linked(self, kind: str, attribute: str) -> list["Object"]:
        """The objects whose class begins with `kind`, and whose attribute refers to this one."""
        return self.model.referring(kind, attribute).get(key_of(self.id), [])

    def solved(self, kind: str, attribute: str) -> "Object | None":
        """The state variable of this object."""
        found = self.linked(kind, attribute)
        if len({tuple(v for v in own.values.items() if v[0] != "mRID") for own in found}) > 1:
            raise self.fault(f"has several of {kind}. Give the files of one model at one time.")
        return found[0] if found else None

    @cached_property
    def terminals(self) -> list["Object"]:
        found = self.linked("Terminal", "ConductingEquipment")
        return sorted(found, key=lambda terminal: terminal.number("sequenceNumber", 0))

    @property
    def in_service(self) -> bool:
        state = self.solved("SvStatus", "ConductingEquipment")
        filed = self.flag("inService", self.flag("normallyInService", True))
        return state.flag("inService", filed) if state else filed

    @property
    def connected(self) -> list[bool]:
        """For each terminal."""
        return [self.in_service and own.flag("connected", True) for own in self.terminals]


def key_of(reference: str) -> str:
    """An ID, which is written as `_id`, `#_id` or `urn:uuid:id`."""
    return reference.rpartition("#")[2].removeprefix("urn:uuid:").removeprefix("_")


class Model:
    """The objects of all the documents, by `key_of` their IDs."""

    def __init__(self, documents: Documents) -> None:
        self.where, self.objects = documents.where, dict[str, Object]()
        self._referring: dict[tuple[str, str], dict[str, list[Object]]] = {}
        for data, name in documents.found.items():
            try:
                for element in _elements(data):
                    self._take(element, name)
            except etree.XMLSyntaxError as error:
                raise GridError(f"{name} is not XML ({error.msg}). Export it again.") from error
        self._by_kind: dict[str, list[Object]] = defaultdict(list)
        for own in self.objects.values():
            self._by_kind[own.kind].append(own)
        self._check()

    def all(self, kind: str) -> list[Object]:
        """The objects whose class begins with `kind`."""
        return [own for k, group in self._by_kind.items() if k.startswith(kind) for own in group]

    def referring(self, kind: str, attribute: str) -> dict[str, list[Object]]:
        if (kind, attribute) not in self._referring:
            found = self._referring[kind, attribute] = {}
            for own in self.all(kind):
                found.setdefault(key_of(own.text(attribute)), []).append(own)
        return self._referring[kind, attribute]

    @cached_property
    def equipment(self) -> list[Object]:
        """All that has a terminal."""
        return [own for own in self.objects.values() if own.terminals]

    def _take(self, element: etree._Element, name: str) -> None:
        kind, new = element.tag.rpartition("}")[2], element.get(f"{RDF}ID")
        if kind == "DifferenceModel":
            raise GridError(f"{name} is a DifferenceModel. Export the full model.")
        label = new or element.get(f"{RDF}about", "").rpartition("#")[2]
        if not label or kind == "FullModel" or kind.startswith(_DRAWING):
            return
        own = self.objects.setdefault(key_of(label), Object(self, label, kind))
        for child in element.iterchildren(etree.Element):
            space, _, tag = child.tag.rpartition("}")
            value = (child.get(f"{RDF}resource") or child.text or "").strip()
            if not value or not any(mark in space for mark in _STANDARD):
                continue
            attribute = tag.rpartition(".")[2]
            # Other profiles may describe an object under a more general class, but never name it.
            if attribute == "name" and not own.name:
                own.kind = kind
            if not _same(own.values.setdefault(attribute, value), value):
                own.clashes.add(attribute)
        if new:
            own.id, own.kind = new, kind

    def _check(self) -> None:
        terminals = self.all("Terminal")
        profiles = {
            "equipment (EQ)": (terminals, {"ConductingEquipment"}),
            "steady state hypothesis (SSH)": (self.equipment + terminals, {"connected", "p"}),
            "topology (TP)": (terminals, {"ConnectivityNode", "TopologicalNode"}),
        }
        for profile, (objects, attributes) in profiles.items():
            if not any(attributes & own.values.keys() for own in objects):
                raise GridError(
                    f"{self.where} has no {profile} profile. Give the folder or the zip that "
                    "holds all the model's files, or a pattern such as 'model/*.xml'."
                )
        for terminal in terminals:
            if not terminal.link("ConductingEquipment"):
                raise terminal.fault("belongs to no equipment in the files. Add its EQ profile.")


def _elements(data: bytes) -> Iterator[etree._Element]:
    """The children of the root, each dropped once it is read."""
    for _, element in etree.iterparse(BytesIO(data), resolve_entities=False):
        parent = element.getparent()
        if parent is not None and parent.getparent() is None:
            yield element
            element.clear()


def _same(first: str, second: str) -> bool:
    try:
        return first == second or float(first) == float(second)
    except ValueError:
        return key_of(first).lower() == key_of(second).lower()
