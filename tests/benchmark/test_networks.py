import json

import pytest
import torch

from gridinv.benchmark.networks import compare_networks
from gridinv.benchmark.networks.rivals import IResNet, Nice
from gridinv.errors import OptionError
from tests.toy import toy_grid


@pytest.fixture(scope="module")
def rows():
    found = json.loads(json.dumps(compare_networks(toy_grid(), seeds=2, steps=60), allow_nan=False))
    return {row["method"]: row for row in found}


@pytest.mark.slow
def test_every_method_has_the_same_columns(rows):
    assert len(rows) == 7
    assert len({tuple(row) for row in rows.values()}) == 1
    assert len(set(rows["DipDNN"]["vm_error_by_seed_pu"])) == 2


def test_every_network_learns_and_is_worse_outside_its_range(rows):
    linear = rows["linear inverse"]
    for row in rows.values():
        assert row is linear or row["vm_error_pu"] < linear["vm_error_pu"]
        assert row["heavy_vm_error_pu"] > row["vm_error_pu"]


def test_only_the_invertible_networks_come_back_exactly(rows):
    for name in ("DipDNN", "DipDNN, no regulariser", "NICE", "i-ResNet"):
        trips = [rows[name], *rows[name]["round_trip_by_depth"]]
        assert len(trips) == 5
        assert max(trip["round_trip_float64"] for trip in trips) < 1e-9
    assert rows["autoencoder"]["round_trip_float64"] > 1e-4
    assert rows["plain network"]["round_trip_float64"] is None


@pytest.mark.parametrize("kind", [Nice, IResNet])
@pytest.mark.parametrize("width", [2, 5])
def test_invertible_rivals_invert_with_large_weights(kind, width):
    generator = torch.Generator().manual_seed(width)
    network = kind(width, 3, generator).double().eval().requires_grad_(False)
    for weights in network.parameters():
        weights.normal_(generator=generator)
    x = torch.randn(50, width, generator=generator, dtype=torch.float64)
    torch.testing.assert_close(network.inverse(network(x)), x, atol=1e-9, rtol=0)


def test_no_seeds_is_refused():
    with pytest.raises(OptionError, match="seeds"):
        compare_networks(toy_grid(), seeds=0)
