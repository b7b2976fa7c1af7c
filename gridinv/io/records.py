"""The transformer that a utility has on record for each customer."""

import re
from collections.abc import Mapping, Sequence

import pandas as pd

from gridinv.errors import SensorError
from gridinv.io.folders import Source
from gridinv.io.readings import tables_of
from gridinv.readings.names import Names
from gridinv.readings.options import ReadOptions
from gridinv.readings.parsing.cells import combined
from gridinv.readings.parsing.words import bare, role_of

_TRANSFORMER = re.compile(r"(transformer|trafo|xfmr|tx|substation)(id|name|number|no|code)?")
_CUSTOMER = ("element", "customer", "load", "home")


def recorded_transformers(
    source: Source | pd.DataFrame | Mapping[str, str], *, required: bool
) -> dict[str, str]:
    """By meter or customer, from any table that has a column of those and one of transformers.

    Args:
        required: A table without them is an error. Otherwise it has no records.
    """
    if isinstance(source, Mapping):
        return {str(customer): str(name) for customer, name in source.items()}
    found = dict[str, str]()
    for where, opened in tables_of(source, ReadOptions())[0].items():
        table = opened(Names([]))
        if table and (columns := _columns(table.header)):
            for block in table.blocks():
                pairs = combined([block.texts(column) for column in columns])[1]
                found |= {customer: name for customer, name in pairs if customer and name}
        elif required:
            raise SensorError(
                f"{where} does not say which transformer each customer is on. Give it the two "
                "columns customer and transformer."
            )
    return found


def _columns(header: Sequence[str]) -> list[int]:
    """Those of the customers and of the transformers, or none."""
    transformers = [k for k, cell in enumerate(header) if _TRANSFORMER.fullmatch(bare(cell))]
    customers = [k for k, cell in enumerate(header) if bare(cell) == "element"] or [
        k for k, cell in enumerate(header) if role_of(cell) == "name" or bare(cell) in _CUSTOMER
    ]
    return [customers[0], transformers[0]] if customers and transformers else []
