"""An OpenDSS engine of our own, and what it says of its language."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import RLock
from typing import Any

from gridinv.adapters.opendss.library import library
from gridinv.errors import GridError

# OpenDSS's defaults, 15 and 10, are too few for a large feeder.
_MOST_STEPS, MOST_CONTROL_STEPS = 200, 200
_CONTROLS_HUNT = 485  # OpenDSS's number for "Max Control Iterations Exceeded"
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


def properties_of(kind: str) -> tuple[str, ...]:
    """A class's properties, in lower case and in OpenDSS's order."""
    return _properties()[kind]


@cache
def _properties() -> dict[str, tuple[str, ...]]:
    """Only an object will tell its properties, so one of each class is made."""
    found = {}
    with engine(Path("blank")) as dss:
        dss.Text.Command("new circuit.blank")
        for kind in dss.Basic.Classes():
            with suppress(dss.DSSException):  # a control lacks its element, but is made
                dss.Text.Command(f"new {kind}.blank")
            dss.Basic.SetActiveClass(kind)
            dss.ActiveClass.Name("blank")
            found[kind.lower()] = tuple(name.lower() for name in dss.Element.AllPropertyNames())
    return found
