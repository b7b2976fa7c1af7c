"""The stated limits. Each lies above real use, and input past one is refused at once."""

from dataclasses import dataclass

from gridinv.errors import LimitError


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str
    remedy: str

    def check(self, amount: int, what: object) -> None:
        """Raise LimitError if `amount` is too much. `what` names the file or the grid."""
        if amount > self.most:
            raise LimitError(
                f"{what} has {amount:,} {self.unit}; the limit is {self.most:,}. {self.remedy}"
            )


NODES = Limit(50_000, "nodes", "Split the grid into its feeders.")
SENSORS = Limit(50_000, "sensors", "Split the grid and its sensors into feeders.")
VALUES = Limit(
    500_000_000,  # 4 GB in float64
    "values to hold in memory at once",
    "Use fewer snapshots at a time. A CSV or Parquet file in time order streams at any length.",
)
GRID_BYTES = Limit(250_000_000, "bytes", "Split the grid into its feeders, or drop its results.")
GRID_UNZIPPED_BYTES = Limit(GRID_BYTES.most, "or more bytes when unzipped", GRID_BYTES.remedy)
ZIP_ENTRIES = Limit(1_000, "or more entries in its zips", "Zip only the model's files.")
ZIP_DEPTH = Limit(3, "or more levels of zips", "Unzip it first.")
SENSOR_BYTES = Limit(100_000_000, "bytes", "Check that it is the sensor table.")
EXCEL_BYTES = Limit(200_000_000, "bytes", "Save it as CSV or Parquet.")
EXCEL_UNZIPPED_BYTES = Limit(1_000_000_000, "bytes when unzipped", "Save it as CSV or Parquet.")
LINE_LENGTH = Limit(10_000_000, "or more characters in a line", "Check that it is a CSV file.")
LEARNED_SIZE = Limit(
    75_000, "nodes and loads", "Use the method wls, or split the grid into its feeders."
)
_FEWER = "Train with fewer sensors or with no history, or split the grid into its feeders."
CALIBRATED_SENSORS = Limit(4_000, "sensors to calibrate, besides customers' P and Q", _FEWER)
CALIBRATED_SIZE = Limit(65_000_000, "such sensors × (nodes + 2 loads) to calibrate", _FEWER)
RECOVERED_METERS = Limit(
    600, "meters, counting each phase", "With no grid, give a few transformers' meters at a time."
)
DENSE_SIZE = Limit(12_000_000, "nodes × loads", "Use `estimate`, which stays sparse.")
DENSE_SENSORS = Limit(4_000, "sensors", DENSE_SIZE.remedy)

FEEDERS = Limit(100_000, "or more feeders", "Split the manifest.")
