"""What the lines and transformers carried and lost."""

import numpy as np
from scipy.special import ndtr

from gridinv.model.result import Result
from gridinv.report.drawing import BAND, moment
from gridinv.report.durations import TAIL, Clock
from gridinv.report.wording import (
    MOST_ROWS,
    Finding,
    Table,
    branch_names,
    counted,
    figure,
    percent,
    share,
)

_LARGEST_LOSSES = 5
_SMALLEST_STD_PERCENT = 1e-9


def overloads(result: Result, clock: Clock) -> list[Finding]:
    """The branches past their rating. There is no finding for a grid without ratings."""
    table = result.loading_percent.dropna(axis=1, how="all")
    if table.empty:
        return []
    loading, std = table.to_numpy(), result.loading_std_percent[table.columns].to_numpy()
    chance = np.nan_to_num(ndtr((loading - 100) / np.maximum(std, _SMALLEST_STD_PERCENT)))
    names, most = branch_names(result.grid), chance.max(0)

    def peak(k: int) -> tuple[str, str]:
        row = int(np.nanargmax(loading[:, k]))
        return f"{loading[row, k]:.0f} ± {std[row, k]:.2g}%", moment(table.index[row])

    possible = np.flatnonzero(most > TAIL)
    possible = possible[np.argsort(-clock.weight @ chance[:, possible])]
    rows = []
    for k in possible[:MOST_ROWS]:
        time = clock.expected(chance[:, k])
        rows.append((names[table.columns[k]], time.mean, time.interval, *peak(k), percent(most[k])))
    likely, highest = int((most > 0.5).sum()), int(np.nanmax(loading, axis=0).argmax())
    headline = "No overload."
    if len(possible):
        state = f"{counted(likely, 'branch', 'branches')} probably overloaded"
        longest = names[table.columns[possible[0]]], clock.expected(chance[:, possible[0]])
        headline = f"{state if likely else 'No overload is likely'}. "
        headline += "The longest is expected of {}: {}.".format(*longest)
    headline += " The highest loading is that of {}, {} of its rating, at {}.".format(
        names[table.columns[highest]], *peak(highest)
    )
    header = ["Branch", f"Expected {clock.unit}", "95% interval", "Peak", "When", "Probability"]
    tables = [Table("Branches that may have been overloaded", header, rows, len(possible))]
    return [Finding("Loading", headline, likely > 0, "", tables)]


def energy_lost(result: Result, clock: Clock) -> tuple[float, float, float]:
    """The expected losses over the whole period, and the ends of their 95% interval.

    Errors are taken to last the whole period, so the standard deviations of snapshots add.
    """
    energy = float(clock.weight @ result.losses_mw.sum(axis=1).to_numpy())
    std = float(clock.weight @ np.nan_to_num(result.flows.total_losses_std_mw))
    return energy, *_ends(energy, std)


def losses(result: Result, clock: Clock) -> Finding:
    table = result.losses_mw
    weight = clock.weight * table.notna().any(axis=1).to_numpy()
    if not weight.any():
        return Finding("Losses", "There is no estimate of the losses.", False)
    by_branch, total = weight @ np.nan_to_num(table.to_numpy()), table.sum(axis=1).to_numpy()
    spread = weight @ np.nan_to_num(result.losses_std_mw.to_numpy())
    total_std, kw = np.nan_to_num(result.flows.total_losses_std_mw), 1e3 / weight.sum()
    (energy, low, high), peak = energy_lost(result, clock), int(total.argmax())
    headline = f"{figure(kw * energy)} kW on average"
    if clock.unit == "hours":
        interval = f"95% interval {_interval(low, high)}"
        headline = f"{figure(energy)} MWh in {clock.during(weight > 0)} ({interval}), {headline}."
    else:
        headline += f" (95% interval {_interval(kw * low, kw * high)})."
    names = branch_names(result.grid)
    rows = [
        (
            names[table.columns[k]],
            figure(kw * by_branch[k]),
            _interval(*_ends(kw * by_branch[k], kw * spread[k])),
            share(by_branch[k], energy),
        )
        for k in np.argsort(-by_branch)[:_LARGEST_LOSSES]
        if by_branch[k] > 0
    ]
    header = ["Branch", "Mean, kW", "95% interval", "Share"]
    return Finding(
        "Losses",
        headline,
        False,
        f"They peak at {figure(1e3 * total[peak])} ± {figure(1e3 * total_std[peak])} kW, at "
        f"{moment(table.index[peak])}.",
        [Table("Largest losses", header, rows, len(rows))],
    )


def _ends(mean: float, std: float) -> tuple[float, float]:
    """The 95% interval of a lognormal law: a loss is a sum of squares, and is never negative."""
    if mean <= 0:
        return 0, BAND * std
    width = np.sqrt(np.log1p((std / mean) ** 2))
    low, high = mean * np.exp(BAND * width * np.array([-1, 1]) - width**2 / 2)
    return low, high


def _interval(low: float, high: float) -> str:
    return f"{figure(low)} to {figure(high)}"
