import numpy as np
import pytest

from gridinv.adapters.opendss import read_grid, solve
from gridinv.errors import GridError
from gridinv.physics.network import Network
from gridinv.physics.operation.controllers import Controllers
from gridinv.physics.powerflow import power_flow
from gridinv.simulation.controls import controlled
from tests.opendss.helpers import BASES, gaps, steady, write

FEEDER = """New Circuit.C basekv=12.47 bus1=Head
New Line.Main bus1=Head bus2=In length=12
New Line.On bus1=Out bus2=Tail length=12
New Load.A phases=1 bus1=Tail.1 kv=7.2 kw=900 kvar=500 vminpu=0.7
New Load.B phases=1 bus1=Tail.2 kv=7.2 kw=500 kvar=300 vminpu=0.7
New Load.C phases=1 bus1=Tail.3 kv=7.2 kw=700 kvar=350 vminpu=0.7
"""
UNIT = "New Transformer.Reg buses=[In Out] kvs=[12.47 12.47] kvas=[9000 9000] xhl=0.1"
# A tap that moves one step at a time stops at the edge of its band, as a real one does.
RELAY = "winding=2 vreg=122 band=2 ptratio=60 ctprim=200 maxtapchange=1"
BANK = "".join(
    f"New Transformer.{name} phases=1 buses=[In.{k} Out.{k}] kvs=[7.2 7.2] kvas=[3000 3000] "
    "xhl=0.1 BANK\n"
    for k, name in enumerate(("RA", "RB", "RC"), start=1)
)
LOADING = np.array([0.1, 0.5, 1, 1.6, 2.1, 1.2, 0.7, 0.3, 0.05])


def both(path):
    """The positions under gridinv's controllers and under OpenDSS's, as the load comes and goes."""
    grid = read_grid(path)
    scenario = steady(grid, len(LOADING))
    scenario.y[:, : grid.layout.q.stop] *= LOADING[:, None]
    ours = controlled(grid, scenario, np.zeros((len(LOADING), len(grid.controls)), dtype=bool))
    theirs = solve(path, grid, [], scenario, control=True).scenario
    return (own.y[:, grid.layout.controls].astype(int).T.tolist() for own in (ours, theirs))


@pytest.mark.parametrize(
    ("unit", "relay"),
    [
        ("", ""),
        ("", "r=3 x=5 ptphase=2"),
        ("", "r=3 x=5 ptphase=max"),
        ("", "ldc_z=5 ptphase=min"),
        ("", "bus=Tail.3"),
        ("", "tapwinding=1"),
        ("conns=[delta delta] ppm=1e4", "r=3 x=5 ptratio=104"),
        ("conns=[delta wye]", "r=3 x=5"),
    ],
)
def test_a_regulator_moves_as_in_opendss(tmp_path, unit, relay):
    text = f"{FEEDER}{UNIT} {unit}\nNew RegControl.R Reg {RELAY} {relay}\n{BASES}"
    if "delta delta" in unit:
        text += "".join(
            f"Load.{n}.Bus1=Tail.{k}\n~ kv=12.47\n"
            for n, k in zip("ABC", (1.2, 2.3, 3.1), strict=True)
        )
    ours, theirs = both(write(tmp_path, text))
    assert ours == theirs
    assert len(set(ours[0])) > 2


@pytest.mark.parametrize(
    ("bank", "control"),
    [
        ("", "type=voltage on=116 off=119.5"),
        ("conn=delta", "type=voltage ptratio=104 on=116 off=119.5"),
        ("numsteps=3", "type=voltage on=117 off=119 ptphase=avg"),
        ("numsteps=2 kvar=[200 400]", "type=kvar on=500 off=-100"),
        ("", "type=current ctratio=10 on=12 off=6 ctphase=max"),
        ("", "type=pf on=0.93 off=-0.9"),
        ("", "type=pf on=0.93 off=-0.9 pctminkvar=250"),
        ("", "type=time on=2 off=6"),
        ("", "type=kvar on=5000 off=-5000 voltoverride=yes vmin=115 vmax=119.5"),
    ],
)
def test_a_capacitor_switches_as_in_opendss(tmp_path, bank, control):
    text = (
        f"{FEEDER}New Line.Link bus1=In bus2=Out\nNew Capacitor.K bus1=Tail kv=12.47 kvar=600 "
        f"{bank}\nNew CapControl.K Line.On 1 K deadtime=0 {control}\n{BASES}"
    )
    ours, theirs = both(write(tmp_path, text))
    assert ours == theirs
    assert len(set(ours[0])) > 1


def test_a_regulator_stops_at_its_voltage_limit_and_goes_on_after_hunting(tmp_path):
    text = f"{FEEDER}{UNIT}\nNew RegControl.R Reg {RELAY} r=6 x=9 vlimit=126\n{BASES}"
    grid = read_grid(path := write(tmp_path, text))
    scenario = controlled(grid, steady(grid), np.zeros((1, 1), dtype=bool))
    local = solve(path, grid, [], scenario).vm_pu[0, grid.labels.get_loc(("Out", "a"))]
    assert 125.25 < local * 7199.56 / 60 <= 126
    assert "hunt" in grid.notes[0]  # as OpenDSS does across the limit
    assert len(set(list(both(path))[1][0])) > 2


def test_the_distance_from_the_band_is_that_of_the_relay(tmp_path):
    text = f"{FEEDER}{UNIT}\nNew RegControl.R Reg {RELAY} r=3 x=5\n{BASES}Set ControlMode=off\n"
    grid = read_grid(path := write(tmp_path, text))
    flow = power_flow(network := Network(grid), grid.nominal[None])
    reaction = Controllers(network).react(flow.x, flow.y)
    truth = solve(path, grid, [], steady(grid))
    k = grid.labels.get_loc(("Out", "a"))
    volts = 7199.56 * truth.vm_pu[0, k]
    j = grid.labels.get_loc(("Tail", "a"))
    turn = np.exp(1j * np.radians(truth.va_degree[0, j] - truth.va_degree[0, k]))
    amperes = np.conj((900e3 + 500e3j) / (7199.56 * truth.vm_pu[0, j] * turn))
    relay = abs(volts / 60 - (3 + 5j) * amperes / 200)
    assert reaction.excess[0, 0] * 7199.56 / 60 == pytest.approx(relay - 121, abs=0.02)
    settled = read_grid(write(tmp_path, text.replace("Set ControlMode=off", "")))
    assert reaction.positions[0, 0] == settled.taps[0].position > 3


@pytest.mark.parametrize(
    "text",
    [
        BANK.replace("BANK", "bank=One") + f"New RegControl.B RB {RELAY}\n",
        BANK.replace("BANK", "")
        + "".join(f"New RegControl.{n} R{n} {RELAY}\n" for n in "ABC")
        + "! gridinv ganged: RB, RA, RC\n",
    ],
)
def test_ganged_regulators_are_one_tap_that_moves_like_a_three_phase_unit(tmp_path, text):
    grid = read_grid(path := write(tmp_path, FEEDER + text + BASES))
    assert [(tap.name, len(tap.poles)) for tap in grid.taps] == [("RB", 3)]
    unit = f"{FEEDER}{UNIT}\nNew RegControl.R Reg {RELAY} ptphase=2\n{BASES}"
    assert gaps(grid, whole := write(tmp_path, unit, "unit.dss")).abs().max() < 1e-6
    assert list(both(path)) == [list(both(whole))[1]] * 2


def test_a_bank_with_a_control_for_each_phase_is_not_ganged(tmp_path):
    controls = "".join(f"New RegControl.{n} R{n} {RELAY}\n" for n in "ABC")
    grid = read_grid(write(tmp_path, FEEDER + BANK.replace("BANK", "bank=One") + controls + BASES))
    assert len({tap.position for tap in grid.taps}) > 1


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("! gridinv ganged: RA RX", "names rx"),
        ("! gridinv ganged: RA RC", "no transformer with an enabled RegControl"),
        ("! gridinv ganged: RA RB\n! gridinv ganged: RB RC", "repeats rb"),
        ("Transformer.RA.wdg=2\n~ numtaps=16\n! gridinv ganged: RA RB", "unlike taps"),
    ],
)
def test_a_gang_that_cannot_be_is_refused(tmp_path, lines, message):
    text = f"{FEEDER}{BANK.replace('BANK', '')}New RegControl.B RB {RELAY}\n{lines}\n"
    with pytest.raises(GridError, match=message):
        read_grid(write(tmp_path, text))
