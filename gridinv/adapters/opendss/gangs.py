"""Transformers whose taps move together, which OpenDSS has no word for."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

from gridinv.adapters.opendss.engine import MOST_CONTROL_STEPS, settle
from gridinv.errors import GridError, listing

if TYPE_CHECKING:
    from gridinv.adapters.opendss.circuit import Circuit


class Gangs:
    """The gangs that the script declares, and the banks of like units under one RegControl.

    Attributes:
        followers: For each leader's name and winding, the transformers that move with it.
    """

    def __init__(self, circuit: "Circuit") -> None:
        self._circuit, self._units = circuit, circuit.dss.Transformers
        self.followers: dict[tuple[str, int], list[str]] = {}
        self._controls: dict[str, list[str]] = defaultdict(list)
        for name in circuit.enabled(("regcontrol",)):
            self._controls[circuit.text(name, "transformer")].append(name)
        if self._controls or circuit.script.gangs:
            self._names = [name.partition(".")[2] for name in circuit.enabled(("transformer",))]
            for names in circuit.script.gangs:
                self._declare(names)
            self._find_banks()

    def settle(self) -> list[str]:
        """`script.settle`, with the followers at their leaders' taps."""
        if self.followers:
            self._run_controls()
        hunting = settle(self._circuit.dss)
        self._follow()
        return hunting

    def _run_controls(self) -> None:
        """OpenDSS's own loop over its controls, with the followers moved after each step."""
        solution = self._circuit.dss.Solution
        solution.MaxControlIterations(max(solution.MaxControlIterations(), MOST_CONTROL_STEPS))
        solution.InitSnap()
        for step in range(1, MOST_CONTROL_STEPS):
            self._follow()
            solution.ControlIterations(step)
            solution.SolveNoControl()
            solution.CheckControls()
            if solution.ControlActionsDone():
                break

    def _follow(self) -> None:
        for (leader, winding), followers in self.followers.items():
            tap = self._select(leader, winding).Tap()
            for name in followers:
                self._select(name, winding).Tap(tap)

    def _select(self, name: str, winding: int) -> Any:
        self._units.Name(name)
        self._units.Wdg(winding)
        return self._units

    def _range(self, name: str, winding: int) -> tuple[float, ...]:
        self._units.Name(name)
        if winding > self._units.NumWindings():
            return 0, 0, 0
        unit = self._select(name, winding)
        return unit.MinTap(), unit.MaxTap(), unit.NumTaps()

    def _winding(self, leader: str) -> int:
        return int(self._circuit.number(self._controls[leader][0], "tapwinding"))

    @property
    def _taken(self) -> set[str]:
        return {name for (first, _), rest in self.followers.items() for name in (first, *rest)}

    def _declare(self, spelled: list[str]) -> None:
        """The first that has a RegControl leads, and the others' are disabled."""

        def refuse(why: str) -> GridError:
            return GridError(
                f"{self._circuit.path}: the line `! gridinv ganged: {' '.join(spelled)}` {why}"
            )

        names = list(dict.fromkeys(name.lower().removeprefix("transformer.") for name in spelled))
        if unknown := [name for name in names if name not in self._names]:
            raise refuse(f"names {listing(unknown)}. Give the names of enabled transformers.")
        if twice := self._taken.intersection(names):
            raise refuse(f"repeats {listing(sorted(twice))}. Put each gang on one line.")
        leader = next((name for name in names if name in self._controls), None)
        if leader is None:
            raise refuse("has no transformer with an enabled RegControl. Give one of them one.")
        winding = self._winding(leader)
        if not np.allclose([self._range(n, winding) for n in names], self._range(leader, winding)):
            raise refuse("joins unlike taps. Give them the same MinTap, MaxTap and NumTaps.")
        names.remove(leader)
        for control in (control for name in names for control in self._controls.pop(name, ())):
            self._circuit.select(control).Enabled(False)
        self.followers[leader, winding] = names

    def _find_banks(self) -> None:
        circuit, taken = self._circuit, self._taken
        banks = defaultdict(list)
        for name in self._names:
            if bank := circuit.text(f"transformer.{name}", "bank"):
                buses = [bus.partition(".")[0] for bus in circuit.dss.CktElement.BusNames()]
                banks[bank, circuit.text(f"transformer.{name}", "kvs"), *buses].append(name)
        for names in (names for names in banks.values() if names[1:] and taken.isdisjoint(names)):
            leaders = [name for name in names for _ in self._controls.get(name, ())]
            if len(leaders) != 1:
                continue
            leader, winding = leaders[0], self._winding(leaders[0])
            if len({self._range(name, winding) for name in names}) == 1:
                self.followers[leader, winding] = [name for name in names if name != leader]
                labels = (circuit.script.element(f"transformer.{name}") for name in names)
                circuit.notes.append(
                    f"{listing(labels)} are a bank under one RegControl, so their taps move "
                    "together. To move one alone, as OpenDSS does, remove its Bank."
                )
