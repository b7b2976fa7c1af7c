"""What the lines and transformers carried and lost."""

import numpy as np
from scipy.special import ndtr

from gridinv.model.result import Result
from gridinv.physics.arrays import Reals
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
    sure = (chance > 1 - TAIL) & (result.status != "suspect").to_numpy()[:, None]
    names = [*map(branch_names(result.grid).__getitem__, table.columns)]
    surely = np.nan_to_num(loading - BAND * std, nan=-np.inf)

    def peak(k: int, ranked: Reals) -> tuple[str, str, str]:
        row = int(ranked[:, k].argmax())
        return names[k], f"{loading[row, k]:.0f} ± {std[row, k]:.2g}%", moment(table.index[row])

    known = np.flatnonzero(sure.any(0))
    known = known[np.argsort(-clock.weight @ sure[:, known], kind="stable")]
    unknown = np.flatnonzero((chance > TAIL).any(0) & ~sure.any(0))
    unknown = unknown[np.argsort(-chance.max(0)[unknown], kind="stable")]
    headline = "No overload is known." if len(unknown) else "No overload."
    if len(known):
        headline = (
            f"{counted(len(known), 'branch was', 'branches were')} overloaded, for at least "
            f"{clock.during(sure.any(1))} in all."
        )
    headline += " The highest known loading is that of {}, {} of its rating, at {}.".format(
        *peak(int(surely.max(0).argmax()), surely)
    )
    if len(unknown):
        headline += f" Of {counted(len(unknown), 'branch', 'branches')}, the readings cannot tell."
    unrated = result.loading_percent.shape[1] - table.shape[1]
    remark = f"The grid gives no rating for {counted(unrated, 'branch', 'branches')}." * (
        unrated > 0
    )
    settle = "a meter of its current" if result.measured is result else "better known loads"
    tables = [
        Table(
            "Known to be overloaded",
            ["Branch", "Peak", "When", "At least", "At most"],
            [
                (*peak(k, surely), clock.during(sure[:, k]), clock.during(chance[:, k] > TAIL))
                for k in known[:MOST_ROWS]
            ],
            len(known),
        ),
        Table(
            "May have been overloaded",
            ["Branch", "Peak", "When", "Probability", "What would settle it"],
            [(*peak(k, chance), percent(chance[:, k].max()), settle) for k in unknown[:MOST_ROWS]],
            len(unknown),
        ),
    ]
    return [Finding("Loading", headline, len(known) > 0, remark, tables)]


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
