"""The picture of the ablations."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from gridinv.atomic import whole
from gridinv.errors import OptionError

_YARDSTICK = "informed WLS"
# The colours run from as good as the yardstick to this many times worse.
_WORST = 20


def draw_ablations(record: Mapping[str, Any], path: str | Path) -> None:
    """Draw each variant's error over informed WLS's, from a run's JSON, for its first subject."""
    tables = [t for t in record["tables"] if t["part"] == "ablations" and t["rows"]][:2]
    if not tables:
        raise OptionError("There are no ablations to draw. Run the part ablations.")
    figure = Figure(figsize=(13, 5), layout="constrained")
    axes = figure.subplots(1, 2, sharey=True)
    for ax, table, title in zip(axes, tables, ("Magnitude", "Angle"), strict=True):
        errors = pd.DataFrame(table["rows"]).set_index("variant").astype(float)
        ratios = errors.drop(_YARDSTICK) / errors.loc[_YARDSTICK]
        ax.imshow(ratios, cmap="OrRd", norm=LogNorm(1, _WORST, clip=True), aspect="auto")
        for (row, column), ratio in np.ndenumerate(ratios.to_numpy()):
            text = f"{ratio:.2f}" if ratio < 3 else f"{ratio:.1f}" if ratio < 10 else f"{ratio:.0f}"
            ink = "white" if ratio > _WORST / 3 else "black"
            ax.text(column, row, text, ha="center", va="center", color=ink, fontsize=9)
        ax.set_xticks(range(ratios.shape[1]), ratios.columns, rotation=35, ha="right")
        ax.set_yticks(range(len(ratios)), ratios.index)
        ax.set_title(title)
        ax.tick_params(length=0)
        ax.spines[:].set_visible(False)
    subject = tables[0]["title"].partition(": ")[2]
    heading = f"Error over that of {_YARDSTICK}, by unreported change ({subject}; simulated)"
    figure.suptitle(heading, parse_math=False)
    with whole(path) as draft:
        figure.savefig(draft, format=Path(path).suffix[1:], dpi=110)
