"""What each part of the estimator earns, under each change."""

from collections.abc import Iterator

import numpy as np

from gridinv.benchmark.bench import Subject
from gridinv.benchmark.parts.shifts import solvable
from gridinv.benchmark.tables import Row, Table
from gridinv.benchmark.variants import Pipeline, Variant, fresh_samples, plain_network

# The plain network gets as many snapshots as the estimator's training does.
_SAMPLES, _STEPS = 28_000, 4000


def tables(subject: Subject) -> Iterator[Table]:
    trials, note = solvable(subject)
    trials.pop("hourly-taps", None)  # snapshot by snapshot, it is no harder than random taps
    errors = {
        name: [trial.errors(*np.hsplit(variant(trial), 2)) for trial in trials.values()]
        for name, variant in _variants(subject).items()
    }
    errors["uninformed WLS"] = [trial.uninformed for trial in trials.values()]
    errors["informed WLS"] = [trial.informed for trial in trials.values()]
    for k, (unit, scale) in enumerate([("magnitude, 1e-4 pu", 1e4), ("angle, 0.001°", 1e3)]):
        rows: list[Row] = [
            {"variant": name, **{c: scale * e[k] for c, e in zip(trials, found, strict=True)}}
            for name, found in errors.items()
        ]
        yield Table(f"Ablations, error in {unit}: {subject.name}", rows, note)


def _variants(subject: Subject) -> dict[str, Variant]:
    options, own = subject.options, Pipeline(subject.model("ciirl"))
    rng = np.random.default_rng(options.seed)
    linear, samples = own.linear(rng), fresh_samples(own.params, options.size(_SAMPLES), rng)
    return {
        "whole pipeline": own.whole,
        "no physics step": own.without_physics,
        "linear inverse": linear.whole,
        "linear inverse, no physics step": linear.without_physics,
        "Zc alone, no do(Zs)": own.code_alone,
        "likeliest state alone, unweighed": own.clusters_alone,
        "do(Zs) from found clusters": own.found_clusters,
        "do(Zs) from true labels": own.true_labels,
        "DipDNN without CIIRL": Pipeline(subject.model("dipdnn")).whole,
        "plain network": plain_network(own.params, samples, options.size(_STEPS), options.seed),
    }
