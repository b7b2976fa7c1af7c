"""The table of a fleet's run, and the page that ranks its networks."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd

from gridinv.atomic import whole
from gridinv.fleet.ledger import REPORT
from gridinv.fleet.manifest import Feeder, Settings

_COUNTS = ("snapshots", "ok", "corrected", "suspect", "failed")
COLUMNS = ("outcome", "model", *_COUNTS, "seconds", "message")
_RANKS = {  # each with its keys, and whether the least of each comes first
    "limits_rank": {"over_limit": False, "hours_over": False, "maybe_over": False},
    "capacity_rank": {"capacity_median_mw": True, "envelope_least_mw": True},
    "records_rank": {"record_errors": False},
}
_WHOLE = ("customers", "over_limit", "maybe_over")
_ERRORS = ("record_errors", "wrong_phase", "wrong_transformer", "unlisted_solar")
_POWERS = ("capacity_median_mw", "capacity_least_mw", "envelope_least_mw")
_FIGURES = ("grid", *_WHOLE, "hours_over", *_POWERS, "binds", *_ERRORS)
RANKED_COLUMNS = (*_RANKS, *_FIGURES, *COLUMNS)
_FIRST, _MOST = 10, 1000  # the rows in each of the page's rankings, and in its other tables


def summary(rows: Mapping[str, Mapping[str, Any]], ranked: bool) -> pd.DataFrame:
    """A row for each feeder: in the order given or, if `ranked`, the most pressing first."""
    names = pd.Index(list(rows), name="name")
    table = pd.DataFrame(list(rows.values()), names, RANKED_COLUMNS if ranked else COLUMNS)
    if not ranked:
        return table.astype(dict.fromkeys(_COUNTS, "Int64"))
    for rank, keys in _RANKS.items():
        table[rank] = _ranks(table, keys)
    table = table.astype(dict.fromkeys([*_COUNTS, *_WHOLE, *_ERRORS, *_RANKS], "Int64"))
    table = table.astype(dict.fromkeys([*_POWERS, "hours_over"], float))
    order = ["over_limit", "hours_over", "capacity_rank", "records_rank"]
    return table.sort_values(order, ascending=[False, False, True, True])


def _ranks(table: pd.DataFrame, keys: Mapping[str, bool]) -> pd.Series:
    """From 1. Equal networks share a rank, and one with no figure has none."""
    known = table.loc[table[next(iter(keys))].notna(), list(keys)]
    known = known.sort_values(list(keys), ascending=list(keys.values()))
    places = pd.Series(np.arange(1, len(known) + 1), known.index)
    return places.mask(known.duplicated()).ffill()


def headlines(table: pd.DataFrame, direction: str) -> dict[str, str]:
    """What each of the three rankings shows, in a sentence or two."""
    known = table[table["customers"].notna()]
    if known.empty:
        return {}
    over, mw = known["over_limit"], known["capacity_median_mw"]
    spread = dict.fromkeys(map(kilowatts, mw[mw > 0].agg(["min", "max"]).dropna()))
    errors = known["record_errors"].dropna()
    records = (
        f"{errors.sum():,} errors that are at least 95% sure, in {(errors > 0).sum():,} of "
        f"{len(errors):,} networks. On a wrong phase: {known['wrong_phase'].sum():,}. On a wrong "
        f"transformer: {known['wrong_transformer'].sum():,}. Unlisted solar: "
        f"{known['unlisted_solar'].sum():,}."
    )
    return {
        "Over limits": f"{over.sum():,} of {known['customers'].sum():,} customers, in "
        f"{(over > 0).sum():,} of {len(known):,} networks, are known to have been beyond a voltage "
        f"limit. For {known['maybe_over'].sum():,} more the readings cannot tell.",
        "Capacity": f"In {(mw == 0).sum():,} of {len(known):,} networks, the median customer has "
        f"no safe capacity for {direction}."
        + (f" In the others, it has {' to '.join(spread)} kW." if spread else ""),
        "Records": records if len(errors) else "No network had a history to check them by.",
    }


def write_page(
    path: Path,
    table: pd.DataFrame,
    feeders: Sequence[Feeder],
    limits: Counter[str],
    settings: Settings,
    inputs: Mapping[str, str],
    notes: Sequence[str],
) -> None:
    """`limits` counts the networks by where their limits came from."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    templates = Environment(
        loader=PackageLoader("gridinv.fleet", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    templates.filters |= {"kw": kilowatts, "whole": _whole}
    folders = {feeder.name: feeder.folder.name for feeder in feeders}
    known = table[table["customers"].notna()]
    others = table.drop(known.index)

    def rows(some: pd.DataFrame, most: int) -> list[dict[Any, Any]]:
        own = some.iloc[:most].reset_index().to_dict("records")
        return [row | {"link": f"{quote(folders[row['name']])}/{REPORT}"} for row in own]

    def first(some: pd.DataFrame, rank: str) -> list[dict[Any, Any]]:
        return rows(some.sort_values(rank, kind="stable"), _FIRST)

    recovered = int((known["grid"] == "recovered").sum())
    origins = (
        f"{own} ({n:,} networks)" if len(limits) > 1 else own for own, n in limits.most_common(4)
    )
    page = templates.get_template("page.html").render(
        total=len(table),
        inputs={
            **inputs,
            "Grids": f"{len(known) - recovered:,} from files, {recovered:,} recovered from meters",
            "Limits": "; ".join(origins),
        },
        headlines=headlines(table, settings.direction),
        settings=settings,
        notes=notes,
        by_limits=first(known[known["over_limit"] + known["maybe_over"] > 0], "limits_rank"),
        by_capacity=first(known, "capacity_rank"),
        by_records=first(known[known["record_errors"].fillna(0) > 0], "records_rank"),
        ranked=rows(known, _MOST),
        ranked_count=len(known),
        unranked=rows(others, _MOST),
        unranked_count=len(others),
    )
    with whole(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def kilowatts(mw: float) -> str:
    """Rounded down, as it is a safe figure."""
    return "no limit" if np.isinf(mw) else f"{np.floor(1e4 * mw) / 10:,.1f}"


def _whole(number: float | None) -> str:
    return "–" if pd.isna(number) else f"{number:,.1f}".removesuffix(".0")
