"""The account of how the readings were read and what was left out, summed over their files."""

from collections import Counter
from dataclasses import dataclass, field

from gridinv.errors import listing

BRIDGED = "Where these sensors gave no valid reading, their last one holds, with growing noise"


@dataclass
class Notes:
    """Attributes:
    remarks: A sentence for each kind of oddity, and `files` how many tables have it.
    columns: How each channel was read, unless it is a sensor's own.
    words, flagged: How often each word stood in place of a number, and each flag spoke against one.
    empty: How many values are empty or infinite.
    refused: How many of each sensor's cells had a word or a bad flag in place of a value.
    merged: How many second readings of each sensor at one time differed from the first.
    skipped: The rows that had no readings.
    unused: The columns that have something in them, but no use.
    """

    remarks: dict[str, str] = field(default_factory=dict)
    files: Counter[str] = field(default_factory=Counter)
    columns: dict[str, str] = field(default_factory=dict)
    words: Counter[str] = field(default_factory=Counter)
    flagged: Counter[str] = field(default_factory=Counter)
    empty: int = 0
    refused: Counter[str] = field(default_factory=Counter)
    merged: Counter[str] = field(default_factory=Counter)
    skipped: list[str] = field(default_factory=list)
    unused: dict[str, None] = field(default_factory=dict)

    def bridged(self) -> list[str]:
        """For readings that are gathered into snapshots, where a gap would otherwise not show."""
        counts = listing(f"{name} ({count:,})" for name, count in self.refused.most_common())
        return [f"{BRIDGED}: {counts}."] if self.refused else []

    def sentences(self) -> list[str]:
        def tally(counts: Counter[str]) -> str:
            return listing(f"{count:,} × {word!r}" for word, count in counts.most_common())

        read = [f"{label!r} as {meaning}" for label, meaning in self.columns.items()]
        listed = {
            "The columns were read so": listing(read, 24),
            "Words in place of values count as missing": tally(self.words),
            "Readings with a bad quality flag count as missing": tally(self.flagged),
            "Empty or infinite values count as missing": f"{self.empty:,}" * bool(self.empty),
            "A second reading at one time was averaged with the first": tally(self.merged),
            "Rows with no readings were skipped": listing(self.skipped),
            "These columns were not used": listing(self.unused),
        }
        return [f"{what}: {which}." for what, which in listed.items() if which] + [
            sentence + (f" The like holds for {n:,} files." if (n := self.files[kind]) > 1 else "")
            for kind, sentence in self.remarks.items()
        ]
