"""Run a `.dss` script for the circuit that it builds, and for nothing else.

OpenDSS never sees a line of the script. Each is parsed here, with its variables replaced, and its
command, class and properties named in full. What `allowed` lists is then written anew, so that
OpenDSS can read it in only one way. On the way, file names written on Windows are found, and the
user's spelling of names, which OpenDSS forgets, is kept.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gridinv import limits
from gridinv.adapters.opendss import allowed, syntax
from gridinv.adapters.opendss.definitions import BUSES, Definitions
from gridinv.adapters.opendss.engine import SNAPSHOT, option, properties_of, settle
from gridinv.adapters.opendss.syntax import Parameter, completed, in_full, quoted, spelled
from gridinv.atomic import protect
from gridinv.errors import GridError, listing

_GANGED = re.compile(r"^[ \t]*(?:!|//)[ \t]*gridinv[ \t]+ganged:(.*)", re.IGNORECASE | re.MULTILINE)
_GUARD = re.compile(r"\[filed ([0-9a-f]{8})\]$")
_WORD = re.compile(r"""[^\s=,"'()\[\]{}]+""")
_DEEPEST = 100  # scripts within scripts
# The class to which a command applies its `editstring`, and the command's parameters.
_EDIT_STRINGS = {
    "reconductor": ("line", ("line1", "line2", "linecode", "geometry", "editstring", "nphases")),
    "remove": ("load", ("elementname", "keepload", "editstring")),
}


@dataclass
class _File:
    """A file that is being run.

    Attributes:
        is_script: Its name or its lines have shown that it is one, so a message may quote it.
        corrections: Its guarded edits. Each is checked against the model as it was before them all.
    """

    path: Path
    is_script: bool
    corrections: list[tuple[str, list[Parameter]]] = field(default_factory=list)


class Script:
    """A script, and the scripts that it calls, run on an engine.

    Attributes:
        twins: The new `class.name` of each element that has the name of an earlier one.
        gangs: The names on each line `! gridinv ganged: ...`.
    """

    def __init__(self, dss: Any, path: Path) -> None:
        self._dss, self._folder = dss, path.absolute().parent
        own = dss.Executive
        self._commands = tuple(own.Command(k + 1).lower() for k in range(own.NumCommands()))
        self._options = tuple(own.Option(k + 1).lower() for k in range(own.NumOptions()))
        self._classes = {"circuit", *(name.lower() for name in dss.Basic.Classes())}
        self._running: list[_File] = []
        self._bytes = 0
        self._variables = syntax.Variables()
        self._data: list[Path] = []  # the files that OpenDSS reads for the present line
        self._words: dict[str, str] = {}
        self._buses: dict[str, str] = {}
        self.gangs: list[list[str]] = []
        self._clear()
        protect(path)
        self._run(path)
        self._count_nodes(path)

    def _clear(self) -> None:
        self.definitions = Definitions()
        self._class, self._active = "", ""  # what a name with no class, and a `~`, refer to
        self._made: Counter[str] = Counter()
        self._dynamic: set[str] = set()
        self._corrected: set[str] = set()
        self._redefined: list[str] = []
        self._stale: dict[str, None] = {}
        self.twins: list[str] = []

    @property
    def notes(self) -> list[str]:
        findings = {
            "Elements that share a name with an earlier one are numbered": self.twins,
            "These are defined twice, and the second definition edits the first": self._redefined,
            "These have changed since their corrections were saved, so gridinv leaves those out. "
            "OpenDSS itself would apply them: delete their lines, or train again": [*self._stale],
        }
        return [f"{what}: {listing(names)}." for what, names in findings.items() if names]

    def bus(self, name: str) -> str:
        """A bus's name as the user first wrote it."""
        return self._buses.get(name.lower()) or self._words.get(name.lower(), name)

    def element(self, name: str) -> str:
        """The second part of `class.name`, as the user first wrote it."""
        return self._words.get(name.lower(), name).partition(".")[2]

    def guarded(self, line: str) -> str:
        """An `Edit` or a `New` with a comment, marked to hold only while its object is as now."""
        _, (_, key), *given = syntax.parameters(line)
        names = properties_of(key.partition(".")[0].lower())
        return f"{line} [filed {self.definitions.checksum(key, in_full(given, names))}]"

    def _run(self, path: Path) -> None:
        try:
            self._bytes += path.stat().st_size
            limits.GRID_BYTES.check(self._bytes, f"The model, up to {path},")
            text = path.read_text(encoding="utf-8-sig", errors="backslashreplace")
        except OSError as error:
            raise GridError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
        self.gangs += [_WORD.findall(names) for names in _GANGED.findall(text)]
        file = _File(path.resolve(), path.resolve().suffix.lower() == ".dss")
        self._running.append(file)
        self._folder = path.absolute().parent
        for number, line in syntax.statements(text):
            self._data = []
            try:
                self._do(line)
            except (self._dss.DSSException, ValueError, OSError) as error:
                raise GridError(f"{path}, line {number}: {self._reason(error)}") from None
        for key, given in self._running.pop().corrections:
            self.definitions.add(key, given)

    def _reason(self, error: Exception) -> str:
        """A script can name any file, so no word of one that may be private is repeated."""
        if not self._running[-1].is_script:
            return "it cannot be run. If the file is a script, end its name in .dss to be told why."
        if self._data and isinstance(error, self._dss.DSSException):
            return (
                f"OpenDSS cannot run this line, or cannot read {listing(self._data)}. Check the "
                "line, and that the file holds numbers in the columns that it needs."
            )
        return " ".join(str(error.args[-1]).split())

    def _count_nodes(self, path: Path) -> None:
        """Bring the list of buses up to date, and refuse too many before they are solved."""
        if self._dss.Basic.NumCircuits():
            self._send("makebuslist")
            limits.NODES.check(self._dss.Circuit.NumNodes(), path)

    def _send(self, command: str, given: Sequence[Parameter] = ()) -> None:
        self._dss.Text.Command(f"{command} {spelled(given)}")

    def _do(self, line: str) -> None:
        if not (written := syntax.parameters(line)):
            return
        (target, word), *given = [(name, self._variables.all(value)) for name, value in written]
        if target:
            self._assign(target, word, given)
            return
        first = given[0][1].strip() if given else ""
        match command := completed(word, self._commands):
            case "new" | "edit" | "batchedit":
                self._define(command, self._subject(first), given[1:], line)
            case "more" | "m" | "~":
                self._define("edit", self._object(self._active), given)
            case "var":
                for name, value in written[1:]:
                    self._variables[name.lower()] = self._variables.first(value)
            case "?":
                self._refer_to(first.rpartition(".")[0])
            case "redirect" | "compile":
                self._call(self._file(first), stay=command == "compile")
            case "cd":
                self._move(first)
            case "buscoords" | "latlongcoords":
                self._send(command, [("", self._data_file(first))])
            case "uuids":  # they name nothing that gridinv shows
                self._file(first)
            case "set" | "solve" | "solveall":
                self._set(given, solve=command != "set")
            case "estimate" | "allocateloads":  # the first is the second, and a report
                self._count_nodes(self._running[0].path)
                settle(self._dss, "allocateloads")
            case "clear" | "clearall":
                self._clear()
                self._send(command)
            case _ if command in allowed.COMMANDS:
                self._pass_on(command, given)
            case _ if command not in allowed.SKIPPED_COMMANDS:
                what = "a command that a grid file may hold" if command else "an OpenDSS command"
                raise ValueError(f"{word!r} is not {what}. Correct or remove the line.")

    def _pass_on(self, command: str, given: list[Parameter]) -> None:
        kind, names = _EDIT_STRINGS.get(command, ("", ()))
        checked = []
        for name, value in in_full(given, names) if kind else given:
            if name and not name.isalnum():
                raise ValueError(f"{command} has no parameter {name!r}. Correct it.")
            if kind and name == "editstring":
                checked.append((name, spelled(self._properties(kind, syntax.parameters(value)))))
            else:
                checked.append((name, self._plain(value)))
        if given and command in ("select", "open", "close", "enable", "disable"):
            self._refer_to(given[0][1])
        self._send(command, checked)

    def _object(self, name: str) -> str:
        """`class.name` in the user's spelling. With no class, it is the last one referred to."""
        kind, own = name.split(".", 1) if "." in name else (self._class, name)
        if not (kind and own):
            raise ValueError("the line names no object. Give one, as in Line.Main.")
        if kind.lower() not in self._classes:
            raise ValueError(f"{kind!r} is not a class of OpenDSS. Correct it.")
        self._class = kind.lower()
        self._active = f"{kind}.{_inert(self._variables.first(own))}"
        return self._active

    def _subject(self, name: str) -> str:
        """The object that a line defines. One with its class shows that the file is a script."""
        file, (kind, dot, _) = self._running[-1], name.partition(".")
        file.is_script |= bool(dot) and kind.lower() in self._classes
        return self._object(name if file.is_script else "")

    def _refer_to(self, name: str) -> None:
        with suppress(ValueError):  # OpenDSS says what is wrong
            self._object(name)

    def _assign(self, target: str, value: str, rest: list[Parameter]) -> None:
        """A line `Class.name.property=value`, where the class or the object may be left out."""
        owner, _, name = self._variables.first(target).rpartition(".")
        key = self._subject(owner) if owner else self._object(self._active)
        self._send("select", [("", key)])  # unlike Edit, it fails if there is no such object
        self._define("edit", key, [(name, value), *rest])

    def _define(self, command: str, key: str, given: list[Parameter], line: str = "") -> None:
        kind = key.lower().partition(".")[0]
        self._remember(key)
        if kind == "circuit":  # its properties are those of its source, whose first is given
            self._object("Vsource.source")
            given = self._properties("vsource", [("bus1", "sourcebus"), *given])[1:]
        else:
            given = self._properties(kind, given, key.lower())
        if guard := _GUARD.search(line):
            if line in self._corrected:
                return
            if guard[1] != self.definitions.checksum(key, given):
                self._stale[key] = None
                self._active = ""
                return
            self._corrected.add(line)
            self._running[-1].corrections.append((key, given))
        if command == "new" and kind != "circuit":
            command, key = self._new(key)
        for own, value in given:
            if own in BUSES:
                self._remember(value, buses=True)
        self._send(command, [("", key), *given])
        if command == "batchedit":
            for own in self.definitions.matching(kind, key.partition(".")[2]):
                self.definitions.add(self._object(own), given)
        elif not guard and (command == "new" or key in self.definitions):
            self.definitions.add(self._active, given)

    def _new(self, key: str) -> tuple[str, str]:
        """The command and the name to use, which differ if an element has that name already.

        With `AllowDuplicates` it is a second element, which the engine cannot find by that name.
        """
        self._made[key.lower()] += 1
        count = self._made[key.lower()]
        if count == 1 or not self._dss.Basic.NumCircuits():
            return "new", key
        if self._dss.Circuit.SetActiveElement(key) < 0:  # a line code or the like
            return "new", key
        if option(self._dss, "allowduplicates") == "no":
            self._redefined.append(key)
            return "edit", key
        self.twins.append(self._object(f"{key}#{count}"))
        self._remember(self._active)
        return "new", self._active

    def _properties(self, kind: str, given: list[Parameter], key: str = "") -> list[Parameter]:
        """Those that OpenDSS gets, each by its full name."""
        names, kept = properties_of(kind), []
        for name, value in in_full(given, names):
            if name not in names:
                if key not in self._dynamic:  # or else it is a variable of its equation
                    raise ValueError(f"a {kind} has no property {name!r}. Correct or remove it.")
            elif kind in allowed.CURVES and name in allowed.DATA_FILES:
                kept.append((name, self._data_file(value)))
            elif name in allowed.COUNTS:
                kept.append((name, _count(name, value)))
            elif name in allowed.PROPERTIES:
                kept.append((name, (self._curve if kind in allowed.CURVES else self._plain)(value)))
            elif name == "action" and value[0].lower() in allowed.ACTIONS.get(kind, ""):
                kept.append((name, _inert(value)))
            elif name == "dynamiceq":
                self._dynamic.add(key)
            elif name not in allowed.SKIPPED_PROPERTIES and value.lower() != "none":
                raise ValueError(
                    f"the property {name!r} is not allowed, as a grid file may load no program or "
                    "library. Remove it."
                )
        return kept

    def _curve(self, value: str) -> str:
        """Numbers, or `file=NAME col=2 header=yes` or the like, which OpenDSS reads itself."""
        if "=" in value and (inner := syntax.parameters(value)) and inner[0][0]:
            form = completed(inner[0][0], ("file", "dblfile", "sngfile"))
            if form and all(name.isalnum() for name, _ in inner[1:]):
                rest = "".join(f" {n}={v}" for n, v in inner[1:] if v.isalnum())
                return f"{form}={quoted(self._data_file(inner[0][1]))}{rest}"
        return _inert(value)

    def _plain(self, value: str) -> str:
        """A value. For `file=NAME` it is the list in that file, of numbers or the model's names."""
        if "=" not in value or [n.lower() for n, _ in syntax.parameters(value)] != ["file"]:
            return _inert(value)
        path = self._file(syntax.parameters(value)[0][1])
        limits.GRID_BYTES.check(path.stat().st_size, path)
        lines = path.read_text(encoding="utf-8-sig", errors="backslashreplace").split("\n")
        words = [own[0][1] for own in map(syntax.parameters, lines) if own]
        known = {*self._words, *(word.partition(".")[2] for word in self._words)}
        for word in words:
            if word.lower() not in known and not re.fullmatch(r"[-+.\deE]+", word):
                raise ValueError(f"{path} lists what is neither a number nor a name in the model.")
        return _inert(spelled([("", word) for word in words]))

    def _call(self, path: Path, *, stay: bool) -> None:
        if any(path.resolve() == file.path for file in self._running):
            raise ValueError(f"{path.name} calls itself. Remove the line.")
        if len(self._running) >= _DEEPEST:
            raise ValueError(
                f"scripts call each other more than {_DEEPEST} deep. Redirect to each of them "
                "from the master script instead."
            )
        folder = self._folder
        self._run(path)
        self._folder = path.parent if stay else folder

    def _set(self, given: list[Parameter], *, solve: bool) -> None:
        """Set options. A run through time or a fault study says nothing of the normal state."""
        self._send("set", list(self._settings(given)))
        if solve:
            self._count_nodes(self._running[0].path)
            if self._dss.Solution.Mode() == SNAPSHOT:
                settle(self._dss)

    def _settings(self, given: list[Parameter]) -> Iterator[Parameter]:
        for name, value in in_full(given, self._options):
            if name == "datapath":
                self._move(value)
            elif name == "mode":  # some write a file as they are set, and all but one are ignored
                yield name, "snapshot" if value[0] in "sS" else "daily"
            elif name in allowed.OPTIONS:
                if name in ("class", "type"):
                    self._class = value.lower()
                elif name in ("object", "element"):
                    self._refer_to(value)
                yield name, self._plain(value)
            elif not allowed.SKIPPED_OPTIONS.fullmatch(name):
                raise ValueError(f"{name!r} is not an option that a grid file may set. Remove it.")

    def _move(self, name: str) -> None:
        """Change folder. One that is not on this machine was meant for the author's reports."""
        self._folder = _find(self._folder, name) or self._folder

    def _file(self, name: str) -> Path:
        for own in (name.strip(), f"{name.strip()}.dss"):
            if (found := _find(self._folder, own)) and found.is_file():
                protect(found, included=True)
                return found
        raise ValueError(f"there is no file {name!r} in {self._folder}. Correct the name.")

    def _data_file(self, name: str) -> str:
        self._data.append(self._file(name))
        return str(self._data[-1])

    def _remember(self, value: str, *, buses: bool = False) -> None:
        for word in _WORD.findall(value):
            if (lower := word.lower()) not in self._words:
                self._words[lower] = word
                self._words.setdefault(lower.partition(".")[0], word.partition(".")[0])
            if buses:
                self._buses.setdefault(lower.partition(".")[0], word.partition(".")[0])


def _count(name: str, value: str) -> str:
    span = allowed.COUNTS[name]
    with suppress(ValueError):
        if float(value) in span:
            return value
    raise ValueError(f"{name} is {value!r}. Give a whole number from {span[0]} to {span[-1]}.")


def _inert(value: str) -> str:
    """OpenDSS parses some values again, and a `name=` in one could then have it open a file."""
    if "=" in value:
        raise ValueError(f"{value!r} has an equals sign in it. Remove that, or close the bracket.")
    return value


def _find(folder: Path, name: str) -> Path | None:
    """The path that Windows would find: either slash, and any case."""
    for part in Path(name.replace("\\", "/")).parts:
        if (folder / part).exists():
            folder /= part
            continue
        inside = sorted(folder.iterdir()) if folder.is_dir() else []
        alike = [path for path in inside if path.name.lower() == part.lower()]
        if not alike:
            return None
        folder = alike[0]
    return folder
