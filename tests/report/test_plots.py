from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.text import Text

import gridinv
from gridinv import plot
from gridinv.errors import OptionError
from gridinv.io.sensors import sensor_table
from gridinv.physics.grid import Grid, Node
from gridinv.report.geometry import grid_map, routes
from gridinv.report.latent import encode
from tests.toy import line, toy_grid, toy_sensors


def drawn(ax, label):
    return next(line for line in ax.lines if line.get_label() == label).get_xydata()


def bus_colors(ax):
    return np.asarray(next(c.get_array() for c in ax.collections if c.get_array() is not None))


@pytest.mark.parametrize("name", sorted(set(plot.__all__) - {"validation", "corrections"}))
def test_a_plot_draws_on_the_axes_given_or_on_new_ones(result, name):
    arguments = {
        "bus": lambda: (result, 4),
        "capacity": lambda: (result, result.hosting_capacity(limits=(0.8, 1.2))),
        "envelopes": lambda: (result.envelopes(["L1", "L3"]),),
    }.get(name, lambda: (result,))()
    figure, ax = pyplot.subplots()
    assert getattr(plot, name)(*arguments, ax=ax) is ax
    assert ax.has_data()
    figure.canvas.draw()
    assert getattr(plot, name)(*arguments).figure is not figure


def overlapping(ax):
    """The pairs of an axes' texts that overlap once it is drawn."""
    ax.figure.canvas.draw()
    texts = [*ax.texts, *ax.get_xticklabels(), ax.xaxis.label] if ax.axison else ax.texts
    texts = [*texts, *ax.get_legend().get_texts()]
    boxes = [(t, Text.get_window_extent(t)) for t in texts if t.get_visible() and t.get_text()]
    return [(a, b) for (a, one), (b, other) in combinations(boxes, 2) if one.overlaps(other)]


@pytest.mark.parametrize("meters", [3, 40])
def test_a_validation_is_drawn_from_its_table(meters):
    table = pd.DataFrame(
        {"error_pu": np.linspace(1e-3, 2e-3, meters), "std_pu": 1e-3, "regression_pu": 1e-3},
        [f"Substation {k}" for k in range(meters)],
    ).assign(coverage=1.0)
    ax = pyplot.subplots(figsize=(9, 4.8), layout="constrained")[1]
    assert plot.validation(table, ax=ax) is ax
    assert ax.patches[0].get_height() == 2e-3
    assert overlapping(ax) == []


def test_names_on_a_crowded_map_keep_apart(days):
    grid = toy_grid()
    nodes = tuple(replace(n, position=(n.bus if n.bus else -300, 0)) for n in grid.nodes)
    switches = tuple(replace(s, name=f"The long name of {s.name}") for s in grid.switches)
    grid = replace(grid, nodes=nodes, switches=switches)
    model = gridinv.train(grid, sensor_table(toy_sensors()), method="wls")
    ax = plot.feeder(model.estimate(days.readings.iloc[:1]))
    assert overlapping(ax) == []
    assert sum(text.get_visible() for text in ax.texts) >= 6


def test_the_map_shows_the_snapshot_and_the_switches_that_moved(result):
    time = result.vm_pu.index[60]
    for given in (time, str(time), 60):
        assert bus_colors(plot.feeder(result, given)) == pytest.approx(result.vm_pu.loc[time])
    ax = plot.feeder(result, 60, color="uncertainty")
    assert bus_colors(ax) == pytest.approx(result.vm_std_pu.loc[time])
    xy = grid_map(result.grid).xy
    assert drawn(ax, "closed, normally open")[0] == pytest.approx(xy[[4, 6]].mean(0))
    assert drawn(ax, "open, normally closed")[0] == pytest.approx(xy[[2, 3]].mean(0))


def test_distance_follows_the_switches():
    grid = toy_grid()
    grid = replace(grid, branches=tuple(replace(b, length_km=b.index + 1) for b in grid.branches))
    assert routes(grid, grid.closed).distance.tolist() == [0, 1, 3, 3, 6, 5, 10]
    assert routes(grid, ~grid.closed).distance.tolist() == [0, 1, 3, 13, 10, 5, 10]
    assert np.isnan(routes(grid, np.zeros(2, bool)).distance[[3, 4]]).all()


def test_the_profile_shows_estimates_readings_and_limits(result, days):
    ax = plot.profile(result, 10, limits=(0.9, 1.04))
    assert (
        pytest.approx(np.array([[0, 1, 2, 2, 3, 2, 3], result.vm_pu.iloc[10]]))
        == drawn(ax, "estimate").T
    )
    read = days.readings.iloc[10, :6].mask(lambda row: row.index == "v5")
    assert drawn(ax, "reading")[:, 1] == pytest.approx(read.to_numpy(), nan_ok=True)
    assert drawn(ax, "rejected reading")[:, 0].tolist() == [2]
    assert drawn(ax, "limits")[0, 1] == 0.9


def test_a_long_result_is_thinned_and_keeps_its_peaks(toy_model):
    readings = gridinv.simulate(toy_grid(), sensor_table(toy_sensors()), snapshots=3000).readings
    long = toy_model.estimate(readings.sample(frac=1, random_state=0))
    for ax, vm in ((plot.bus(long, 4), long.vm_pu[4]), (plot.extremes(long), long.vm_pu)):
        low, high = ax.lines[:2]
        assert len(low.get_xdata()) < 800
        assert (np.diff(low.get_xdata()) > 0).all()
        assert (min(low.get_ydata()), max(high.get_ydata())) == (vm.values.min(), vm.values.max())


def test_the_timeline_has_a_lane_for_each_domain_and_device(result):
    lanes = [label.get_text() for label in plot.timeline(result).get_yticklabels()]
    assert {"normal", "4-6 closed, 2-3 open", "failed"} < set(lanes)
    assert [lane.split()[1] for lane in lanes[-2:]] == ["RG", "C6"]


def test_a_transfer_moves_zs_and_not_zc(toy_model):
    """The same loads, with and without the transfer."""
    sensors = sensor_table(toy_sensors())
    both = [gridinv.simulate(toy_grid(), sensors, shift=s).readings for s in ("none", "transfer")]
    estimate = toy_model.estimate(pd.concat(both, ignore_index=True))
    moved = {}
    for part in ("Zs", "Zc"):
        values, cluster = encode(estimate, np.arange(192), part)
        before, after = np.split(values, 2)
        moved[part] = np.linalg.norm(after - before) / np.linalg.norm(before - before.mean(0))
    assert moved["Zs"] > 1 > moved["Zc"]
    assert not set(cluster[:96]) & set(cluster[96:])


def test_plots_by_phase(by_phase):
    vm = by_phase.vm_pu.iloc[-1]
    assert bus_colors(plot.feeder(by_phase, phase="b")) == pytest.approx(vm.xs("b", level=1))
    worst = vm.groupby(level=0, sort=False).agg(lambda v: v.iloc[(v - 1).abs().argmax()])
    assert bus_colors(plot.feeder(by_phase)) == pytest.approx(worst)
    assert drawn(plot.profile(by_phase), "phase c")[:, 1] == pytest.approx(vm.xs("c", level=1))
    name = vm.index[-1][0]
    assert drawn(plot.bus(by_phase, name), "phase a")[:6, 1] == pytest.approx(
        by_phase.vm_pu[name, "a"]
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_layout_gives_each_bus_its_own_place(seed):
    rng, count = np.random.default_rng(seed), 2000
    lines = tuple(line(k, int(rng.integers(k)), k) for k in range(1, count - 2))  # two are cut off
    grid = Grid("tree", tuple(Node(k, 11.0) for k in range(count)), lines, toy_grid().sources, ())
    assert len(np.unique(grid_map(grid).xy, axis=0)) == count


def test_a_bus_without_coordinates_lies_by_its_neighbour():
    grid = toy_grid()
    nodes = (replace(n, position=None if n.bus == 6 else (n.bus, 1.0)) for n in grid.nodes)
    plan = grid_map(replace(grid, nodes=tuple(nodes)))
    assert plan.xy[:, 0].tolist() == [0, 1, 2, 3, 4, 5, 5]


@pytest.mark.parametrize(
    ("draw", "culprit"),
    [
        (lambda r: plot.bus(r, 99), "no single bus 99"),
        (lambda r: plot.feeder(r, "1999-01-01"), "no snapshot at '1999-01-01'"),
        (lambda r: plot.feeder(r, 96), "no snapshot at 96"),
        (lambda r: plot.feeder(r, color="red"), "'red' is unknown"),
        (lambda r: plot.profile(r, phase="a"), "balanced"),
        (lambda r: plot.extremes(r, limits=(95, 105)), "per unit"),
        (lambda r: plot.latent(r, "Zx"), "'Zx' is unknown"),
    ],
)
def test_a_bad_option_is_named(result, draw, culprit):
    with pytest.raises(OptionError, match=culprit):
        draw(result)
