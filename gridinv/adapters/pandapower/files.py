"""Reading a pandapower `.json` file."""

from pathlib import Path
from typing import Any

import pandapower as pp

from gridinv.adapters.pandapower.tables import quiet


def read_net(path: Path) -> Any:
    with quiet():
        return pp.from_json_string(path.read_text(encoding="utf-8-sig"), convert=True)
