"""One network's findings, capacities and envelopes: its files, and its row of the ranking."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gridinv.adapters.recovered import is_recovered
from gridinv.fleet.manifest import Settings
from gridinv.io.results import write_table
from gridinv.model.result import Result
from gridinv.report import write_report
from gridinv.report.durations import Clock
from gridinv.report.violations import Violations
from gridinv.trained.corrections import correction_table

_SURE = 0.95
_COUNTED = {
    "phase": "wrong_phase",
    "transformer": "wrong_transformer",
    "generation": "unlisted_solar",
}


def study(
    result: Result,
    name: str,
    settings: Settings,
    notes: list[str],
    findings: Path,
    capacities: Path,
    envelopes: Path,
    report: Path,
) -> dict[str, Any]:
    """Write the four files, and return the figures that rank the network."""
    asked: dict[str, Any] = {"direction": settings.direction, "risk": settings.risk}
    capacity = result.hosting_capacity(limits=settings.limits, **asked)
    shared = result.envelopes(list(capacity.index), limits=settings.limits, **asked)
    params, violations = result.estimate.params, Violations(result, settings.limits)
    corrections = correction_table(params.calibration.corrections)
    write_table(corrections, findings)
    write_table(capacity, capacities)
    long = shared.rename_axis("time").stack().rename("p_mw").reset_index()
    write_table(long.assign(status=result.status.to_numpy().repeat(shared.shape[1])), envelopes)
    write_report(
        result,
        report,
        settings.limits,
        inputs={"Network": name},
        notes=notes,
        capacity=capacity,
        envelopes=shared,
    )
    clock, recovered = Clock(result.time), is_recovered(result.grid)
    hours = clock.weight[violations.known.any(1)].sum() if clock.unit == "hours" else np.nan
    trusted = result.status.isin(["ok", "corrected"]).to_numpy()
    calibrated = recovered or params.calibration.edits is not None
    return {
        "grid": "recovered" if recovered else "file",
        "customers": len(capacity),
        "over_limit": int(violations.known.any(0).sum()),
        "maybe_over": len(violations.unknown),
        "hours_over": float(hours),
        "capacity_median_mw": float(capacity["safe_p_mw"].median()),
        "capacity_least_mw": float(capacity["safe_p_mw"].min()),
        "envelope_least_mw": float(shared[trusted].min(axis=None)) if trusted.any() else 0.0,
        "binds": str(capacity["limit"].mode().iloc[0]),
        "limits": violations.bounds.origin,
        **(_errors(corrections) if calibrated else {}),
    }


def _errors(corrections: pd.DataFrame) -> dict[str, int]:
    """Several rows may tell of one error, such as the two of a swapped pair."""
    sure = corrections[corrections["probability"] >= _SURE].drop_duplicates("finding")
    counts = {column: int((sure["kind"] == kind).sum()) for kind, column in _COUNTED.items()}
    return {"record_errors": len(sure), **counts}
