"""State estimation for distribution feeders.

The names here, and those in the reference manual, are the public interface. They are imported
when first used, since torch takes seconds to load.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gridinv.errors import GridinvError

if TYPE_CHECKING:
    from gridinv import plot, report
    from gridinv.adapters.cases import load_grid
    from gridinv.api import Simulation, find_sensors, save_grid, simulate, train
    from gridinv.checks import Findings, check
    from gridinv.fleet import run_fleet
    from gridinv.model.model import Model, Snapshot, load_model
    from gridinv.model.module import Voltages
    from gridinv.model.result import Result
    from gridinv.model.tracker import Tracker
    from gridinv.physics.grid import Grid
    from gridinv.placement.ranking import place
    from gridinv.validation import validate

__all__ = [
    "Findings",
    "Grid",
    "GridinvError",
    "Model",
    "Result",
    "Simulation",
    "Snapshot",
    "Tracker",
    "Voltages",
    "check",
    "find_sensors",
    "load_grid",
    "load_model",
    "place",
    "plot",
    "report",
    "run_fleet",
    "save_grid",
    "simulate",
    "train",
    "validate",
]

_HOMES = {
    "Findings": "checks",
    "Grid": "physics.grid",
    "Model": "model.model",
    "Result": "model.result",
    "Simulation": "api",
    "Snapshot": "model.model",
    "Tracker": "model.tracker",
    "Voltages": "model.module",
    "check": "checks",
    "find_sensors": "api",
    "load_grid": "adapters.cases",
    "load_model": "model.model",
    "place": "placement.ranking",
    "run_fleet": "fleet",
    "save_grid": "api",
    "simulate": "api",
    "train": "api",
    "validate": "validation",
}


def __getattr__(name: str) -> Any:
    if name in ("plot", "report"):
        return import_module(f"gridinv.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'gridinv' has no attribute {name!r}")
    return getattr(import_module(f"gridinv.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
