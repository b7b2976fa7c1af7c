"""Writes small CGMES models, in either version and with the profiles in any files."""

import zipfile

import numpy as np

SPACES = {2: "http://iec.ch/TC57/2013/CIM-schema-cim16#", 3: "http://iec.ch/TC57/CIM100#"}
PROFILES = ("EQ", "SSH", "TP", "SV")


class Writer:
    """A bus-branch model. A value `#id` refers to an object, and `@Kind.value` is a choice."""

    def __init__(self, kv, version=2):
        self.kv, self.version, self.parts = kv, version, {own: {} for own in PROFILES}
        for level in set(kv.values()):
            self.add("EQ", "BaseVoltage", f"kv{level}", nominalVoltage=level)
        for bus, level in kv.items():
            self.add("TP", "TopologicalNode", bus, name=bus, BaseVoltage=f"#kv{level}")

    def add(self, profile, kind, own, /, **values):
        """Make an object, or give it more attributes."""
        self.parts[profile].setdefault(own, (kind, {}))[1].update(values)

    def wire(self, kind, own, buses, state=None, **values):
        self.add("EQ", kind, own, name=own, **values)
        self.add("SSH", kind if state else "Equipment", own, **(state or {}))
        for k, bus in reversed(list(enumerate(buses, 1))):
            self.add("EQ", "Terminal", f"{own}{k}", ConductingEquipment=f"#{own}", sequenceNumber=k)
            self.add("TP", "Terminal", f"{own}{k}", TopologicalNode=f"#{bus}")
            self.add("SSH", "Terminal", f"{own}{k}", connected="true")

    def hold(self, own, kv, terminal=None, kind="RegulatingControl", **values):
        mode = "@RegulatingControlModeKind.voltage"
        self.add("EQ", kind, f"{own}-control", mode=mode, Terminal=f"#{terminal or own + '1'}")
        self.add("SSH", kind, f"{own}-control", enabled="true", targetValue=kv, **values)
        self.add("EQ", "", own, **{kind: f"#{own}-control"})

    def solution(self, kv):
        for bus, v in kv.items():
            state = {"v": abs(v), "angle": np.angle(v, deg=True)}
            self.add("SV", "SvVoltage", f"{bus}-v", TopologicalNode=f"#{bus}", **state)

    def _object(self, profile, own, kind, values):
        cells = ""
        for key, value in values.items():
            tag, text = f"cim:{kind}.{key}", str(value)
            link = {"#": "#_", "@": SPACES[self.version]}.get(text[0])
            cells += (
                f'<{tag} rdf:resource="{link}{text[1:]}"/>' if link else f"<{tag}>{text}</{tag}>"
            )
        new = profile in ("EQ", "SV") or kind == "TopologicalNode"
        mark = f'rdf:ID="_{own}"' if new else f'rdf:about="#_{own}"'
        return f"<cim:{kind} {mark}>{cells}</cim:{kind}>"

    def documents(self, files=PROFILES):
        """Each of `files` is a profile, or several joined by `_`."""
        return {
            f"feeder_{file}.xml": '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"'
            f' xmlns:cim="{SPACES[self.version]}">'
            + "".join(
                self._object(profile, own, *entry)
                for profile in file.split("_")
                for own, entry in self.parts[profile].items()
            )
            + "</rdf:RDF>"
            for file in files
        }


def zipped(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path
