"""A CGMES PowerTransformer: a star of windings, each behind an ideal ratio at its terminal.

A ratio is the terminal's voltage over the winding's own.
"""

from dataclasses import dataclass
from math import atan, radians, sin

import numpy as np

from gridinv.adapters.converters.cgmes.model import Object
from gridinv.physics.arrays import Phasors

# Tables round their ratios. One that is this near to equal steps has them.
_EQUAL_STEPS = 1e-4


class Changer:
    """A tap changer, which stands where SV has it, or else SSH."""

    def __init__(self, own: Object) -> None:
        self.own = own
        self.filed = own.number("step", own.number("normalStep", own.number("neutralStep", 0)))
        state = own.solved("SvTapStep", "TapChanger")
        self.position = state.number("position") if state else self.filed
        self.lowest, self.highest = sorted(round(own.number(k)) for k in ("lowStep", "highStep"))
        if not self.lowest <= self.position <= self.highest:
            raise own.fault(f"stands at step {self.position:g}, outside its range. Correct it.")
        self._points: list[Object] = []
        for kind in ("RatioTapChangerTable", "PhaseTapChangerTable"):
            if table := own.link(kind):
                points = table.linked(f"{kind}Point", kind)
                self._points = sorted(points, key=lambda point: point.number("step"))
        self._steps = [point.number("step") for point in self._points]
        tabled = own.kind.endswith("Tabular") or own.text("RatioTapChangerTable")
        if tabled and not (self._steps and self._steps[0] <= self.position <= self._steps[-1]):
            raise own.fault(f"has no table with its step, {self.position:g}. Add that.")

    def _tabled(self, attribute: str, default: float, position: float) -> float:
        values = [point.number(attribute, default) for point in self._points]
        return float(np.interp(position, self._steps, values)) if values else default

    def ratio(self, position: float) -> complex:
        own = self.own
        if self._points:
            turn = radians(self._tabled("angle", 0, position))
            return self._tabled("ratio", 1, position) * np.exp(1j * turn)
        steps = position - own.number("neutralStep")
        if own.kind == "RatioTapChanger":
            return 1 + steps * own.number("stepVoltageIncrement") / 100
        if own.kind == "PhaseTapChangerLinear":
            return np.exp(1j * steps * radians(own.number("stepPhaseShiftIncrement")))
        added = steps * own.number("voltageStepIncrement") / 100
        if own.kind == "PhaseTapChangerSymmetrical":
            return np.exp(2j * atan(added / 2))
        return 1 + added * np.exp(1j * radians(own.number("windingConnectionAngle")))

    @property
    def step(self) -> complex | None:
        """What a step up adds to the ratio, as a share of it. None if the steps are unequal."""
        low, high, now = map(self.ratio, (self.lowest, self.highest, self.position))
        step = (high - low) / max(self.highest - self.lowest, 1)
        others = self._steps or [self.lowest, (self.lowest + self.highest) / 2, self.highest]
        error = max(abs(now + step * (k - self.position) - self.ratio(k)) for k in others)
        if error > _EQUAL_STEPS or not float(self.position).is_integer():
            return None
        return complex(step / now)

    def scale(self, attribute: str) -> float:
        """The factor on `r`, `x`, `g` or `b` that a table gives."""
        return 1 + self._tabled(attribute, 0, self.position) / 100

    @property
    def varies(self) -> bool:
        """Whether the impedance changes from step to step."""
        tabled = any(point.number(part, 0) for point in self._points for part in "rx")
        return tabled or self.own.number("xMax", 0) > self.own.number("xMin", 0)

    def reactance(self, filed: float) -> float:
        """A phase shifter's, in ohms at its end. It goes from `xMin` to `xMax` as it turns."""
        own = self.own
        least, most = own.number("xMin", 0) or filed, own.number("xMax", 0)
        neutral = own.number("neutralStep", 0)
        last = max(self.lowest, self.highest, key=lambda k: abs(k - neutral))
        if self._points or not 0 < least <= most or last == neutral:
            return filed
        if own.kind.endswith("Asymmetrical"):
            share = (self.position - neutral) / (last - neutral)
        else:
            now, widest = (sin(np.angle(self.ratio(k)) / 2) for k in (self.position, last))
            share = now / widest if widest else 0
        return least + (most - least) * share**2


@dataclass(frozen=True)
class Winding:
    end: Object
    terminal: Object
    kv: float
    changers: list[Changer]

    @property
    def neutral(self) -> float:
        """The voltage at its tap changer's neutral step, over the rated one."""
        ratio = [own.own for own in self.changers if own.own.kind == "RatioTapChanger"]
        return (ratio[0].number("neutralU", 0) / self.kv if ratio else 0) or 1


def windings_of(transformer: Object) -> list[Winding]:
    """From the highest voltage down."""
    found = []
    for end in transformer.linked("PowerTransformerEnd", "PowerTransformer"):
        if (terminal := end.link("Terminal")) not in transformer.terminals or terminal is None:
            raise end.fault(f"is at no terminal of {transformer}. Correct its Terminal.")
        if not (kv := end.number("ratedU")) > 0:
            raise end.fault("needs a ratedU above zero.")
        changers = [
            Changer(own)
            for kind in ("RatioTapChanger", "PhaseTapChanger")
            for own in end.linked(kind, "TransformerEnd")
        ]
        found.append(Winding(end, terminal, kv, changers))
    if len(found) not in (2, 3):
        raise transformer.fault(f"has {len(found)} of PowerTransformerEnd. Two or three are read.")
    return sorted(found, key=lambda own: (-own.kv, own.end.number("endNumber", 0)))


def admittance(windings: list[Winding], kv: list[float], inductive: bool, fixed_x: bool) -> Phasors:
    """Per unit on 1 MVA and the voltages `kv`, with the magnetising branch at the star point.

    Args:
        inductive: A positive `b` is the size of an inductive susceptance.
        fixed_x: Phase shifters keep the `x` of their windings at every step.
    """
    z, y = np.zeros((2, len(windings)), dtype=complex)
    for k, own in enumerate(windings):
        r, x, g, b = (own.end.number(part, 0) for part in "rxgb")
        z[k], y[k] = complex(r, x) / own.kv**2, complex(g, -abs(b) if inductive else b) * own.kv**2
    ratios = np.array([own.kv for own in windings], dtype=complex) / kv
    for k, own in enumerate(windings):
        ratios[k] *= np.exp(-1j * np.pi / 6 * own.end.number("phaseAngleClock", 0))
        # Two windings have one impedance, at whichever end it is filed.
        arm = slice(None) if len(windings) == 2 else slice(k, k + 1)
        for changer in own.changers:
            ratios[k] *= changer.ratio(changer.position)
            filed = z[arm].sum().imag * own.kv**2
            if not fixed_x:
                z[k] += 1j * (changer.reactance(filed) - filed) / own.kv**2
            z[arm] = z[arm].real * changer.scale("r") + 1j * z[arm].imag * changer.scale("x")
            y[arm] = y[arm].real * changer.scale("g") + 1j * y[arm].imag * changer.scale("b")
    if len(windings) == 2:
        z[:] = z.mean()
    if np.count_nonzero(z == 0) > 1:
        raise windings[0].end.fault("has no impedance. Give its r and x.")
    # Each winding's voltage is z i + v, where the star point's v draws the sum of the currents.
    ones = np.ones((len(z), 1))
    inner = np.linalg.inv(np.block([[np.diag(z), ones], [ones.T, -y.sum()]]))[:-1, :-1]
    return inner / np.outer(ratios.conj(), ratios)
