"""Run a `.dss` script for the circuit that it builds, and for nothing else.

The script goes to the engine a line at a time. So its reports can be left out, file names written
on Windows can be found, and the user's spelling of names, which OpenDSS forgets, can be kept.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from shutil import copyfile
from tempfile import TemporaryDirectory, mkdtemp
from threading import RLock
from typing import Any

from gridinv import limits
from gridinv.adapters.opendss.library import library
from gridinv.atomic import protect
from gridinv.errors import GridError, listing

# Commands that write files, open windows or wait, and leave the circuit as it is.
_REPORTS = re.compile(
    "show|export.*|plot|save|dump|visualize|help|comhelp|about|panel|fileedit|formedit|alignfile"
    "|top|di_plot|comparecases|yearlycurves|closedi|distribute|cvrtloadshapes|rephase|vdiff"
    "|connect|disconnect|quit|wait"
)
_VALUE = r"""("[^"]*"|'[^']*'|\([^)]*\)|\[[^\]]*\]|\{[^}]*\}|[^\s,)\]}]+)"""
_CODE = re.compile(r"""(?:"[^"]*"|'[^']*'|[^!/]|/(?!/))*""")
_COMMAND = re.compile(r"([^\s=,]+)(?:[\s,]+(?![\s=])|$)(.*)")
_ARGUMENT = re.compile(rf"(?:\w+\s*=\s*)?{_VALUE}")
_DATA_FILE = re.compile(rf"\b((?:csv|pqcsv|sng|dbl)?file\s*=\s*){_VALUE}", re.IGNORECASE)
_DATA_PATH = re.compile(rf"\bdatap\w*\s*=\s*{_VALUE}", re.IGNORECASE)
_BUSES = re.compile(rf"\bbus(?:[12]|es)?\s*=\s*{_VALUE}", re.IGNORECASE)
_NEW = re.compile(rf"(?:obj\w*\s*=\s*)?{_VALUE}(.*)", re.IGNORECASE)
_GANGED = re.compile(r"^[ \t]*(?:!|//)[ \t]*gridinv[ \t]+ganged:(.*)", re.IGNORECASE | re.MULTILINE)
_WORD = re.compile(r"""[^\s=,"'()\[\]{}]+""")
# OpenDSS's defaults, 15 and 10, are too few for a large feeder.
_MOST_STEPS, MOST_CONTROL_STEPS = 200, 200
_CONTROLS_HUNT = 485  # OpenDSS's number for "Max Control Iterations Exceeded"
_DEEPEST = 100  # scripts within scripts
_ONE_THREAD = RLock()  # or one could put OpenDSS's flags back while another needs them
SNAPSHOT, CONTROL_OFF, CONTROL_STATIC = 0, -1, 0


@contextmanager
def engine(path: Path) -> Iterator[Any]:
    """A fresh engine that opens no editor, runs no program and writes to a scratch folder."""
    try:
        with _ONE_THREAD:
            opendssdirect = library()
    except ImportError as error:
        raise GridError(
            f"{path} is an OpenDSS model, and OpenDSS is not installed. "
            "Install it with: pip install 'gridinv[opendss]'"
        ) from error
    basic = opendssdirect.Basic
    with _ONE_THREAD, ExitStack() as stack:
        # These hold for every engine in the process, so the caller's choices are put back.
        for flag in (basic.AllowChangeDir, basic.AllowEditor, basic.AllowDOScmd):
            stack.callback(flag, flag())
            flag(False)
        scratch = stack.enter_context(TemporaryDirectory())
        dss = opendssdirect.NewContext()
        dss.Basic.DataPath(scratch)
        stack.callback(dss.Basic.ClearAll)
        try:
            yield dss
        except opendssdirect.DSSException as error:
            raise GridError(f"{path}: OpenDSS says: {error.args[-1]}") from error


def option(dss: Any, name: str) -> str:
    """A value that `Set` sets, in lower case."""
    dss.Text.Command(f"get {name}")
    return dss.Text.Result().lower()


def settle(dss: Any, command: str = "solve") -> list[str]:
    """Run a command that solves, and name the controls that hunt. They stay at their last step."""
    solution = dss.Solution
    solution.MaxIterations(max(solution.MaxIterations(), _MOST_STEPS))
    solution.MaxControlIterations(max(solution.MaxControlIterations(), MOST_CONTROL_STEPS))
    try:
        dss.Text.Command(command)
    except dss.DSSException as error:
        if error.args[0] != _CONTROLS_HUNT:
            raise
        option(dss, "mode")  # the engine refuses all work until the next command
        solution.SampleControlDevices()
        waiting = [row.rpartition(",")[2].strip() for row in dss.CtrlQueue.Queue()[1:]]
        dss.CtrlQueue.DoAllQueue()  # if it were cleared, they would wait for ever
        return list(dict.fromkeys(waiting))
    return []


class Script:
    """A script, and the scripts that it calls, run on an engine.

    Attributes:
        twins: The new `class.name` of each element that has the name of an earlier one.
        gangs: The names on each line `! gridinv ganged: ...`.
    """

    def __init__(self, dss: Any, path: Path) -> None:
        self._dss, self._folder = dss, path.absolute().parent
        self._scratch = dss.Basic.DataPath()
        executive = dss.Executive
        self._commands = [executive.Command(k + 1).lower() for k in range(executive.NumCommands())]
        self._running: list[Path] = []
        self._bytes = 0
        self._words: dict[str, str] = {}
        self._buses: dict[str, str] = {}
        self._made: Counter[str] = Counter()
        self._redefined: list[str] = []
        self.twins: list[str] = []
        self.gangs: list[list[str]] = []
        protect(path)
        self._run(path)
        self._count_nodes(path)

    @property
    def notes(self) -> list[str]:
        findings = {
            "Elements that share a name with an earlier one are numbered": self.twins,
            "These are defined twice, and the second definition edits the first": self._redefined,
        }
        return [f"{what}: {listing(names)}." for what, names in findings.items() if names]

    def bus(self, name: str) -> str:
        """A bus's name as the user first wrote it."""
        return self._buses.get(name.lower()) or self._words.get(name.lower(), name)

    def element(self, name: str) -> str:
        """The second part of `class.name`, as the user first wrote it."""
        return self._words.get(name.lower(), name).partition(".")[2]

    def _run(self, path: Path) -> None:
        try:
            self._bytes += path.stat().st_size
            limits.GRID_BYTES.check(self._bytes, f"The model, up to {path},")
            text = path.read_text(encoding="utf-8-sig", errors="backslashreplace")
        except OSError as error:
            raise GridError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
        self.gangs += [_WORD.findall(names) for names in _GANGED.findall(text)]
        self._running.append(path.resolve())
        self._folder = path.absolute().parent
        for number, line in _statements(text):
            try:
                self._do(line)
            except (self._dss.DSSException, ValueError) as error:
                reason = " ".join(str(error.args[-1]).split())
                raise GridError(f"{path}, line {number}: {reason}") from error
        self._running.pop()

    def _count_nodes(self, path: Path) -> None:
        """Bring the list of buses up to date, and refuse too many before they are solved."""
        if self._dss.Basic.NumCircuits():
            self._dss.Text.Command("makebuslist")
            limits.NODES.check(self._dss.Circuit.NumNodes(), path)

    def _do(self, line: str) -> None:
        command, rest = self._split(line)
        if command in ("redirect", "compile"):
            self._call(self._file(rest), stay=command == "compile")
        elif command == "cd":
            self._move(rest)
        elif command in ("buscoords", "latlongcoords", "uuids"):
            self._dss.Text.Command(f"{command} {self._data(rest)}")
        elif command in ("set", "solve", "solveall"):
            self._set(rest, solve=command != "set")
        elif command in ("estimate", "allocateloads"):  # the first is the second, and a report
            self._count_nodes(self._running[0])
            settle(self._dss, "allocateloads")
        elif command == "doscmd":
            raise ValueError("DOScmd runs another program, which is not allowed. Remove the line.")
        elif not _REPORTS.fullmatch(command):
            if command == "new":
                line = self._new(rest) or line
            elif command in ("clear", "clearall"):
                self._made, self._redefined, self.twins = Counter(), [], []
            self._remember(line)
            if "file" in line.lower():
                line = _DATA_FILE.sub(lambda m: m[1] + self._data(m[2]), line)
            self._dss.Text.Command(line)

    def _new(self, arguments: str) -> str | None:
        """The command to run instead, if an element has that name already.

        With `AllowDuplicates` it is a second element, which the engine cannot find by that name.
        """
        match = _NEW.match(arguments)
        if not match:
            return None
        name = match[1].strip("\"'()[]{}")
        self._made[name.lower()] += 1
        count = self._made[name.lower()]
        if count == 1 or not self._dss.Basic.NumCircuits():
            return None
        if self._dss.Circuit.SetActiveElement(name) < 0:  # a line code or the like
            return None
        if option(self._dss, "allowduplicates") == "no":
            self._redefined.append(name)
            return f'edit "{name}" {match[2]}'
        self.twins.append(f"{name}#{count}")
        return f'new "{self.twins[-1]}" {match[2]}'

    def _split(self, line: str) -> tuple[str, str]:
        """The command in full, or "" if the line sets a property, and its arguments."""
        match = _COMMAND.match(line)
        if not match:
            return "", line
        word = match[1].lower().strip("\"'()[]{}")
        if word not in self._commands:
            word = next((name for name in self._commands if name.startswith(word)), "")
        return word, match[2]

    def _call(self, path: Path, *, stay: bool) -> None:
        if path.resolve() in self._running:
            raise ValueError(f"{path.name} calls itself. Remove the line.")
        if len(self._running) >= _DEEPEST:
            raise ValueError(
                f"scripts call each other more than {_DEEPEST} deep. Redirect to each of them "
                "from the master script instead."
            )
        folder = self._folder
        self._run(path)
        self._folder = path.parent if stay else folder

    def _set(self, options: str, *, solve: bool) -> None:
        """Set options. A run through time or a fault study says nothing of the normal state."""
        for match in _DATA_PATH.finditer(options):
            self._move(match[1])
        self._dss.Text.Command(f"set {_DATA_PATH.sub('', options)}")
        if solve:
            self._count_nodes(self._running[0])
            if self._dss.Solution.Mode() == SNAPSHOT:
                settle(self._dss)

    def _move(self, argument: str) -> None:
        """Change folder. One that is not on this machine was meant for the author's reports."""
        self._folder = _find(self._folder, self._name(argument)) or self._folder

    def _name(self, argument: str) -> str:
        match = _ARGUMENT.match(argument)
        name = match[1].strip("\"'()[]{}").strip() if match else ""
        if name.startswith("@"):
            variable, dot, suffix = name.partition(".")
            self._dss.Text.Command(f"var {variable}")
            return self._dss.Text.Result().strip("{}") + dot + suffix
        return name

    def _file(self, argument: str) -> Path:
        name = self._name(argument)
        found = _find(self._folder, name) or _find(self._folder, f"{name}.dss")
        if found is None or found.is_dir():
            raise ValueError(f"there is no file {name!r} in {self._folder}. Correct the name.")
        protect(found, included=True)
        return found

    def _data(self, argument: str) -> str:
        """A data file's path for the engine, whose parser ends a value at any closing bracket."""
        path = self._file(argument)
        if set(str(path)) & set("\"')]}"):
            copy = Path(mkdtemp(dir=self._scratch)) / "data"
            path = copyfile(path, copy)
        return f'"{path}"'

    def _remember(self, line: str) -> None:
        for word in _WORD.findall(line):
            if (lower := word.lower()) not in self._words:
                self._words[lower] = word
                self._words.setdefault(lower.partition(".")[0], word.partition(".")[0])
        for word in _WORD.findall(" ".join(_BUSES.findall(line))):
            name = word.partition(".")[0]
            self._buses.setdefault(name.lower(), name)


def _statements(text: str) -> Iterator[tuple[int, str]]:
    """Each line that says something, without its comment, and its number."""
    in_comment = False
    for number, line in enumerate(text.split("\n"), start=1):
        if in_comment or line.lstrip().startswith("/*"):
            in_comment = "*/" not in line
        elif (code := _CODE.match(line)) and code[0].strip():
            yield number, code[0].strip()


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
