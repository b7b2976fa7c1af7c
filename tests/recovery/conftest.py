import pytest

pytest.importorskip("opendssdirect")
